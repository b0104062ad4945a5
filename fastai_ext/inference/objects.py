"""The objects in a mask: the regions of each class but the background."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from fastai_ext.errors import InputError
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.regions import Regions, find_regions
from fastai_ext.inference.decision import background_class

__all__ = ["OBJECT_COLUMNS", "least_area", "list_objects", "object_regions"]

OBJECT_COLUMNS = (
    *("class", "pixels", "left", "top", "width", "height"),
    *("centre_x", "centre_y", "confidence"),
)


def least_area(card: ModelCard, min_area: int | None) -> int:
    """Return the pixels that an object must have: as asked, or by default as on the card."""
    if min_area is not None and not (isinstance(min_area, Integral) and min_area >= 0):
        raise InputError(f"The least area must be a whole number from 0, not {min_area!r}.")
    return card.min_area if min_area is None else min_area


def object_regions(mask: np.ndarray, card: ModelCard) -> Iterator[Regions]:
    """Yield the regions of an `(H,W)` mask, or those of each class of a `(C,H,W)` one."""
    if not card.overlapping:
        labels = np.arange(len(card.classes))
        yield find_regions(mask, (labels != background_class(card)) & (labels != card.ignore_index))
        return
    for label, layer in enumerate(mask):
        regions = find_regions(layer, np.array([False, True]))
        yield regions._replace(labels=regions.labels * label)


def list_objects(
    mask: np.ndarray, confidence: np.ndarray, card: ModelCard, min_area: int
) -> Iterator[tuple[Any, ...]]:
    """Yield the `OBJECT_COLUMNS` of each object, by class and then from the top.

    `confidence` has the mask's shape, and holds the probability of each pixel's class.
    """
    layers = confidence.reshape(-1, *mask.shape[-2:])
    for regions, layer in zip(object_regions(mask, card), layers, strict=True):
        order = np.argsort(regions.labels, kind="stable")
        if len(kept := order[regions.pixels[order] >= min_area]):
            centres, means = regions.centres().round(2), regions.means(layer).round(4)
            columns = regions.pixels, *regions.boxes(), *centres, means
            names = [card.classes[label] for label in regions.labels[kept].tolist()]
            yield from zip(names, *(column[kept].tolist() for column in columns), strict=True)
