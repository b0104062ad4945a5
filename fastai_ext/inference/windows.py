"""Blend sliding windows into scores, and resize scores, a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.ops import is_traced, resize

__all__ = ["OVERLAP", "blended_rows", "resized_rows", "window_stride"]

OVERLAP = 0.25  # the default, and what an ONNX file has
_SCORES_AT_ONCE = 1 << 24


def window_stride(window: int, overlap: float) -> int:
    """Return the pixels from one window to the next."""
    return max(round(window * (1 - overlap)), 1)


def _windows(length: int, window: int, overlap: float) -> list[tuple[slice, Tensor]]:
    """Return each window's span and tapered weights along one axis. The weights sum to 1."""
    window = min(window, length)
    stride = window_stride(window, overlap)
    spans = [
        slice(start, start + window)
        for start in (*range(0, length - window, stride), length - window)
    ]
    taper = torch.minimum(torch.arange(1.0, window + 1), torch.arange(float(window), 0, -1))
    total = torch.zeros(length)
    for span in spans:
        total[span] += taper
    return [(span, taper / total[span]) for span in spans]


def blended_rows(
    score: Callable[[slice, slice], Tensor], shape: tuple[int, int], window: int, overlap: float
) -> Iterator[Tensor]:
    """Yield an image's `(C,rows,W)` scores from the top, holding only one band of windows.

    `score(rows, columns)` gives a window's scores. Each result is overwritten by the next.
    """
    bands, across = (_windows(length, window, overlap) for length in shape)
    band: Tensor | None = None
    for index, (rows, row_weights) in enumerate(bands):
        for columns, column_weights in across:
            scores = score(rows, columns)
            if band is None:
                band = scores.new_zeros(len(scores), len(row_weights), shape[1])
            band[:, :, columns].addcmul_(
                scores, torch.outer(row_weights, column_weights).to(scores)
            )
        if band is not None:
            finished = (
                bands[index + 1][0].start if index + 1 < len(bands) else shape[0]
            ) - rows.start
            yield band[:, :finished]
            for plane in band:  # a class at a time, so that the move needs no second band
                plane[:-finished] = plane[finished:].clone()
                plane[-finished:] = 0


def _resized(scores: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize `(C,h,w)` scores as `resize` does, which on a CPU takes four times as long."""
    is_plain = scores.is_cpu and scores.dtype == torch.float32 and not is_traced(scores)
    if not is_plain or scores.shape[1:] == tuple(shape):
        return resize(scores, shape)
    result = scores.new_empty(len(scores), *shape)
    for plane, target in zip(scores.contiguous().numpy(force=True), result.numpy(), strict=True):
        cv2.resize(plane, target.shape[::-1], target)
    return result


def resized_rows(
    strips: Iterable[Tensor], n_rows: int, shape: Sequence[int]
) -> Iterator[tuple[slice, Tensor]]:
    """Resize `n_rows` rows of scores to `shape` bilinearly, and yield each span with its scores."""
    height, width = shape
    position = np.clip((np.arange(height) + 0.5) * (n_rows / height) - 0.5, 0, n_rows - 1)
    above, below = np.floor(position).astype(int), np.ceil(position).astype(int)
    filled = received = 0
    last_row: list[Tensor] = []
    for strip in strips:
        step = max(_SCORES_AT_ONCE // (len(strip) * max(width, strip.shape[2])), 1)
        if strip.shape[1] == n_rows and max(height, n_rows) <= step:  # all at once is faster
            yield slice(0, height), _resized(strip, shape)
            return
        for part in strip.split(step, 1):
            rows, first = torch.cat([*last_row, part], 1), received - len(last_row)
            received, last_row = received + part.shape[1], [rows[:, -1:]]
            ready = int(np.searchsorted(below, received))
            for start in range(filled, ready, step):
                span = slice(start, min(start + step, ready))
                scores = rows[:, above[span] - first]
                if height != n_rows:
                    fraction = torch.from_numpy(position[span] - above[span]).to(rows).unsqueeze(1)
                    scores = scores.lerp(rows[:, below[span] - first], fraction)
                yield span, resize(scores, (scores.shape[1], width))
            filled = ready
