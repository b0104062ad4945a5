"""A 3x3 convolution whose backward pass is faster on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from fastai_ext.models import winograd
from fastai_ext.ops import is_traced

__all__ = ["Conv3x3", "conv3x3"]

_WIDE = 256  # channels, from which the kernel's gradient outgrows the cache on a large map
_BAND = 1 << 18  # values of a map that fit into the cache


def _weight_gradient(x: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
    """Return the kernel's gradient, as the sum over bands of rows."""
    rows, total = max(_BAND // (x.shape[1] * x.shape[3]), 1), torch.zeros_like(weight)
    for image, image_grad in zip(x.split(1), grad.split(1), strict=True):
        padded = F.pad(image, (0, 0, 1, 1))
        for top in range(0, x.shape[2], rows):
            band, band_grad = padded[:, :, top : top + rows + 2], image_grad[:, :, top : top + rows]
            total = total + conv2d_weight(band, weight.shape, band_grad, padding=(0, 1))
    return total


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, padding=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        weight_grad = _weight_gradient(x, weight, grad)
        if not ctx.needs_input_grad[0]:
            return None, weight_grad
        return F.conv_transpose2d(grad, weight, padding=1), weight_grad


def conv3x3(x: Tensor, weight: Tensor) -> Tensor:
    """Return `F.conv2d(x, weight, padding=1)`.

    On large, wide maps, the CPU library's gradient for the kernel runs at half its usual speed, so
    there it is computed band by band, unless `faster_kernels` has a better way.
    """
    trains_on_cpu = x.device.type == "cpu" and weight.requires_grad and torch.is_grad_enabled()
    is_eager = not (torch.is_autocast_enabled("cpu") or is_traced(x))
    may_gain = trains_on_cpu and is_eager and not winograd.IS_FASTER
    if may_gain and x.shape[1] >= _WIDE and x.shape[1:].numel() > _BAND:
        return _Convolution.apply(x, weight)
    return F.conv2d(x, weight, None, 1, 1, 1, 1)  # as a layer calls it, so that it can be folded


class Conv3x3(nn.Conv2d):
    """A 3x3 convolution without bias that keeps the size, computed by `conv3x3`."""

    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__(channels_in, channels_out, 3, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return conv3x3(input, self.weight)
