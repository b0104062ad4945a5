"""The scores of classes that overlap, whose masks have a plane of 0 and 1 for each class."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.targets import is_labelled
from fastai_ext.errors import InputError
from fastai_ext.metrics.boundary import DEFAULT_TOLERANCE, BoundaryF1
from fastai_ext.metrics.confusion import ClassScores, ConfusionMatrix
from fastai_ext.metrics.counts import label_pair

__all__ = ["OverlapBoundaryF1", "OverlapCounts"]


def _by_class(
    pred: Tensor | np.ndarray, target: Tensor | np.ndarray, n_classes: int
) -> list[tuple[Tensor, Tensor]]:
    """Return each class's predicted and true planes."""
    pred, target = label_pair(pred, target)
    if pred.ndim < 3 or pred.shape[-3] != n_classes:
        raise InputError(
            f"Masks of {n_classes} overlapping classes have the shape ({n_classes},H,W) or "
            f"(B,{n_classes},H,W), and not {tuple(pred.shape)}."
        )
    return list(zip(pred.unbind(-3), target.unbind(-3), strict=True))


class OverlapCounts(ClassScores):
    """The scores of a `ConfusionMatrix`, for classes that overlap. Each class is counted alone.

    Args:
        n_classes: The number of classes, of which none is a background.
        ignore_index: The target's value where a class isn't counted, or None.
    """

    def __init__(self, n_classes: int, *, ignore_index: int | None = 255) -> None:
        self.ignore_index = ignore_index
        self.cells = ConfusionMatrix(2 * n_classes, ignore_index=-1)  # absent and present, in turn

    @classmethod
    def over(cls, cells: ConfusionMatrix) -> Self:
        """Return counts that read and change the `cells` of others."""
        counts = cls(1)
        counts.cells = cells
        return counts

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return self.cells.n_classes // 2

    def reset(self) -> None:
        """Forget all counts."""
        self.cells.reset()

    def update(self, pred: Tensor | np.ndarray, target: Tensor | np.ndarray) -> None:
        """Count a batch, on the device that holds it.

        Args:
            pred: `(C,H,W)` or `(B,C,H,W)` booleans, or integers of 0 and 1.
            target: The same, and `ignore_index`.

        Raises:
            InputError: The masks are floats, the shapes differ, or on the CPU a value is another.
        """
        for label, planes in enumerate(_by_class(pred, target, self.n_classes)):
            found, truth = (plane.int() for plane in planes)
            known = is_labelled(truth, self.ignore_index)
            truth = truth * known
            if truth.is_cpu and (stray := truth[truth & ~1 != 0]).numel():
                raise InputError(
                    f"A target with a plane for each class has the value {int(stray[0])}; expected "
                    f"0 and 1. Set ignore_index={int(stray[0])} if it marks unlabelled pixels."
                )
            self.cells.update(found.bool() + 2 * label, torch.where(known, truth + 2 * label, -1))

    def add(self, other: "OverlapCounts") -> None:
        """Add the counts of the same classes to these.

        Args:
            other: Those counts.
        """
        self.cells.add(other.cells)

    def sum_over_ranks(self) -> None:
        """Replace the counts with their sum over all processes. Every rank must call this."""
        self.cells.sum_over_ranks()

    @property
    def matrix(self) -> np.ndarray:
        """An int64 `(n_classes, 2, 2)` array: each class's `[[TN, FP], [FN, TP]]`."""
        n = self.n_classes
        return self.cells.matrix.reshape(n, 2, n, 2)[range(n), :, range(n)]

    def _totals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        matrix = self.matrix
        return matrix[:, 1, 1], matrix[:, 1].sum(1), matrix[:, :, 1].sum(1)

    @property
    def pixel_accuracy(self) -> float:
        """The fraction of right answers, of which a pixel has one for each class."""
        return self.cells.pixel_accuracy


class OverlapBoundaryF1(BoundaryF1):
    """`BoundaryF1` for the masks that `OverlapCounts` takes."""

    def __init__(
        self,
        n_classes: int,
        *,
        tolerance: float = DEFAULT_TOLERANCE,
        ignore_index: int | None = 255,
    ) -> None:
        super().__init__(n_classes, tolerance=tolerance, ignore_index=ignore_index)

    def update(self, pred: Tensor | np.ndarray, target: Tensor | np.ndarray) -> None:
        """Count `(C,H,W)` or `(B,C,H,W)` masks, on the device that holds them."""
        for label, planes in enumerate(_by_class(pred, target, self.n_classes)):
            alone = BoundaryF1(2, tolerance=self.tolerance, ignore_index=self.ignore_index)
            alone.update(*planes)
            for counts in alone._on_device.values():
                placed = counts.new_zeros(6, self.n_classes + 1)
                placed[:, label], placed[:, -1] = counts.view(6, 3)[:, 1:].unbind(1)
                self._add(placed.flatten())
