"""UPerNet (Xiao, Liu, Zhou, Jiang and Sun, ECCV 2018), for one task or several."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn

from fastai_ext.errors import InputError, suggestion
from fastai_ext.models.backbone import Backbone
from fastai_ext.models.decoder import Decoder, block
from fastai_ext.models.layers import leaves, with_norms_marked
from fastai_ext.ops import resize

__all__ = ["MultiTaskUPerNet", "UPerNet"]

_FEATURE_OF_HEAD = {"scene": "p5", "object": "fused", "part": "fused", "material": "p2"}


class _Trunk(nn.Module):
    """The backbone and the decoder, which every head reads."""

    def __init__(
        self,
        backbone: str,
        width: int,
        pretrained: bool,
        pyramid_width: int | None,
        precise_pooling: bool,
        backbone_options: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        if width < 1:
            raise InputError(f"width must be 1 or more, not {width}.")
        self.backbone = Backbone(backbone, pretrained=pretrained, **(backbone_options or {}))
        self.decoder = Decoder(
            self.backbone.channels,
            width,
            pyramid_width=pyramid_width,
            precise_pooling=precise_pooling,
        )
        self.preprocessing = self.backbone.preprocessing
        # What rebuilds this architecture, for a saved predictor.
        self.options: dict[str, Any] = {
            "backbone": backbone,
            "width": width,
            "pyramid_width": pyramid_width,
            "precise_pooling": precise_pooling,
            "backbone_options": dict(backbone_options or {}),
        }

    def layer_groups(self) -> list[nn.Sequential]:
        """Return the backbone's layers and the rest, for `Learner(layer_groups=...)`."""
        backbone, *rest = map(leaves, self.children())
        return [with_norms_marked(layers, self) for layers in (backbone, chain(*rest))]


class UPerNet(_Trunk):
    """Map `(B,3,H,W)` images of any size to `(B,n_classes,H,W)` logits.

    `backbone` is a timm model with strides 4 to 32, and `backbone_options` go to timm with it.
    `.preprocessing` is the normalisation that its pretrained weights expect. `pyramid_width` and
    `precise_pooling` describe the published networks.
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
    ) -> None:
        if n_classes < 1:
            raise InputError(f"n_classes must be 1 or more, not {n_classes}.")
        super().__init__(
            backbone, width, pretrained, pyramid_width, precise_pooling, backbone_options
        )
        self.classifier = nn.Conv2d(width, n_classes, 1)
        self.options["n_classes"] = n_classes

    def coarse_logits(self, images: Tensor) -> Tensor:
        """Return the logits at stride 4, before they are enlarged to the images' size."""
        return self.classifier(self.decoder(self.backbone(images)).fused).contiguous()

    def forward(self, images: Tensor) -> Tensor:
        return resize(self.coarse_logits(images), images.shape[-2:])


class MultiTaskUPerNet(_Trunk):
    """Map images to a dict of logits, with a head for each task in `n_classes`.

    `object`, `part` and `material` have stride 4, and `scene` is `(B,C)`. The other arguments
    are those of `UPerNet`.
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
    ) -> None:
        for task in n_classes.keys() - _FEATURE_OF_HEAD.keys():
            raise InputError(f"There is no {task!r} head. {suggestion(task, _FEATURE_OF_HEAD)}")
        super().__init__(
            backbone, width, pretrained, pyramid_width, precise_pooling, backbone_options
        )
        self.heads = nn.ModuleDict()
        for task, channels in n_classes.items():
            pooling = [nn.AdaptiveAvgPool2d(1)] if task == "scene" else []
            self.heads[task] = nn.Sequential(
                block(width, width, 3), *pooling, nn.Conv2d(width, channels, 1)
            )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.decoder(self.backbone(images))
        logits = {
            task: head(getattr(features, _FEATURE_OF_HEAD[task]))
            for task, head in self.heads.items()
        }
        return {
            task: x.flatten(1) if task == "scene" else x.contiguous() for task, x in logits.items()
        }
