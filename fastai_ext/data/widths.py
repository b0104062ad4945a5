"""Measure how wide each class's structures are."""

import math

import numpy as np

from fastai_ext.data.splits import CheckedSplit

__all__ = ["class_widths"]

_MOST_PAIRS = 48
_MOST_PIXELS = 1 << 26
_ROWS_AT_ONCE = 1024


def _area_and_outline(mask: np.ndarray, n_classes: int) -> np.ndarray:
    """Return each class's pixels, and the edges of pixels that it shares with another label."""

    def count(labels: np.ndarray) -> np.ndarray:
        known = labels[(labels >= 0) & (labels < n_classes)]
        return np.bincount(known.astype(np.intp), minlength=n_classes)

    totals = np.zeros((2, n_classes))
    for top in range(0, len(mask), _ROWS_AT_ONCE):
        rows, with_next = mask[top : top + _ROWS_AT_ONCE], mask[top : top + _ROWS_AT_ONCE + 1]
        totals[0] += count(rows)
        for one, other in ((rows[:, :-1], rows[:, 1:]), (with_next[:-1], with_next[1:])):
            differs = one != other
            totals[1] += count(one[differs]) + count(other[differs])
    return totals


def class_widths(split: CheckedSplit, n_classes: int, side: int | None = None) -> np.ndarray:
    """Return each class's mean width in pixels: twice its area over the length of its outline.

    It is taken from a sample of the pairs, and is NaN for a class that has no outline there.

    Args:
        split: The pairs.
        n_classes: The number of classes.
        side: Measure as if each image's shorter side were scaled to this.
    """
    totals, pixels = np.zeros((2, n_classes)), 0
    for index in np.random.default_rng(0).permutation(len(split))[:_MOST_PAIRS].tolist():
        mask = split[index][1].numpy(force=True)
        zoom = side / min(mask.shape[-2:]) if side else 1
        if split.overlapping:
            own = np.stack([_area_and_outline(plane, 2)[:, 1] for plane in mask], 1)
        else:
            own = _area_and_outline(mask, n_classes)
        totals += own * [[zoom**2], [zoom]]
        if (pixels := pixels + math.prod(mask.shape[-2:])) >= _MOST_PIXELS:
            break
    area, steps = totals
    length = steps * math.pi / 4  # a staircase is longer than its line, by 4/pi over all directions
    return np.divide(2 * area, length, out=np.full(n_classes, np.nan), where=length > 0)
