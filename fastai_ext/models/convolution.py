"""A 3x3 convolution whose backward pass is faster on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.ops import is_traced

__all__ = ["Conv3x3", "conv3x3"]

_LARGE_MAP = 1 << 17  # values in one image's map, from which oneDNN outgrows the cache


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Return the kernel's gradient as nine matrix products, one for each tap."""
    channels, row = x.shape[1], x.shape[3] + 2
    taps = x.new_zeros(9, grad.shape[1], channels)
    for image, image_grad in zip(x.permute(0, 2, 3, 1), grad.permute(0, 2, 3, 1), strict=True):
        # With both padded to one row length, a tap's shift is an offset into the list of pixels.
        pixels = F.pad(image, (0, 0, 1, 1, 1, 1)).flatten(0, 1)
        grads = F.pad(image_grad, (0, 0, 0, 2)).flatten(0, 1)[:-2]
        for tap in range(9):
            taps[tap].addmm_(grads.T, pixels.narrow(0, tap // 3 * row + tap % 3, len(grads)))
    return taps.permute(1, 2, 0).unflatten(2, (3, 3))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, padding=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        weight_grad = _weight_gradient(x, grad)
        if not ctx.needs_input_grad[0]:
            return None, weight_grad
        grad = grad.contiguous(memory_format=torch.channels_last)
        return F.conv_transpose2d(grad, weight, padding=1), weight_grad


def conv3x3(x: Tensor, weight: Tensor) -> Tensor:
    """Return `F.conv2d(x, weight, padding=1)`.

    On large maps, the CPU library's gradient for the kernel runs at a fraction of a matrix
    product's speed, so there it is computed as matrix products.
    """
    trains_on_cpu = x.device.type == "cpu" and weight.requires_grad and torch.is_grad_enabled()
    is_eager = not (torch.is_autocast_enabled("cpu") or is_traced(x))
    if trains_on_cpu and is_eager and x.shape[1:].numel() >= _LARGE_MAP:
        return _Convolution.apply(x, weight)
    return F.conv2d(x, weight, padding=1)


class Conv3x3(nn.Conv2d):
    """A 3x3 convolution without bias that keeps the size, computed by `conv3x3`."""

    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__(channels_in, channels_out, 3, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return conv3x3(input, self.weight)
