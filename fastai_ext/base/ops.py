"""Small tensor operations for images and masks."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastai_ext.base.devices import widest_float
from fastai_ext.errors import InputError

__all__ = [
    "at_least",
    "best_labels",
    "binary_score",
    "drop_channel_axis",
    "histogram",
    "is_traced",
    "one_hot2d",
    "resize",
    "round2nearest_multiple",
]

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_MOST_COPIES = 256
_MOST_CELLS = 1 << 26
_VALUES_PER_CELL = 16  # so that clearing and adding up the copies stays a small part of the work


def resize(x: Tensor, size: int | Sequence[int]) -> Tensor:
    """Resize an image, a mask or a batch of them.

    Floats are interpolated bilinearly. Integers and booleans take the nearest value, exactly.

    Args:
        x: A tensor of 2 to 4 dimensions, of which the last two are the height and the width.
        size: The new `(height, width)` in pixels, or one length for both.

    Returns:
        A tensor of `x`'s dtype. It is `x` itself if that has the size already.

    Raises:
        InputError: `x` has too few or too many dimensions, or `size` isn't positive.
    """
    is_square = isinstance(size, (int, np.integer))  # older torch can't compile a union of types
    lengths: Any = (size, size) if is_square else size
    # While a model is exported its lengths are symbols, which `int` or a comparison would fix.
    shape: Any = tuple(n if isinstance(n, torch.SymInt) else int(n) for n in lengths)
    if not 2 <= x.ndim <= 4 or len(shape) != 2 or shape[0] < 1 or shape[1] < 1:
        raise InputError(
            f"resize got a tensor of shape {tuple(x.shape)} and the size {size}. It needs 2 to 4 "
            "dimensions, and a positive length or (height, width)."
        )
    if all(type(n) is int for n in (*x.shape[-2:], *shape)) and x.shape[-2:] == shape:
        return x
    if x.is_floating_point():
        batch = x if x.ndim == 4 else x.reshape(1, -1, *x.shape[-2:])
        resized = F.interpolate(batch, shape, mode="bilinear", align_corners=False)
        return resized if x.ndim == 4 else resized.reshape(*x.shape[:-2], *shape)
    picked = x.view(_SIGNED.get(x.dtype, x.dtype))  # torch can't index the wide unsigned types
    for axis, length in zip((-1, -2), reversed(shape), strict=True):
        # Resizing the positions, and not the labels, keeps ids exact beyond a float's 24 bits.
        positions = torch.arange(x.shape[axis], dtype=torch.float32, device=x.device)
        nearest = F.interpolate(positions.view(1, 1, -1), length).view(-1).long()
        picked = picked.index_select(axis, nearest)
    return picked.view(x.dtype)


def at_least(length: int, least: int) -> int:
    """Return the larger. In a model that is being exported, `max` would fix the choice."""
    if not isinstance(length, torch.SymInt):  # older torch can't compile `sym_max` of constants
        return max(length, least)
    return cast(int, torch.sym_max(length, least))


def round2nearest_multiple(x: int, p: int) -> int:
    """Round up to a multiple: always up, in spite of the name.

    Args:
        x: The number to round, such as an image's height.
        p: What the result must be a multiple of, such as a model's stride.

    Raises:
        InputError: `p` isn't positive.
    """
    if p <= 0:
        raise InputError(f"Can't round to a multiple of {p}. Pass a positive number.")
    return (x + p - 1) // p * p


def one_hot2d(x: Tensor, h: int, w: int) -> Tensor:
    """Turn pixel positions into one-hot maps.

    Args:
        x: `(..., 2)` integer pairs of row and column, counted from 0.
        h: The maps' height.
        w: The maps' width.

    Returns:
        `(..., h, w)` int64 maps, each 1 at its position and 0 elsewhere.

    Raises:
        InputError: `x` doesn't hold integer pairs, or a position is outside the map. On a GPU,
            the latter is a device-side assertion instead.
    """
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
    """Score one class against the rest: its channel minus the sum of the other channels.

    Args:
        x: `(B,C,H,W)` scores.
        o: The class's channel. A negative one counts from the end.

    Returns:
        `(B,H,W)` scores.

    Raises:
        InputError: `x` doesn't have four dimensions, or has no channel `o`.
    """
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


def histogram(slots: Tensor, n_slots: int, amounts: Tensor | None = None) -> Tensor:
    """Count how often each index occurs, or sum a value for each, as `numpy.bincount` does.

    Args:
        slots: Integer indices from 0 to `n_slots - 1`, of any shape.
        n_slots: The length of the result.
        amounts: Floats or booleans in the shape of `slots`, to sum in place of counting.

    Returns:
        `(n_slots,)` int64, or for float amounts the device's widest float: a float32 sum drifts.
    """
    if amounts is None:
        amounts = slots.new_ones(()).expand(slots.shape)
    else:  # inductor can't fuse adds of int64
        amounts = amounts.to(widest_float(amounts) if amounts.is_floating_point() else torch.int32)
    # Neighbouring pixels mostly have one slot, and a GPU's atomic adds to one address take turns.
    # So neighbours count in different copies of the histogram.
    cells = min(slots.numel() // _VALUES_PER_CELL, _MOST_CELLS)
    copies = max(min(cells // n_slots, _MOST_COPIES), 1)
    lanes = torch.arange(slots.shape[-1], dtype=slots.dtype, device=slots.device) % copies
    places = torch.add(lanes, slots, alpha=copies).flatten()
    counts = amounts.new_zeros(n_slots * copies).index_add_(0, places, amounts.flatten())
    return counts.view(n_slots, copies).sum(1)
