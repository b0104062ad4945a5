"""UPerNet (Xiao, Liu, Zhou, Jiang and Sun, ECCV 2018), for one task or several."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor, nn

from fastai_ext.base.limits import LARGEST_WIDTH
from fastai_ext.base.ops import is_traced, resize
from fastai_ext.errors import InputError, suggestion
from fastai_ext.models.backbone import Backbone
from fastai_ext.models.catalogue import Entry, Kind, look_up
from fastai_ext.models.decoder import Decoder, Features, block
from fastai_ext.models.defaults import carried_defaults
from fastai_ext.models.detail import DetailPath
from fastai_ext.models.network import HasSwitches, Network, padded
from fastai_ext.models.resampling import pooling_for, without_padding
from fastai_ext.models.spec import ModelSpec
from fastai_ext.models.transformer import TransformerBackbone

__all__ = ["MultiTaskUPerNet", "UPerNet"]

_FEATURE_OF_HEAD = {"scene": "p5", "object": "fused", "part": "fused", "material": "p2"}
_STRIDE = 4


def _at_stride(x: Tensor, images: Tensor) -> Tensor:
    """Return the map at stride 4, which it has unless the backbone had to enlarge the images."""
    return resize(x, [length // _STRIDE for length in images.shape[-2:]])


def _cells(images: Tensor) -> list[int]:
    """Return how many rows and columns at stride 4 it takes to cover the images."""
    return [(length + _STRIDE - 1) // _STRIDE for length in images.shape[-2:]]


class _Trunk(Network, HasSwitches):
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

    def __init__(
        self,
        entry: Entry,
        width: int,
        pretrained: bool,
        pyramid_width: int | None,
        precise_pooling: bool,
        in_channels: int,
    ) -> None:
        super().__init__()
        for name, channels in (("width", width), ("pyramid_width", pyramid_width or 1)):
            if not 1 <= channels <= LARGEST_WIDTH:
                raise InputError(f"{name} must be from 1 to {LARGEST_WIDTH}, not {channels}.")
        if in_channels < 1:
            raise InputError(f"in_channels must be 1 or more, not {in_channels}.")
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
        multiple = _STRIDE if isinstance(self.backbone, TransformerBackbone) else 32
        return padded(images, multiple, mirrors_edges=self.pads)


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
        entry = look_up(backbone, backbone_options)
        super().__init__(entry, width, pretrained, pyramid_width, precise_pooling, in_channels)
        self.classifier = nn.Conv2d(width, n_classes, 1)
        self.options["n_classes"] = n_classes
        if detail:
            self.detail = DetailPath(in_channels, width, n_classes)
            self.options["detail"] = True

    @cached_property  # not set by `__init__`, which a pickled model skips
    def spec(self) -> ModelSpec:
        options = dict(self.options)
        return ModelSpec("upernet", options.pop("n_classes"), options, self.backbone.in_channels)

    def class_layers(self) -> list[nn.Module]:
        return [self.classifier, *([self.detail.classifier] if self.options.get("detail") else [])]

    def coarse_logits(self, images: Tensor) -> Tensor:
        """Return logits that cover the images exactly: at stride 4 if they can, else in full."""
        (height, width), has_detail = images.shape[-2:], self.options.get("detail")
        inputs = self._padded(images) if self.pads or has_detail else images
        with pooling_for(images):
            features = self.decoder(self.backbone(inputs)).fused
        logits = self.classifier(features)
        if has_detail:
            logits = resize(logits.contiguous(), inputs.shape[-2:]) + self.detail(inputs, features)
        elif self.pads:
            rows, columns = _cells(images)
            logits = _at_stride(logits, inputs)[..., :rows, :columns].contiguous()
            if not is_traced(images) and height % _STRIDE == width % _STRIDE == 0:
                return logits
            logits = resize(logits, (_STRIDE * rows, _STRIDE * columns))
        else:
            return logits.contiguous()
        return logits[..., :height, :width].contiguous()

    def forward(self, images: Tensor) -> Tensor:
        """Score every pixel.

        Args:
            images: Normalised `(B,in_channels,H,W)` floats.

        Returns:
            `(B,n_classes,H,W)` logits.
        """
        return resize(self.coarse_logits(images), images.shape[-2:])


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
        entry = look_up(backbone, backbone_options)
        super().__init__(entry, width, pretrained, pyramid_width, precise_pooling, in_channels)
        self.heads = nn.ModuleDict()
        for task, channels in n_classes.items():
            pooling = [nn.AdaptiveAvgPool2d(1)] if task == "scene" else []
            self.heads[task] = nn.Sequential(
                block(width, width, 3), *pooling, nn.Conv2d(width, channels, 1)
            )

    def _features(self, images: Tensor) -> Features:
        inputs = self._padded(images) if self.pads else images
        with pooling_for(images):
            features = self.decoder(self.backbone(inputs))
        if inputs is images:
            return features
        strides, shape = (_STRIDE, _STRIDE), images.shape[-2:]
        fused, p2 = (
            without_padding(_at_stride(x, inputs), strides, _cells(images), shape)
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
        features, logits = self._features(images), {}
        for task, head in self.heads.items():
            x = head(getattr(features, _FEATURE_OF_HEAD[task]))
            logits[task] = x.flatten(1) if task == "scene" else x.contiguous()
        return logits
