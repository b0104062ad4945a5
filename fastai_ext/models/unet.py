"""A shallow U-Net (Ronneberger, Fischer and Brox, 2015) on a timm backbone, for thin structures."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.base.ops import at_least, round2nearest_multiple
from fastai_ext.models.backbone import STRIDES, Backbone
from fastai_ext.models.catalogue import Kind, look_up
from fastai_ext.models.decoder import block, halving_block
from fastai_ext.models.defaults import carried_defaults
from fastai_ext.models.layers import freeze_inputs_of, groups_with_head
from fastai_ext.models.resampling import pooling_for
from fastai_ext.models.spec import ModelSpec
from fastai_ext.models.transformer import STEM_CHANNELS, TransformerBackbone

__all__ = ["UNet", "UNetSegmenter"]

_SMALLEST_SIDE = 2 * STRIDES[-1]  # below it, a backbone enlarges a batch of one


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)


class UNet(nn.Module):
    """Climbs from the backbone's map at stride 16 to the image's own pixels.

    It has no pooling over the image and no map at stride 32. So a step is cheap, and what it learns
    from small crops holds for whole images, which isn't so for UPerNet.
    """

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
        self.backbone: Backbone | TransformerBackbone
        if entry.kind is Kind.PLAIN_TRANSFORMER:
            self.backbone = TransformerBackbone(
                entry, pretrained=pretrained, in_channels=in_channels
            )
            channels, self.multiple = [STEM_CHANNELS[0], *self.backbone.channels[:3]], 16
        else:
            self.backbone = Backbone(
                entry, pretrained=pretrained, in_channels=in_channels, fine=True
            )
            channels, self.multiple = self.backbone.channels, max(self.backbone.multiple, 16)
        # Some backbones begin at stride 4.
        self.stem = halving_block(in_channels, STEM_CHANNELS[0]) if len(channels) < 4 else None
        *skips, below = [STEM_CHANNELS[0], *channels][-4:]
        self.levels = nn.ModuleList()
        for skip, out in zip(skips[::-1], (width, width, max(width // 2, 8)), strict=True):
            self.levels.append(nn.Sequential(block(below + skip, out, 3), block(out, out, 3)))
            below = out
        self.pixels = block(below, last := max(width // 4, 8, min(n_classes, width)), 3)
        # A rare class can end up where all ReLUs are off, and its logit is then capped by a bias.
        self.pixels[-1] = nn.LeakyReLU(0.1, inplace=True)
        self.classifier = nn.Conv2d(last, n_classes, 3, padding=1)
        self.preprocessing = self.backbone.preprocessing
        self.training_defaults = carried_defaults(entry.kind, pretrained)
        self.spec = ModelSpec("unet", n_classes, {**entry.arguments(), "width": width}, in_channels)
        self._freeze_unused()

    @torch.enable_grad()
    def _freeze_unused(self) -> None:
        """Some backbones keep their last stage, and under torchrun each weight needs a gradient."""
        probe = self.classifier.weight.new_zeros(1, self.spec.in_channels, 1, 1)
        freeze_inputs_of(self.eval()(probe), self, invert=True)
        self.train()

    def layer_groups(self) -> list[nn.Sequential]:
        """Split the layers as `UPerNet.layer_groups` does."""
        return groups_with_head(self, self.backbone.layers_by_depth())

    def _maps(self, images: Tensor) -> list[Tensor]:
        if isinstance(self.backbone, TransformerBackbone):
            return self.backbone.pyramid(images)[:4]
        maps = self.backbone(images)
        return maps if self.stem is None else [self.stem(images), *maps]

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        below, right = (
            round2nearest_multiple(at_least(length, _SMALLEST_SIDE), self.multiple) - length
            for length in (height, width)
        )
        images = F.pad(images, (0, right, 0, below)).contiguous(memory_format=torch.channels_last)
        with pooling_for(images):
            *skips, x = self._maps(images)
            for level, skip in zip(self.levels, skips[::-1], strict=True):
                x = level(torch.cat([_doubled(x), skip], 1))
            logits = self.classifier(self.pixels(_doubled(x)))
        return logits[..., :height, :width].contiguous()


class UNetSegmenter:
    """The `Segmenter` for a `UNet`."""

    def __init__(self, model: UNet) -> None:
        self.model, self.spec, self.preprocessing = model, model.spec, model.preprocessing
        self.backbone, self.defaults = model.backbone.body, model.training_defaults
        self.layer_groups, self.freeze_stages = model.layer_groups, model.backbone.freeze_stages

    def logits(self, images: Tensor, *, coarse: bool = False) -> Tensor:
        return self.model(images)

    def classifiers(self, n_classes: int) -> list[nn.Module]:
        return [self.model.classifier]
