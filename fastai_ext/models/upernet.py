"""UPerNet (Xiao, Liu, Zhou, Jiang and Sun, ECCV 2018), for one task or several."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.errors import InputError, suggestion
from fastai_ext.limits import LARGEST_WIDTH
from fastai_ext.models.backbone import Backbone
from fastai_ext.models.catalogue import Kind, look_up
from fastai_ext.models.decoder import Decoder, block
from fastai_ext.models.defaults import Defaults, plain_defaults
from fastai_ext.models.detail import DetailPath
from fastai_ext.models.kernels import faster_kernels
from fastai_ext.models.layers import groups_with_head
from fastai_ext.models.spec import ModelSpec
from fastai_ext.models.transformer import TransformerBackbone
from fastai_ext.ops import resize, round2nearest_multiple

__all__ = ["MultiTaskUPerNet", "UPerNet", "UPerNetSegmenter"]

_FEATURE_OF_HEAD = {"scene": "p5", "object": "fused", "part": "fused", "material": "p2"}


class _Trunk(nn.Module):
    """The backbone and the decoder, which every head reads."""

    training_defaults: Defaults | None = None  # for the first release's exports

    def __init__(
        self,
        backbone: str,
        width: int,
        pretrained: bool,
        pyramid_width: int | None,
        precise_pooling: bool,
        backbone_options: Mapping[str, Any] | None,
        in_channels: int,
    ) -> None:
        super().__init__()
        for name, channels in (("width", width), ("pyramid_width", pyramid_width or 1)):
            if not 1 <= channels <= LARGEST_WIDTH:
                raise InputError(f"{name} must be from 1 to {LARGEST_WIDTH}, not {channels}.")
        if in_channels < 1:
            raise InputError(f"in_channels must be 1 or more, not {in_channels}.")
        entry = look_up(backbone, backbone_options)
        kind = TransformerBackbone if entry.kind is Kind.PLAIN_TRANSFORMER else Backbone
        self.backbone = kind(entry, pretrained=pretrained, in_channels=in_channels)
        self.decoder = Decoder(
            self.backbone.channels,
            width,
            pyramid_width=pyramid_width,
            precise_pooling=precise_pooling,
        )
        self.preprocessing = self.backbone.preprocessing
        self.training_defaults = plain_defaults(entry.kind, pretrained)
        # The arguments that rebuild the model, for its `ModelSpec`.
        self.options: dict[str, Any] = {
            **entry.arguments(),
            "width": width,
            "pyramid_width": pyramid_width,
            "precise_pooling": precise_pooling,
        }

    def layer_groups(self) -> list[nn.Sequential]:
        """Split the layers, for `Learner(layer_groups=...)`.

        Returns:
            The backbone's layers, and then all the others. A plain transformer has a group for its
            embedding and one for each block. In these groups fastai recognises timm's norms, so
            `bn_wd=False` and `train_bn` apply to them too.
        """
        return groups_with_head(self, self.backbone.layers_by_depth())


class UPerNet(_Trunk):
    """A segmentation network: a timm backbone with a feature pyramid and pyramid pooling.

    It takes any image size, and trains at batch size 1. `.preprocessing` is the normalisation that
    the backbone's pretrained weights expect.

    Args:
        n_classes: The number of classes to predict.
        backbone: The name of a timm model, which has feature maps at strides 4, 8, 16 and 32 or is
            a plain vision transformer; or `"transformers:NAME"`.
        width: The number of channels in the decoder.
        pretrained: Download the backbone's pretrained weights.
        pyramid_width: The number of channels in each pooling branch. By default, `width`.
        precise_pooling: Use precise RoI pooling in place of average pooling, as the published
            Broden+ network does.
        backbone_options: More arguments for `timm.create_model`.
        in_channels: The number of bands in an image. A pretrained stem is adapted to it.
        detail: Add a path that restores the full resolution, for thin structures.

    Raises:
        InputError: timm has no such backbone, it is unsuitable, or a number is out of range.
        CheckpointError: The pretrained weights can't be downloaded.
    """

    def __init__(
        self,
        n_classes: int,
        backbone: str = "resnet18",
        *,
        width: int = 256,
        pretrained: bool = False,
        pyramid_width: int | None = None,
        precise_pooling: bool = False,
        backbone_options: Mapping[str, Any] | None = None,
        in_channels: int = 3,
        detail: bool = False,
    ) -> None:
        if n_classes < 1:
            raise InputError(f"n_classes must be 1 or more, not {n_classes}.")
        super().__init__(
            backbone,
            width,
            pretrained,
            pyramid_width,
            precise_pooling,
            backbone_options,
            in_channels,
        )
        self.classifier = nn.Conv2d(width, n_classes, 1)
        self.options["n_classes"] = n_classes
        if detail:
            self.detail = DetailPath(in_channels, width, n_classes)
            self.options["detail"] = True

    def coarse_logits(self, images: Tensor) -> Tensor:
        """Return the logits at stride 4, before they are enlarged. With `detail`, the full ones."""
        with faster_kernels(images, self.training):
            if self.options.get("detail"):
                return self._detailed_logits(images)
            return self.classifier(self.decoder(self.backbone(images)).fused).contiguous()

    def _detailed_logits(self, images: Tensor) -> Tensor:
        # Unless the strides divide the image, each resize stretches its map by up to a cell, which
        # misses a thin structure. A transformer's tokens are resampled exactly, but not its stem's.
        unit = 4 if isinstance(self.backbone, TransformerBackbone) else 32
        height, width = images.shape[-2:]
        rows, columns = round2nearest_multiple(height, unit), round2nearest_multiple(width, unit)
        images = F.pad(images, (0, columns - width, 0, rows - height))
        features = self.decoder(self.backbone(images)).fused
        logits = resize(self.classifier(features).contiguous(), (rows, columns))
        return (logits + self.detail(images, features))[..., :height, :width].contiguous()

    def forward(self, images: Tensor) -> Tensor:
        """Score every pixel.

        Args:
            images: Normalised `(B,in_channels,H,W)` floats.

        Returns:
            `(B,n_classes,H,W)` logits.
        """
        return resize(self.coarse_logits(images), images.shape[-2:])


class UPerNetSegmenter:
    """The `Segmenter` for a `UPerNet`."""

    def __init__(self, model: UPerNet) -> None:
        self.model, self.preprocessing = model, model.preprocessing
        self.defaults, options = model.training_defaults, dict(model.options)
        self.spec = ModelSpec(
            "upernet", options.pop("n_classes"), options, model.backbone.in_channels
        )

    @property
    def backbone(self) -> nn.Module:
        return self.model.backbone.body

    def logits(self, images: Tensor, *, coarse: bool = False) -> Tensor:
        return self.model.coarse_logits(images) if coarse else self.model(images)

    def classifiers(self, n_classes: int) -> list[nn.Module]:
        detail = [self.model.detail.classifier] if self.spec.options.get("detail") else []
        return [self.model.classifier, *detail]

    def layer_groups(self) -> list[nn.Sequential]:
        return self.model.layer_groups()

    def freeze_stages(self, n: int) -> None:
        self.model.backbone.freeze_stages(n)


class MultiTaskUPerNet(_Trunk):
    """A UPerNet with a head for each of several tasks.

    Args:
        n_classes: The number of output channels for each task to build a head for. The tasks are
            "object", "part", "material" and "scene".
        backbone, width, pretrained, pyramid_width, precise_pooling, backbone_options, in_channels:
            As in `UPerNet`.

    Raises:
        InputError: A task is unknown, or the backbone is unsuitable.
        CheckpointError: The pretrained weights can't be downloaded.
    """

    def __init__(
        self,
        n_classes: Mapping[str, int],
        backbone: str = "resnet18",
        *,
        width: int = 256,
        pretrained: bool = False,
        pyramid_width: int | None = None,
        precise_pooling: bool = False,
        backbone_options: Mapping[str, Any] | None = None,
        in_channels: int = 3,
    ) -> None:
        for task in n_classes.keys() - _FEATURE_OF_HEAD.keys():
            raise InputError(f"There is no {task!r} head. {suggestion(task, _FEATURE_OF_HEAD)}")
        super().__init__(
            backbone,
            width,
            pretrained,
            pyramid_width,
            precise_pooling,
            backbone_options,
            in_channels,
        )
        self.heads = nn.ModuleDict()
        for task, channels in n_classes.items():
            pooling = [nn.AdaptiveAvgPool2d(1)] if task == "scene" else []
            self.heads[task] = nn.Sequential(
                block(width, width, 3), *pooling, nn.Conv2d(width, channels, 1)
            )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Run every head.

        Args:
            images: Normalised `(B,in_channels,H,W)` floats.

        Returns:
            The logits of each task: `(B,C)` for "scene", and `(B,C,h,w)` at stride 4 for the rest.
        """
        with faster_kernels(images, self.training):
            features = self.decoder(self.backbone(images))
            logits = {
                task: head(getattr(features, _FEATURE_OF_HEAD[task]))
                for task, head in self.heads.items()
            }
        return {
            task: x.flatten(1) if task == "scene" else x.contiguous() for task, x in logits.items()
        }
