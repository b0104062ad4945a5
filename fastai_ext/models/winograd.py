"""A 3x3 convolution in a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

Each 6x6 tile of the input and each kernel is transformed to 36 values. There the convolution is 36
products of matrices, whose results are transformed back to 4x4 pixels. In float32 it agrees with
the direct form to about 1e-5.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["convolve", "convolve_transformed", "count_tiles", "suits", "transform_kernel"]

# Where it was measured to win. With AVX-512, the direct form may be the faster.
IS_FASTER = torch.backends.cpu.get_cpu_capability() == "AVX2"
_FEWEST_CHANNELS = 64


def _powers(count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at 0, 1, -1, 2, -2 and infinity."""
    return np.vstack([np.vander([0, 1, -1, 2, -2], count, increasing=True), np.eye(count)[-1]])


_INPUT, _KERNEL, _OUTPUT = (
    torch.from_numpy(np.kron(matrix, matrix)).float()
    for matrix in (np.linalg.inv(_powers(6)).T, _powers(3), _powers(4))
)


def suits(x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> bool:
    """Return whether `F.conv2d(x, weight, bias, *geometry)` is a wide, plain 3x3 convolution."""
    return (
        IS_FASTER
        and weight.shape[2:] == (3, 3)
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and len(geometry) == 4
        and all(value in (1, (1, 1)) for value in geometry)
        and x.is_cpu
        and x.ndim == 4
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def _grid(x: Tensor) -> tuple[int, int]:
    return -(-x.shape[2] // 4), -(-x.shape[3] // 4)


def count_tiles(x: Tensor) -> int:
    """Return the number of tiles in a batch of maps. Few don't repay the kernel's transform."""
    rows, columns = _grid(x)
    return len(x) * rows * columns


def _parts(x: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield spans of images, and of their rows of tiles, whose transforms stay in the cache."""
    rows, columns = _grid(x)
    down = max(max(64, x.shape[1] // 2) // columns, 1)  # wider kernels need more to repay reading
    images = max(down // rows, 1)
    for first in range(0, len(x), images):
        for top in range(0, rows, down):
            yield slice(first, first + images), slice(top, top + down)


def _tiles(x: Tensor, rim: int) -> Tensor:
    """Return a map's tiles, with a rim, as `(y, x, image, row, column, channel)`."""
    (rows, columns), (n, channels, height, width) = _grid(x), x.shape
    pixels, shape = x.permute(0, 2, 3, 1), (n, 4 * rows + 2 * rim, 4 * columns + 2 * rim, channels)
    if pixels.shape != shape:  # `F.pad` would write every value twice
        inner, pixels, bottom, right = pixels, x.new_empty(shape), rim + height, rim + width
        pixels[:, rim:bottom, rim:right] = inner
        pixels[:, :rim] = pixels[:, bottom:] = pixels[:, :, :rim] = pixels[:, :, right:] = 0
    return pixels.unfold(1, 4 + 2 * rim, 4).unfold(2, 4 + 2 * rim, 4).permute(4, 5, 0, 1, 2, 3)


def _transform_input(tiles: Tensor) -> Tensor:
    return (_INPUT @ tiles.reshape(36, -1)).view(36, -1, tiles.shape[-1])


def transform_kernel(weight: Tensor) -> Tensor:
    """Return an `(out, in, 3, 3)` kernel as `(36, in, out)`."""
    return (_KERNEL @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, len(weight), -1).mT


def convolve_transformed(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve with what `transform_kernel` returned."""
    (rows, columns), layout = _grid(x), torch.channels_last
    shape = len(x), kernel.shape[2], 4 * rows, 4 * columns
    result = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    sources, targets = _tiles(x, 1), _tiles(result, 0)
    for images, span in _parts(x):
        products = _transform_input(sources[:, :, images, span]) @ kernel
        if bias is not None:
            products[7] += bias  # the point (1, 1), which counts once in every pixel
        target = targets[:, :, images, span]
        target.copy_((_OUTPUT.T @ products.flatten(1)).view(target.shape))
    if shape[2:] == x.shape[2:]:
        return result
    return result[..., : x.shape[2], : x.shape[3]].clone(memory_format=layout)


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    sources, targets = _tiles(x, 1), _tiles(grad, 0)
    total = x.new_zeros(36, grad.shape[1], x.shape[1])
    for images, span in _parts(x):
        inputs = _transform_input(sources[:, :, images, span])
        products = _OUTPUT @ targets[:, :, images, span].reshape(16, -1)
        total.baddbmm_(products.view(36, -1, grad.shape[1]).mT, inputs)
    return (_KERNEL.T @ total.flatten(1)).view(3, 3, *total.shape[1:]).permute(2, 3, 0, 1)


class _Convolution(torch.autograd.Function):
    """Keeps only the input for the backward pass, and not its larger transform."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return convolve_transformed(x, transform_kernel(weight), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            convolve(grad, weight.flip(2, 3).transpose(0, 1)) if of_x else None,
            _weight_gradient(x, grad) if of_weight else None,
            grad.sum((0, 2, 3)) if of_bias else None,
        )


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.conv2d(x, weight, bias, padding=1)`."""
    return _Convolution.apply(x, weight, bias)
