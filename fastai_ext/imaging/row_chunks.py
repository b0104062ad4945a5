"""Resize scores a band of rows at a time, so that memory doesn't grow with classes times pixels."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastai_ext.base.ops import best_labels, resize

__all__ = ["labels_at", "resized_bands", "row_bands"]

SCORES_AT_ONCE = 1 << 23


def row_bands(scores: Tensor, size: Sequence[int]) -> list[slice]:
    """Split the rows of `size` into bands, each small enough to resize `(B,C,h,w)` scores to.

    Where a gradient is needed there is one band, since autograd would keep them all.
    """
    height, width = size
    if (scores.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return [slice(0, height)]
    step = max(SCORES_AT_ONCE // max(scores.shape[0] * scores.shape[1] * width, 1), 1)
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]


def resized_bands(scores: Tensor, size: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Yield each band's rows, and those rows of `resize(scores, size)` in float32 or better."""
    bands, dtype = row_bands(scores, size), torch.promote_types(scores.dtype, torch.float32)
    if len(bands) == 1:
        yield bands[0], resize(scores.to(dtype), size)
    else:
        for rows in bands:
            yield rows, _resized_rows(scores, rows, size, dtype)


def _resized_rows(scores: Tensor, rows: slice, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    source, (height, width) = scores.shape[2], size
    if source == height:
        return resize(scores[:, :, rows].to(dtype), (rows.stop - rows.start, width))
    scale = source / height
    first = max(math.floor(rows.start * scale) - 1, 0)
    last = min(math.ceil(rows.stop * scale), source - 1)
    wide = resize(scores[:, :, first : last + 1].to(dtype), (last + 1 - first, width))
    # Rounded as torch's kernel rounds, so that a near tie between two classes falls the same way.
    centres = torch.arange(rows.start, rows.stop, dtype=dtype, device=scores.device) + 0.5
    positions = torch.add(centres.new_full((), -0.5), centres, alpha=scale).clamp(min=0)
    above, fraction = positions.long(), positions.frac().unsqueeze(1)
    upper, lower = (wide.index_select(2, row.clamp(max=last) - first) for row in (above, above + 1))
    return lower.mul_(fraction).addcmul_(upper, 1 - fraction)


def labels_at(scores: Tensor, size: Sequence[int]) -> Tensor:
    """Return the `(B,H,W)` best classes of `(B,C,h,w)` scores, once resized to `size`."""
    labels = scores.new_empty(len(scores), *size, dtype=torch.long)
    for rows, band in resized_bands(scores.detach(), size):
        labels[:, rows] = best_labels(band)
    return labels
