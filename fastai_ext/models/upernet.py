"""UPerNet (Xiao, Liu, Zhou, Jiang and Sun, ECCV 2018), for one task or several."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.base.limits import LARGEST_WIDTH
from fastai_ext.base.ops import is_traced, resize, round2nearest_multiple
from fastai_ext.errors import InputError, suggestion
from fastai_ext.models.backbone import Backbone
from fastai_ext.models.catalogue import Kind, look_up
from fastai_ext.models.decoder import Decoder, Features, block
from fastai_ext.models.defaults import Defaults, carried_defaults
from fastai_ext.models.detail import DetailPath
from fastai_ext.models.layers import groups_with_head
from fastai_ext.models.resampling import pooling_for, without_padding
from fastai_ext.models.spec import ModelSpec
from fastai_ext.models.switches import HasSwitches
from fastai_ext.models.transformer import TransformerBackbone

__all__ = ["MultiTaskUPerNet", "UPerNet", "UPerNetSegmenter"]

_FEATURE_OF_HEAD = {"scene": "p5", "object": "fused", "part": "fused", "material": "p2"}
_STRIDE = 4


def _at_stride(x: Tensor, images: Tensor) -> Tensor:
    """Return the map at stride 4, which it has unless the backbone had to enlarge the images."""
    return resize(x, [length // _STRIDE for length in images.shape[-2:]])


class _Trunk(HasSwitches):
    """The backbone and the decoder, which every head reads.

    Attributes:
        pads: Pad images until the strides divide them. Otherwise each resize stretches its map by
            up to a cell, as in the published networks, and the masks shift.
        sets_normalisation: A `segmentation_bunch` that was given no normalisation takes this
            model's. Otherwise it keeps ImageNet's.
    """

    switches: ClassVar = {"pads": False, "sets_normalisation": False}
    own_norm = "decoder.fusion.norm"
    pads = sets_normalisation = False  # for a pickled model from before them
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
        self.pads = self.sets_normalisation = True
        self.training_defaults = carried_defaults(entry.kind, pretrained)
        # The arguments that rebuild the model, for its `ModelSpec`.
        self.options: dict[str, Any] = {
            **entry.arguments(),
            "width": width,
            "pyramid_width": pyramid_width,
            "precise_pooling": precise_pooling,
        }

    def _padded(self, images: Tensor) -> Tensor:
        # A transformer's tokens are resampled exactly, but not its stem's maps.
        unit = _STRIDE if isinstance(self.backbone, TransformerBackbone) else 32
        below, right = (round2nearest_multiple(n, unit) - n for n in images.shape[-2:])
        return (
            F.pad(images, (0, right, 0, below)) if is_traced(images) or below or right else images
        )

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
        """Return logits that cover the images exactly: at stride 4 if they can, else in full."""
        with pooling_for(images):
            if self.options.get("detail"):
                return self._detailed_logits(images)
            padded = self._padded(images) if self.pads else images
            logits = self.classifier(self.decoder(self.backbone(padded)).fused)
        if not self.pads:
            return logits.contiguous()
        height, width = images.shape[-2:]
        rows, columns = ((n + _STRIDE - 1) // _STRIDE for n in (height, width))
        logits = _at_stride(logits, padded)[..., :rows, :columns].contiguous()
        if not is_traced(images) and height % _STRIDE == width % _STRIDE == 0:
            return logits
        logits = resize(logits, (_STRIDE * rows, _STRIDE * columns))
        return logits[..., :height, :width].contiguous()

    def _detailed_logits(self, images: Tensor) -> Tensor:
        (height, width), padded = images.shape[-2:], self._padded(images)
        features = self.decoder(self.backbone(padded)).fused
        logits = resize(self.classifier(features).contiguous(), padded.shape[-2:])
        return (logits + self.detail(padded, features))[..., :height, :width].contiguous()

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

    def _features(self, images: Tensor) -> Features:
        padded = self._padded(images) if self.pads else images
        features, shape = self.decoder(self.backbone(padded)), images.shape[-2:]
        if padded is images:
            return features
        cells = [(length + _STRIDE - 1) // _STRIDE for length in shape]
        fused, p2 = (
            without_padding(_at_stride(x, padded), (_STRIDE, _STRIDE), cells, shape)
            for x in (features.fused, features.p2)
        )
        return Features(fused, p2, features.p5)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Run every head.

        Args:
            images: Normalised `(B,in_channels,H,W)` floats.

        Returns:
            The logits of each task: `(B,C)` for "scene", and `(B,C,h,w)` at stride 4 for the rest.
        """
        with pooling_for(images):
            features = self._features(images)
            logits = {
                task: head(getattr(features, _FEATURE_OF_HEAD[task]))
                for task, head in self.heads.items()
            }
        return {
            task: x.flatten(1) if task == "scene" else x.contiguous() for task, x in logits.items()
        }
