"""Resize scores in chunks of rows, so that memory doesn't grow with classes times pixels."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fastai_ext.base.ops import best_labels, resize

__all__ = ["labels_at", "resized_chunks", "resized_strips", "row_chunks"]

SCORES_AT_ONCE = 1 << 23


def _rows_at_once(scores: Tensor, width: int) -> int:
    return max(SCORES_AT_ONCE // max(scores.shape[0] * scores.shape[1] * width, 1), 1)


def _chunks(start: int, stop: int, step: int) -> list[slice]:
    return [slice(top, min(top + step, stop)) for top in range(start, stop, step)]


def row_chunks(scores: Tensor, size: Sequence[int]) -> list[slice]:
    """Split the rows of `size` into chunks, each small enough to resize `(B,C,h,w)` scores to.

    Where a gradient is needed there is one chunk, since autograd would keep them all.
    """
    if (scores.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return [slice(0, size[0])]
    return _chunks(0, size[0], _rows_at_once(scores, size[1]))


def resized_chunks(scores: Tensor, size: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk's rows, and those rows of `resize(scores, size)` in float32 or better."""
    if len(chunks := row_chunks(scores, size)) == 1:
        yield chunks[0], resize(_widened(scores), size)
    else:
        for rows in chunks:
            yield rows, _resized_rows(scores, 0, scores.shape[2], rows, size)


def resized_strips(
    strips: Iterable[Tensor], n_rows: int, size: Sequence[int]
) -> Iterator[tuple[slice, Tensor]]:
    """Do as `resized_chunks`, for `n_rows` rows of scores that come in strips from the top."""
    kept: list[Tensor] = []
    received = done = 0
    for strip in strips:
        step = _rows_at_once(strip, max(size[1], strip.shape[3]))
        for part in strip.split(step, 2):
            held, received = torch.cat([*kept, part], 2), received + part.shape[2]
            ready = size[0] if received == n_rows else (received - 1) * size[0] // n_rows
            for rows in _chunks(done, ready, step):
                yield rows, _resized_rows(held, received - held.shape[2], n_rows, rows, size)
            kept, done = [held[:, :, -(n_rows // size[0] + 4) :]], ready  # all that is read again


def _widened(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def _resized_rows(held: Tensor, top: int, n_rows: int, rows: slice, size: Sequence[int]) -> Tensor:
    """Return `rows` of the resized scores. `held` are some of their `n_rows` rows, from `top`."""
    scale, width = n_rows / size[0], size[1]
    if scale == 1:
        same = held[:, :, rows.start - top : rows.stop - top]
        return resize(_widened(same), (same.shape[2], width))
    first = max(math.floor(rows.start * scale) - 1, 0)
    needed = held[:, :, first - top : math.ceil(rows.stop * scale) + 1 - top]
    wide = resize(_widened(needed), (needed.shape[2], width))
    # Rounded as torch's kernel rounds, so that a near tie between two classes falls the same way.
    centres = torch.arange(rows.start, rows.stop, dtype=wide.dtype, device=wide.device) + 0.5
    positions = torch.add(centres.new_full((), -0.5), centres, alpha=scale).clamp(min=0)
    above, fraction = positions.long() - first, positions.frac().unsqueeze(1)
    last = wide.shape[2] - 1
    upper, lower = (wide.index_select(2, row.clamp(max=last)) for row in (above, above + 1))
    return lower.mul_(fraction).addcmul_(upper, 1 - fraction)


def labels_at(scores: Tensor, size: Sequence[int]) -> Tensor:
    """Return the `(B,H,W)` best classes of `(B,C,h,w)` scores, once resized to `size`."""
    labels = scores.new_empty(len(scores), *size, dtype=torch.long)
    for rows, chunk in resized_chunks(scores.detach(), size):
        labels[:, rows] = best_labels(chunk)
    return labels
