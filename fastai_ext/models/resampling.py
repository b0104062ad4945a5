"""Resizing, shifting and pooling along one axis, as matrices."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastai_ext.base.devices import is_mps
from fastai_ext.base.ops import is_traced

__all__ = [
    "MatrixCache",
    "PoolingByMatrices",
    "pooling_for",
    "precise_pooling_matrix",
    "resize_and_shift_matrix",
    "without_padding",
]

_BLOCK_ROWS = 24
_Builder = Callable[[int, int, Tensor], Tensor]


def _positions(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def resize_and_shift_matrix(source: int, target: int, like: Tensor) -> Tensor:
    """Return the `(target, source * 3)` matrix that resizes a kernel's three taps and sums them.

    Column `3 * i + tap` is position `i` of that tap. Its zero border is the convolution's padding.
    """
    centres = ((_positions(target, like) + 0.5) * source / target - 0.5).clamp(0, source - 1)
    bilinear = (1 - (centres.unsqueeze(1) - _positions(source, like)).abs()).clamp(min=0)
    padded = F.pad(bilinear, (0, 0, 1, 1))
    return torch.stack([padded.narrow(0, tap, target) for tap in range(3)], 2).flatten(1)


def precise_pooling_matrix(source: int, bins: int, like: Tensor) -> Tensor:
    """Return the `(bins, source)` matrix of precise RoI pooling over a whole axis.

    A pixel is a tent of half-width 1. Its weight in a bin is the tent's exact mean over the bin.
    """
    borders = _positions(bins + 1, like) * source / bins
    edges = (borders.unsqueeze(1) - _positions(source, like)).clamp(-1, 1)
    area_up_to_edge = edges - edges * edges.abs() / 2
    return area_up_to_edge.diff(dim=0) * bins / source


def _pooling_matrix(length: int, bins: int, like: Tensor) -> Tensor:
    """Return the `(bins, length)` weights of adaptive average pooling."""
    cells, pixels = (torch.arange(count, device=like.device) for count in (bins, length))
    cells = cells.unsqueeze(1)
    inside = ((pixels + 1) * bins > cells * length) & (pixels * bins < (cells + 1) * length)
    return (inside.float() / inside.float().sum(1, keepdim=True)).to(like.dtype)


def _pooled(input: Tensor, output_size: Any) -> Tensor:
    bins = output_size if isinstance(output_size, tuple | list) else (output_size, output_size)
    rows, columns = (
        _pooling_matrix(length, length if count is None else count, input)
        for length, count in zip(input.shape[-2:], bins, strict=True)
    )
    return rows @ (input @ columns.T)


class PoolingByMatrices(TorchFunctionMode):
    """Does adaptive average pooling by matrix products.

    The ONNX exporter would fix the bins at the traced size, and MPS refuses uneven ones.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_binned = func is F.adaptive_avg_pool2d and args[1] not in (1, (1, 1))
        return (_pooled if is_binned else func)(*args, **(kwargs or {}))


def pooling_for(images: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which the images' device can pool to any number of bins."""
    return PoolingByMatrices() if is_mps(images) else nullcontext()


def _covering_matrix(cells: int, length: int, stride: int, like: Tensor) -> Tensor:
    """Return the weight of each position of `like`'s last axis in each of `cells`."""
    positions = torch.arange(like.shape[-1], device=like.device, dtype=torch.float32)
    step = positions.new_ones(()) * length / (cells * stride)
    centres = (torch.arange(cells, device=like.device) + 0.5) * step - 0.5
    weights = (1 - (centres.unsqueeze(1) - positions).abs() / step.clamp(min=1)).clamp(min=0)
    return (weights / weights.sum(1, keepdim=True)).to(like.dtype)


def without_padding(
    x: Tensor, strides: Sequence[int], cells: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """Resample the map `x` of a padded image to `cells`, which cover exactly the image's `shape`.

    The map reaches past the image by the padding, so a plain resize would shift it.
    """
    rows, columns = (
        _covering_matrix(*axis) for axis in zip(cells, shape, strides, (x.mT, x), strict=True)
    )
    x = columns @ x.permute(0, 2, 3, 1)
    return (rows @ x.flatten(2)).unflatten(2, x.shape[2:]).permute(0, 3, 1, 2)


class _Block(NamedTuple):
    """Some rows of a matrix, without the columns that are zero in all of them."""

    values: Tensor
    first_column: int


def _blocks(matrix: np.ndarray, dtype: torch.dtype, device: torch.device) -> list[_Block]:
    blocks = []
    for rows in np.array_split(matrix, max(round(len(matrix) / _BLOCK_ROWS), 1)):
        used = np.flatnonzero(rows.any(axis=0))
        first, last = (int(used[0]), int(used[-1])) if used.size else (0, 0)
        values = torch.tensor(rows[:, first : last + 1], dtype=dtype)
        blocks.append(_Block(values.to(device), first))
    return blocks


@lru_cache(maxsize=256)
def _blocks_both_ways(
    build: _Builder, source: int, target: int, dtype: torch.dtype, device: torch.device
) -> tuple[list[_Block], list[_Block]]:
    matrix = build(source, target, torch.empty((), dtype=torch.float64, device="cpu")).numpy()
    return _blocks(matrix, dtype, device), _blocks(matrix.T, dtype, device)


class _BandedProduct(torch.autograd.Function):
    """`matrix @ x` block by block, so that the work is linear in the length of the axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, blocks: list[_Block], transposed: list[_Block]) -> Tensor:
        ctx.blocks = transposed, blocks
        parts = [  # under autocast, a gradient may have another dtype than the input had
            torch.bmm(block.to(x.dtype).expand(len(x), -1, -1), x.narrow(1, first, block.shape[1]))
            for block, first in blocks
        ]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _BandedProduct.apply(grad, *ctx.blocks), None, None


class MatrixCache:
    """Multiplies by the matrices of `build(source, target, like)`, keeping them on the device."""

    def __init__(self, build: _Builder) -> None:
        self.build = build

    def apply(self, x: Tensor, source: int, target: int) -> Tensor:
        """Multiply each matrix of `x`, shaped `(N, rows, columns)`, from the left."""
        if is_traced(x):  # a tracer can't follow the blocks, and its tensors must not be kept
            like = x.new_empty((), dtype=torch.promote_types(x.dtype, torch.float32))
            return torch.bmm(self.build(source, target, like).to(x).expand(x.shape[0], -1, -1), x)
        blocks = _blocks_both_ways(self.build, source, target, x.dtype, x.device)
        return _BandedProduct.apply(x, *blocks)
