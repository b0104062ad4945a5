"""Small tensor operations for images and masks."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastai_ext.errors import InputError

__all__ = [
    "best_labels",
    "binary_score",
    "drop_channel_axis",
    "is_traced",
    "one_hot2d",
    "resize",
    "round2nearest_multiple",
]

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def resize(x: Tensor, size: int | Sequence[int]) -> Tensor:
    """Resize the last two of `x`'s 2 to 4 dimensions, and return `x` itself if it fits.

    Floats are interpolated bilinearly. Integers and booleans take the nearest value, exactly.
    """
    is_side = isinstance(size, (int, np.integer))  # torch 2.6 can't compile a union of types
    shape = tuple(map(int, (size, size) if is_side else size))  # type: ignore[arg-type]
    if not 2 <= x.ndim <= 4 or len(shape) != 2 or min(shape) < 1:
        raise InputError(
            f"resize got a tensor of shape {tuple(x.shape)} and the size {size}. It needs 2 to 4 "
            "dimensions, and a positive side or (height, width)."
        )
    if x.shape[-2:] == shape:
        return x
    if x.is_floating_point():
        batch = x if x.ndim == 4 else x.reshape(1, -1, *x.shape[-2:])
        resized = F.interpolate(batch, shape, mode="bilinear", align_corners=False)
        return resized if x.ndim == 4 else resized.reshape(*x.shape[:-2], *shape)
    picked = x.view(_SIGNED.get(x.dtype, x.dtype))  # torch can't index the wide unsigned types
    for axis, side in zip((-1, -2), reversed(shape), strict=True):
        # Resizing the positions, and not the labels, keeps ids exact beyond a float's 24 bits.
        positions = torch.arange(x.shape[axis], dtype=torch.float32, device=x.device)
        nearest = F.interpolate(positions.view(1, 1, -1), side).view(-1).long()
        picked = picked.index_select(axis, nearest)
    return picked.view(x.dtype)


def round2nearest_multiple(x: int, p: int) -> int:
    """Round `x` up to a multiple of `p`."""
    if p <= 0:
        raise InputError(f"Can't round to a multiple of {p}. Pass a positive number.")
    return -(-x // p) * p


def one_hot2d(x: Tensor, h: int, w: int) -> Tensor:
    """Turn `(..., 2)` row and column pairs into int64 `(..., h, w)` maps with a single one."""
    if x.shape[-1:] != (2,) or x.is_floating_point():
        raise InputError(f"one_hot2d needs integer (..., 2) pairs, not {x.dtype} {tuple(x.shape)}.")
    rows, columns = x.long().unbind(-1)
    outside = (rows < 0) | (rows >= h) | (columns < 0) | (columns >= w)
    if x.device.type == "cpu" and outside.any():
        raise InputError(
            f"The position {x[outside][0].tolist()} is outside a {h}x{w} map. "
            "Pairs are (row, column), counted from 0."
        )
    # On a GPU, reading `outside` would stall it. There, one_hot's own check refuses the -1.
    flat = torch.where(outside, -1, rows * w + columns)
    return F.one_hot(flat, h * w).unflatten(-1, (h, w))


def binary_score(x: Tensor, o: int) -> Tensor:
    """Return channel `o` of `(B,C,H,W)` scores less the sum of the others, as `(B,H,W)`."""
    if x.ndim != 4 or not -x.shape[1] <= o < x.shape[1]:
        raise InputError(f"binary_score needs (B,C,H,W) with a channel {o}, not {tuple(x.shape)}.")
    o %= x.shape[1]
    return x[:, o] - x[:, :o].sum(1) - x[:, o + 1 :].sum(1)


def best_labels(scores: Tensor) -> Tensor:
    """Return `scores.argmax(1)`, several times faster on the CPU."""
    return scores.max(1).indices


def is_traced(x: Tensor) -> bool:
    """Return whether `x` is being compiled, exported or traced, and so may hold no values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor


def drop_channel_axis(labels: Tensor) -> Tensor:
    """Return `(B,1,H,W)` labels as `(B,H,W)`, and other shapes as they are."""
    return labels.squeeze(1) if labels.ndim == 4 else labels
