"""A cheap path from stride 4 back to the image's own pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.base.ops import resize
from fastai_ext.models.decoder import block

__all__ = ["DetailPath"]

_CHANNELS = 32


class DetailPath(nn.Module):
    """Predicts, from the image and the decoder's features, what enlarged logits lack.

    It works at stride 2, where each position scores its own 2x2 pixels. So the image's height and
    width must be even.
    """

    def __init__(self, in_channels: int, width: int, n_classes: int) -> None:
        super().__init__()
        self.pixels = block(in_channels, _CHANNELS, 3, stride=2)
        self.context = block(width, _CHANNELS, 1)
        self.merge = block(_CHANNELS, _CHANNELS, 3)
        self.classifier = nn.Conv2d(_CHANNELS, 4 * n_classes, 1)
        for weight in self.classifier.parameters():  # so that it can be added to a trained model
            nn.init.zeros_(weight)

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        x = self.pixels(images.contiguous(memory_format=torch.channels_last))
        x = self.merge(x + resize(self.context(features), x.shape[-2:]))
        return F.pixel_shuffle(self.classifier(x).contiguous(), 2)
