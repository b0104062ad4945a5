"""Boundary F1: whether each class's outline is predicted to within a few pixels."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastai_ext.base.limits import LARGEST_TOLERANCE
from fastai_ext.base.targets import IgnoreIndex, ignore_index_for, is_labelled
from fastai_ext.errors import InputError
from fastai_ext.metrics.counts import Counts, label_pair, mean_score, ratio

__all__ = ["DEFAULT_TOLERANCE", "BoundaryF1"]

DEFAULT_TOLERANCE = 2.0
_CPU_TILE, _GPU_TILE = 512, 4096  # sides: a tile stays in the CPU's cache, and fills a GPU


class BoundaryF1(Counts):
    """Each class's boundary F1, over the boundary pixels of all images together.

    A pixel is on its class's boundary if it shares a side with a labelled pixel of another class,
    so the image's border is no boundary. It is matched if the other mask has a boundary pixel of
    that class within `tolerance`. A miss isn't counted if ignored pixels may hide its match.

    Per-class scores are float arrays, NaN where they are 0/0.

    Args:
        n_classes: The number of classes. Labels run from 0 to `n_classes - 1`.
        tolerance: The largest Euclidean distance of a match, in pixels.
        ignore_index: The target label of pixels that aren't counted, or None. "auto" is 255,
            unless that is a class.
    """

    def __init__(
        self,
        n_classes: int,
        *,
        tolerance: float = DEFAULT_TOLERANCE,
        ignore_index: IgnoreIndex = "auto",
    ) -> None:
        if n_classes < 1:
            raise InputError(f"n_classes must be 1 or more, not {n_classes}.")
        if not 0 <= tolerance <= LARGEST_TOLERANCE:
            raise InputError(f"tolerance={tolerance} must be from 0 to {LARGEST_TOLERANCE} pixels.")
        self.n_classes, self.tolerance = n_classes, tolerance
        self.ignore_index = ignore_index_for(n_classes, ignore_index)
        # For each mask: not counted, missed and matched, by class. The last class is for strays.
        super().__init__(2 * 3 * (n_classes + 1))

    def update(self, pred: Tensor | np.ndarray, target: Tensor | np.ndarray) -> None:
        """Count a batch, on the device that holds it.

        Args:
            pred: `(H,W)` or `(B,H,W)` predicted class ids.
            target: The true ids, of the same shape. Either may have an extra channel axis of 1.

        Raises:
            InputError: The labels are floats or no masks, or the shapes differ. A label out of
                range is raised when a result is read.
        """
        pred, target = label_pair(pred, target)
        if pred.ndim < 2:
            raise InputError(f"Boundaries need (H,W) masks, and not the shape {tuple(pred.shape)}.")
        device = target.device if pred.device.type == "cpu" else pred.device
        side = _CPU_TILE if device.type == "cpu" else _GPU_TILE
        margin = int(self.tolerance) + 1  # whether a match is a boundary depends on its neighbours
        for rows, columns in product(*(_spans(n, side, margin) for n in pred.shape[-2:])):
            tiles = (mask[..., rows[0], columns[0]].to(device) for mask in (pred, target))
            self._count(self._slots(*tiles)[..., rows[1], columns[1]])

    def _slots(self, pred: Tensor, target: Tensor) -> Tensor:
        """Return the place in the histogram of each pixel of the two masks, stacked."""
        n = self.n_classes
        masks = torch.stack([pred.long(), target.long()])
        ignored = ~is_labelled(masks.select(0, 1), self.ignore_index)
        masks = masks.clamp_(-1, n).to(torch.int16 if n < 1 << 14 else torch.int32)
        masks = masks.masked_fill_(masks < 0, n).masked_fill_(ignored, 0)

        on_boundary = _boundaries(masks, ~ignored)
        others = masks.masked_fill(~on_boundary, -1).flip(0)
        matched = _has_equal_near(masks, others, self.tolerance)
        # Nobody knows whether an ignored pixel, or its neighbour, is on a boundary.
        unknown = _dilated(_dilated(ignored, 1), self.tolerance)
        states = (on_boundary & (matched | ~unknown)).int() + (on_boundary & matched)
        states.select(0, 1).add_(3)
        return states.mul_(n + 1).add_(masks)

    def _matched_and_counted(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `(2,C)` boundary pixels: the prediction's, and then the target's."""
        counts = self._read().reshape(2, 3, -1)
        if counts[..., -1].any():
            raise InputError(
                f"A {'target' if counts[1, :, -1].any() else 'prediction'} has a label outside 0 "
                f"to {self.n_classes - 1}. Set ignore_index if it marks unlabelled pixels, or "
                "raise n_classes."
            )
        return counts[:, 2, :-1], counts[:, 1:, :-1].sum(1)

    @property
    def precision(self) -> np.ndarray:
        """Per class, the fraction of the predicted boundary that is near the true one."""
        return ratio(*self._matched_and_counted())[0]

    @property
    def recall(self) -> np.ndarray:
        """Per class, the fraction of the true boundary that is near the predicted one."""
        return ratio(*self._matched_and_counted())[1]

    @property
    def f1(self) -> np.ndarray:
        """Per class, the harmonic mean of the two. It is 0 if only one mask has a boundary."""
        matched, counted = self._matched_and_counted()
        precision, recall = np.nan_to_num(ratio(matched, counted))
        f1 = np.nan_to_num(ratio(2 * precision * recall, precision + recall))
        return np.where(counted.any(0), f1, np.nan)

    @property
    def mean_f1(self) -> float:
        """The mean F1 of the classes that have a boundary in the truth or the predictions."""
        return mean_score(self.f1)


def _spans(length: int, side: int, margin: int) -> list[tuple[slice, slice]]:
    """Cut an axis into tiles. Return each with its margins, and the tile's place within those."""
    return [
        (slice(start - before, start + side + margin), slice(before, before + side))
        for start in range(0, length, side)
        for before in [min(start, margin)]
    ]


def _boundaries(masks: Tensor, labelled: Tensor) -> Tensor:
    result = torch.zeros_like(masks, dtype=torch.bool)
    for axis in (-1, -2):
        length = masks.shape[axis] - 1
        edges = (masks.narrow(axis, 0, length) ^ masks.narrow(axis, 1, length)).bool()
        edges &= labelled.narrow(axis, 0, length) & labelled.narrow(axis, 1, length)
        for start in (0, 1):
            result.narrow(axis, start, length).bitwise_or_(edges)
    return result


def _shifts(values: Tensor, radius: float) -> list[Tensor]:
    """Return a view of `values` for each shift by up to `radius`, with zeros shifted in."""
    reach, (height, width) = int(radius), values.shape[-2:]
    padded = F.pad(values, [reach] * 4)
    return [
        padded.narrow(-2, reach + down, height).narrow(-1, reach + across, width)
        for down, across in product(range(-reach, reach + 1), repeat=2)
        if down**2 + across**2 <= radius**2
    ]


def _has_equal_near(labels: Tensor, others: Tensor, radius: float) -> Tensor:
    """Compare all classes at once. On the CPU, XOR and a minimum are far faster than `==`."""
    labels, others = labels + 1, others + 1  # none is negative, so neither is a difference
    least, difference = torch.ones_like(labels), torch.empty_like(labels)
    for shifted in _shifts(others, radius):
        least.clamp_max_(torch.bitwise_xor(labels, shifted, out=difference))
    return ~least.bool()


def _dilated(mask: Tensor, radius: float) -> Tensor:
    result = torch.zeros_like(mask, dtype=torch.uint8)
    for shifted in _shifts(mask.byte(), radius):
        result |= shifted
    return result.bool()
