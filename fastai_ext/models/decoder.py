"""UPerNet's decoder: pyramid pooling, the top-down path and the fusion."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.base.ops import resize
from fastai_ext.models.resampling import (
    MatrixCache,
    precise_pooling_matrix,
    resize_and_shift_matrix,
)

__all__ = ["Decoder", "Features", "block"]

_BINS = (1, 2, 3, 6)


def block(channels_in: int, channels_out: int, kernel: int, *, stride: int = 1) -> nn.Sequential:
    """Return a convolution without bias, a batch norm and a ReLU."""
    convolution = nn.Conv2d(channels_in, channels_out, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out), nn.ReLU(inplace=True))


class PyramidPooling(nn.Module):
    """Make P5 from C5 and its means over grids of 1x1, 2x2, 3x3 and 6x6 bins."""

    def __init__(self, channels: int, branch_width: int, width: int, *, precise: bool) -> None:
        super().__init__()
        self.branches = nn.ModuleList(block(channels, branch_width, 1) for _ in _BINS)
        self.merge = block(channels + len(_BINS) * branch_width, width, 3)
        self.precise = MatrixCache(precise_pooling_matrix) if precise else None

    def forward(self, c5: Tensor) -> Tensor:
        # Resized before the block, even one bin has enough values for a batch norm at batch size 1.
        pooled = [resize(self._pool(c5, bins), c5.shape[-2:]) for bins in _BINS]
        branches = [branch(x) for branch, x in zip(self.branches, pooled, strict=True)]
        return self.merge(torch.cat([c5, *branches], 1))

    def _pool(self, x: Tensor, bins: int) -> Tensor:
        if self.precise is None:
            return F.adaptive_avg_pool2d(x, bins)
        n, channels, height, width = x.shape
        x = self.precise.apply(x.permute(0, 2, 3, 1).reshape(n, height, -1), height, bins)
        x = self.precise.apply(x.reshape(n * bins, width, channels), width, bins)
        return x.reshape(n, bins, bins, channels).permute(0, 3, 1, 2)


class Fusion(nn.Module):
    """A 3x3 block over P2 to P5, resized to P2 and concatenated.

    Mixing channels commutes with resizing and shifting. So a coarse level is mixed by the kernel's
    nine taps at its own size, and only then resized, shifted and summed. That is exact, and needs
    a third of the arithmetic. `factored=False` selects the plain form; the weights are the same.
    """

    def __init__(self, width: int, n_levels: int) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = block(n_levels * width, width, 3)
        self.factored = True
        self.spread = MatrixCache(resize_and_shift_matrix)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        height, width = levels[0].shape[-2:]
        if not self.factored:
            stacked = torch.cat([resize(level, (height, width)) for level in levels], 1)
            fused = F.conv2d(stacked, self.conv.weight, padding=1)  # type: ignore[arg-type]
        else:
            kernels = self.conv.weight.chunk(len(levels), 1)  # type: ignore[operator]
            fused = F.conv2d(levels[0], kernels[0], padding=1)
            for level, kernel in zip(levels[1:], kernels[1:], strict=True):
                fused += self._convolve_resized(level, kernel, height, width)
        return self.relu(self.norm(fused))

    def _convolve_resized(self, level: Tensor, kernel: Tensor, height: int, width: int) -> Tensor:
        n, channels, h, w = level.shape
        taps = kernel.permute(3, 2, 0, 1).reshape(-1, channels, 1, 1)
        # (n, h, w, column tap * row tap * channel)
        x = F.conv2d(level, taps).permute(0, 2, 3, 1)
        x = self.spread.apply(x.reshape(n * h, w * 3, -1), w, width)
        x = x.reshape(n, h, width, 3, -1).transpose(2, 3)
        x = self.spread.apply(x.reshape(n, h * 3, -1), h, height)
        return x.reshape(n, height, width, -1).permute(0, 3, 1, 2)


class Features(NamedTuple):
    """What the heads read. `fused` and `p2` have stride 4, and `p5` stride 32."""

    fused: Tensor
    p2: Tensor
    p5: Tensor


class Decoder(nn.Module):
    """Turn C2 to C5, with the given `channels`, into `Features` that are `width` wide."""

    def __init__(
        self,
        channels: Sequence[int],
        width: int,
        *,
        pyramid_width: int | None = None,
        precise_pooling: bool = False,
    ) -> None:
        super().__init__()
        self.pyramid = PyramidPooling(
            channels[-1], pyramid_width or width, width, precise=precise_pooling
        )
        self.lateral = nn.ModuleList(block(level, width, 1) for level in channels[:-1])
        self.smooth = nn.ModuleList(block(width, width, 3) for _ in channels[:-1])
        self.fusion = Fusion(width, len(channels))

    def forward(self, features: Sequence[Tensor]) -> Features:
        running = self.pyramid(features[-1])
        levels = [running]
        for index in reversed(range(len(self.lateral))):
            lateral = self.lateral[index](features[index])
            running = lateral + resize(running, lateral.shape[-2:])
            levels.insert(0, self.smooth[index](running))
        return Features(self.fusion(levels), levels[0], levels[-1])
