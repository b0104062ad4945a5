"""Blend sliding windows into an image's scores, a strip of rows at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

__all__ = ["blended_strips", "window_stride"]


def window_stride(window: int, overlap: float) -> int:
    """Return the pixels from one window to the next."""
    return max(round(window * (1 - overlap)), 1)


def _windows(length: int, window: int, overlap: float) -> list[tuple[slice, Tensor]]:
    """Return each window's span and tapered weights along one axis. The weights sum to 1."""
    window = min(window, length)
    starts = *range(0, length - window, window_stride(window, overlap)), length - window
    spans = [slice(start, start + window) for start in starts]
    taper = torch.minimum(torch.arange(1.0, window + 1), torch.arange(float(window), 0, -1))
    total = torch.zeros(length)
    for span in spans:
        total[span] += taper
    return [(span, taper / total[span]) for span in spans]


def blended_strips(
    score: Callable[[slice, slice], Tensor], shape: tuple[int, int], window: int, overlap: float
) -> Iterator[Tensor]:
    """Yield the `(B,C,rows,W)` scores from the top, holding only one row of windows.

    `score(rows, columns)` gives a window's scores. Each result is overwritten by the next.
    """
    down, across = (_windows(length, window, overlap) for length in shape)
    ends = [rows.start for rows, _ in down[1:]] + [shape[0]]
    strip = torch.empty(0)
    for (rows, row_weights), end in zip(down, ends, strict=True):
        for columns, column_weights in across:
            scores = score(rows, columns)
            strip = strip if len(strip) else scores.new_zeros(*scores.shape[:3], shape[1])
            weights = torch.outer(row_weights, column_weights).to(scores)
            strip[..., columns].addcmul_(scores, weights)
        finished = end - rows.start
        yield strip[:, :, :finished]
        for plane in strip.flatten(0, 1):  # one at a time, so that the move needs no second strip
            plane[:-finished] = plane[finished:].clone()
            plane[-finished:] = 0
