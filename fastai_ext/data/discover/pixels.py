"""Judge files by the pixels of a few, where their names leave a doubt."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from fastai_ext.data.layers import levels
from fastai_ext.errors import DataError
from fastai_ext.imaging.decoding import RawMask, read_mask

__all__ = [
    "are_alike",
    "are_black_and_white",
    "disagree",
    "few",
    "has_smoothed_rim",
    "has_soft_edges",
    "have_own_ids",
    "look_like_masks",
    "mostly_overlap",
    "nearly_coincide",
]

T = TypeVar("T")


def few(items: Sequence[T], count: int = 4) -> Sequence[T]:
    """Return a few evenly spread items."""
    return items[:: max(len(items) // count, 1)][:count]


def _masks(files: Sequence[Path]) -> list[RawMask]:
    """Read files as masks, or return none if one of them is no mask."""
    try:
        return [read_mask(path) for path in files]
    except DataError:  # that is the answer here; the scan reports the files that are used
        return []


def _of_one_size(masks: Sequence[RawMask]) -> bool:
    return len({mask.values.shape for mask in masks}) == 1


def look_like_masks(files: Sequence[Path]) -> bool:
    """Return whether the files have few values or are mostly flat, as photos aren't."""
    masks = [mask.values for path in few(files) for mask in _masks([path])]
    return bool(masks) and all(
        len(np.unique(values)) <= 24 or np.mean(values.flat[1:] == values.flat[:-1]) > 0.8
        for values in masks
    )


def are_black_and_white(files: Sequence[Path]) -> bool:
    """Return whether the files have one level on black, apart from soft edges."""
    masks = _masks(files)
    return bool(masks) and all(
        mask.lossy or len(np.unique(mask.values)) <= 2 or has_soft_edges(mask) for mask in masks
    )


def have_own_ids(files: Sequence[Path]) -> bool:
    """Return whether the files draw with different values, which then say more than their names."""
    return len({mask.values.max() for mask in _masks(few(files, 16)) if not mask.lossy} - {0}) > 1


def has_soft_edges(mask: RawMask) -> bool:
    """Return whether the levels between a mask's two ends form thin lines, and not areas."""
    grey = levels(mask)
    between = (grey != grey.min()) & (grey != grey.max())
    if not 0 < between.mean() < 0.75:
        return False
    padded = np.pad(mask.values.astype(np.int32), 1, constant_values=-1)
    middle = padded[1:-1, 1:-1]
    is_wide = (middle == padded[1:-1, :-2]) | (middle == padded[1:-1, 2:])
    is_high = (middle == padded[:-2, 1:-1]) | (middle == padded[2:, 1:-1])
    return bool((is_wide & is_high)[between].mean() < 0.4)


def has_smoothed_rim(mask: RawMask) -> bool:
    """Return whether the greys are one rim of pixels, so that any threshold gives much the same."""
    grey = levels(mask)
    between, inside = (grey > 31) & (grey < 224), (grey >= 128).astype(np.uint8)
    rim = cv2.morphologyEx(inside, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    return bool(rim[between].sum() >= 0.75 * between.sum())


def are_alike(files: Sequence[Path]) -> bool:
    """Return whether different images have almost the same mask, as with a field of view."""
    masks = _masks(few(files))
    if len(masks) < 2 or not _of_one_size(masks):
        return False
    inside = np.array([levels(mask) > 0 for mask in masks])
    return bool(inside.all(0).sum() > 0.9 * inside.any(0).sum() and not inside.all())


def disagree(first: Path, second: Path) -> bool:
    """Return whether two masks have other regions, and not just other values, colours or sizes."""
    masks = _masks([first, second])
    if not _of_one_size(masks) or masks[1].lossy:
        return False
    left, right = (mask.values.astype(np.int64) for mask in masks)
    return len({len(np.unique(values)) for values in (left, right, (left << 32) + right)}) > 1


def mostly_overlap(groups: Sequence[Sequence[Path]]) -> bool:
    """Return whether each image's masks cover the same pixels, as two people's labels would."""
    shared = covered = 0
    for masks in map(_masks, few([files[:16] for files in groups if len(files) > 1])):
        if _of_one_size(masks):
            greys = map(levels, masks)
            depth = np.sum([grey > grey.max() / 2 for grey in greys], axis=0)
            shared, covered = shared + (depth > 1).sum(), covered + (depth > 0).sum()
    return shared > 0.3 * covered


def nearly_coincide(groups: Sequence[Sequence[Path]]) -> bool:
    """Return whether each of an image's masks has a twin. Classes that only overlap have none."""
    matched = []
    for masks in map(_masks, few([files[:16] for files in groups if len(files) > 1])):
        greys = map(levels, masks if _of_one_size(masks) else ())
        inside = [grey > grey.max() / 2 for grey in greys if grey.any()]
        near = [cv2.dilate(it.view(np.uint8), np.ones((3, 3), np.uint8)) > 0 for it in inside]
        for one in range(len(inside)):
            matched.append(
                any(
                    min(near[one][inside[other]].mean(), near[other][inside[one]].mean()) > 0.7
                    for other in range(len(inside))
                    if other != one
                )
            )
    return 2 * sum(matched) >= len(matched)
