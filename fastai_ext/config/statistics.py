"""What a run's choices are made from."""

import math
from functools import cached_property

import numpy as np

from fastai_ext.bunch import typical_side
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.widths import class_widths
from fastai_ext.errors import some

__all__ = ["Statistics"]

_THIN = 8.0  # pixels: two cells of the logits at stride 4
_THIN_SHARE = 1 / 40  # of the image's side: in a tiny image, everything is a few pixels wide


class Statistics:
    """The sizes and the classes of a data set. Masks are read only if a choice needs them."""

    def __init__(self, dataset: SegmentationData) -> None:
        self.classes, self.train = dataset.classes, checked_split(dataset, "train")
        self.splits = {name: checked_split(dataset, name) for name in dataset}

    @cached_property
    def side(self) -> int:
        """The training images' median shorter side."""
        return typical_side(self.train.shapes)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each class's fraction of the labelled pixels."""
        pixels = self.train.class_pixels()
        area = sum(map(math.prod, self.train.shapes)) if self.train.overlapping else pixels.sum()
        return pixels / max(area, 1)

    @cached_property
    def widths(self) -> dict[int, float]:
        """The width of each class but the background, in an image of the typical size."""
        side = None if self.train.is_region else self.side
        widths = class_widths(self.train, len(self.classes), side)
        if not self.train.overlapping:  # or the commonest class is an object too
            widths[self.shares.argmax()] = math.nan
        return {label: width for label, width in enumerate(widths.tolist()) if width > 0}

    def thin_finding(self, size: int) -> str | None:
        """Describe the thin classes, if they are at least half of the objects at that size."""
        widths = {label: width * size / self.side for label, width in self.widths.items()}
        thin = [label for label, width in widths.items() if width < min(_THIN, size * _THIN_SHARE)]
        if not thin or 2 * len(thin) < len(widths):
            return None
        names, width = some([self.classes[label] for label in thin]), min(widths.values())
        return f"thin structures ({names}), from {width:.1f} pixels wide"

    def pixels_in(self, split: str, size: int | str) -> float:
        """Return the pixels of a split's images, as a model of that size sees them."""
        shapes = self.splits[split].shapes if split in self.splits else []
        if isinstance(size, str):
            return sum(map(math.prod, shapes))
        return sum(size**2 * max(shape) / min(shape) for shape in shapes)
