"""Present large images as many tiles, so that an epoch covers their area."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.splits import CheckedSplit

__all__ = ["Tiles", "count_crops", "is_large", "training_tiles", "validation_tiles"]

Shape = tuple[int, int]
Span = tuple[int, int, int]  # along one axis: the start, the stop, and the first scored pixel
_CROPS_IN_A_LARGE_IMAGE = 4


def is_large(shape: Shape, crop: Shape) -> bool:
    """Return whether an image holds too many crops to be decoded for each, or to be seen whole."""
    return math.prod(shape) > _CROPS_IN_A_LARGE_IMAGE * math.prod(crop)


def count_crops(shapes: Sequence[Shape], crop: Shape) -> int:
    """Return how many crops cover images of these shapes."""
    return sum(math.ceil(height / crop[0]) * math.ceil(width / crop[1]) for height, width in shapes)


class Tiles(Dataset[tuple[Tensor, Tensor]]):
    """Boxes of the `pairs` of a split. They are views, as long as no label is hidden.

    `spans(length, axis)` cuts each axis of an image. Labels before a tile's first scored row or
    column are hidden.
    """

    def __init__(
        self,
        split: CheckedSplit,
        pairs: Dataset,
        spans: Callable[[int, int], list[Span]],
        ignore_index: int,
    ) -> None:
        self.pairs, self.ignore_index, self.is_fixed = pairs, ignore_index, split.is_fixed
        boxes = [
            (index, *rows, *columns)
            for index, (height, width) in enumerate(split.shapes)
            for rows in spans(height, 0)
            for columns in spans(width, 1)
        ]
        self.boxes = np.array(boxes).reshape(-1, 7)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pair, top, bottom, first_row, left, right, first_column = self.boxes[index].tolist()
        image, mask = self.pairs[pair]
        image, mask = image[:, top:bottom, left:right], mask[..., top:bottom, left:right]
        if (first_row, first_column) != (top, left):
            limits = torch.iinfo(mask.dtype)
            mask = mask.clone() if limits.min <= self.ignore_index <= limits.max else mask.long()
            mask[..., : first_row - top, :] = mask[..., : first_column - left] = self.ignore_index
        return image, mask

    @property
    def shapes(self) -> list[Shape]:
        """Each tile's height and width."""
        sizes = self.boxes[:, [2, 5]] - self.boxes[:, [1, 4]]
        return [(height, width) for height, width in sizes.tolist()]


def training_tiles(
    split: CheckedSplit, pairs: Dataset, crop: Shape, augmentation: Augmentation, ignore_index: int
) -> Tiles:
    """Return a tile for each crop that covers the images, with room to shift, zoom and turn it."""
    diagonal = math.sqrt(2) if augmentation.rotate else 1
    size = math.ceil(max(crop) * (diagonal / min(augmentation.scale[0], 1) + 0.5))

    def spans(length: int, axis: int) -> list[Span]:
        count, side = math.ceil(length / crop[axis]), min(size, length)
        centres = ((cell + 0.5) * length / count for cell in range(count))
        starts = (min(max(round(centre - side / 2), 0), length - side) for centre in centres)
        return [(start, start + side, start) for start in starts]

    return Tiles(split, pairs, spans, ignore_index)


def validation_tiles(split: CheckedSplit, pairs: Dataset, window: int, ignore_index: int) -> Tiles:
    """Return square tiles in which each pixel is scored once. The last ones are moved inwards."""

    def spans(length: int, axis: int) -> list[Span]:
        side = min(window, length)
        starts = [(min(first, length - side), first) for first in range(0, length, side)]
        return [(start, start + side, first) for start, first in starts]

    return Tiles(split, pairs, spans, ignore_index)
