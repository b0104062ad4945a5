"""Measure where the classes of one mask lie on each other."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import cv2
import numpy as np

from fastai_ext.data.pair import Piece

__all__ = ["PairCounts", "covered_pixels", "crossed_pixels"]

PairCounts = list[list[int]]  # rows of two stored values and a number of pixels
_EDGE, _EDGE_SHARE = 5, 0.01  # a narrower overlap is an edge: in pixels, and of the shorter side
_SMALL = 0.25  # of the area of the shape beneath
_ALMOST_ALL = 0.95


def _rows(counts: Counter[tuple[int, int]]) -> PairCounts:
    return [[*values, count] for values, count in sorted(counts.items())]


def _tally(counts: Counter[tuple[int, int]], value: int, others: np.ndarray) -> None:
    for other, count in zip(*np.unique(others, return_counts=True), strict=True):
        counts[value, int(other)] += int(count)


def covered_pixels(pieces: Sequence[Piece], mask: np.ndarray) -> PairCounts:
    """Count the pixels of each value at which the finished `mask` shows each other value."""
    covered, counts = defaultdict(list), Counter[tuple[int, int]]()
    for piece in pieces:
        if (pixels := piece.pixels & (mask[piece.window] != piece.value)).any():
            covered[piece.value].append((piece.window, pixels))
    for value, parts in covered.items():
        united = np.zeros(mask.shape, bool)
        for window, pixels in parts:
            united[window] |= pixels
        _tally(counts, value, mask[united])
    return _rows(counts)


def crossed_pixels(pieces: Sequence[Piece], shape: tuple[int, int]) -> PairCounts:
    """Count the pixels that were meant to have two values.

    Those leave out edges, and outlines that are painted over others, as a car is over a road. That
    is so if one is far smaller than the other or lies within others, or if they fill the image.
    """
    pieces = sorted(pieces, key=lambda piece: -np.count_nonzero(piece.pixels))
    values = np.array([0, *(piece.value for piece in pieces)])
    areas = np.array([0, *(np.count_nonzero(piece.pixels) for piece in pieces)])
    on_top = np.zeros(shape, np.min_scalar_type(len(pieces)))  # the pieces count from 1
    square = np.ones((max(_EDGE, round(_EDGE_SHARE * min(shape))) | 1,) * 2, np.uint8)
    counts = Counter[tuple[int, int]]()
    for number, piece in enumerate(pieces, 1):
        beneath, is_other = on_top[piece.window], (values != piece.value) & (areas > 0)
        shared = piece.pixels & is_other[beneath]
        if piece.is_outline:
            lies_within = np.count_nonzero(shared) >= _ALMOST_ALL * areas[number]
            shared &= (areas[number] >= _SMALL * areas)[beneath] & (not lies_within)
        if shared.any():
            wide = cv2.morphologyEx(np.pad(shared, 1).astype(np.uint8), cv2.MORPH_OPEN, square)
            _tally(counts, piece.value, values[beneath[wide[1:-1, 1:-1] > 0]])
        beneath[piece.pixels] = number
    is_filled = np.count_nonzero(on_top) >= _ALMOST_ALL * on_top.size
    return [] if is_filled and pieces[0].is_outline else _rows(counts)
