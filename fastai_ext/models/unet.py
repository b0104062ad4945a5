"""A shallow U-Net (Ronneberger, Fischer and Brox, 2015) on a timm backbone, for thin structures."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.models.backbone import Backbone
from fastai_ext.models.catalogue import Kind, look_up
from fastai_ext.models.decoder import block
from fastai_ext.models.defaults import carried_defaults
from fastai_ext.models.network import HasSwitches, PaddedNetwork
from fastai_ext.models.spec import ModelSpec
from fastai_ext.models.transformer import STEM_CHANNELS, TransformerBackbone

__all__ = ["UNet"]


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)


class UNet(PaddedNetwork, HasSwitches):
    """Climbs from the backbone's map at stride 16 to the image's own pixels.

    It has no pooling over the image and no map at stride 32. So a step is cheap, and what it learns
    from small crops holds for whole images, which isn't so for UPerNet.
    """

    switches: ClassVar = {"mirrors_edges": False}
    own_norm = "pixels.1"

    def __init__(
        self,
        n_classes: int,
        backbone: str = "resnet18",
        *,
        width: int = 64,
        pretrained: bool = False,
        backbone_options: Mapping[str, Any] | None = None,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        entry = look_up(backbone, backbone_options)
        options: dict[str, Any] = {"pretrained": pretrained, "in_channels": in_channels}
        if entry.kind is Kind.PLAIN_TRANSFORMER:
            self.backbone = TransformerBackbone(entry, **options)
            channels, self.multiple = [STEM_CHANNELS[0], *self.backbone.channels[:3]], 16
        else:
            self.backbone = Backbone(entry, **options, fine=True)
            channels, self.multiple = self.backbone.channels, max(self.backbone.multiple, 16)
        # Some backbones begin at stride 4.
        self.stem = block(in_channels, STEM_CHANNELS[0], 3, stride=2) if len(channels) < 4 else None
        *skips, below = [STEM_CHANNELS[0], *channels][-4:]
        self.levels = nn.ModuleList()
        for skip, out in zip(skips[::-1], (width, width, max(width // 2, 8)), strict=True):
            self.levels.append(nn.Sequential(block(below + skip, out, 3), block(out, out, 3)))
            below = out
        self.pixels = block(below, last := max(width // 4, 8, min(n_classes, width)), 3)
        # A rare class can end up where all ReLUs are off, and its logit is then capped by a bias.
        self.pixels[-1] = nn.LeakyReLU(0.1, inplace=True)
        self.classifier = nn.Conv2d(last, n_classes, 3, padding=1)
        self.preprocessing, self.mirrors_edges = self.backbone.preprocessing, True
        self.training_defaults = carried_defaults(entry.kind, pretrained)
        self.spec = ModelSpec("unet", n_classes, {**entry.arguments(), "width": width}, in_channels)
        self._freeze_unused()  # some backbones keep their last stage

    def _maps(self, images: Tensor) -> list[Tensor]:
        if isinstance(self.backbone, TransformerBackbone):
            return self.backbone.pyramid(images)[:4]
        maps = self.backbone(images)
        return maps if self.stem is None else [self.stem(images), *maps]

    def _logits(self, images: Tensor) -> Tensor:
        *skips, x = self._maps(images)
        for level, skip in zip(self.levels, skips[::-1], strict=True):
            x = level(torch.cat([_doubled(x), skip], 1))
        return self.classifier(self.pixels(_doubled(x)))
