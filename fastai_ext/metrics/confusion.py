"""The confusion matrix, and the scores that follow from it."""

import cv2
import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.distributed import all_reduce_sum
from fastai_ext.base.ops import histogram
from fastai_ext.base.targets import is_labelled
from fastai_ext.errors import InputError
from fastai_ext.metrics.counts import label_pair, mean_score, ratio

__all__ = ["ClassScores", "ConfusionMatrix"]

_CHUNK = 1 << 15  # labels at a time: the temporaries of a chunk stay in the CPU's cache
_BYTES_AT_ONCE = 1 << 20  # OpenCV counts in float32, which is exact up to 2**24


def _as_bytes(labels: np.ndarray, limit: int) -> np.ndarray | None:
    """Return the labels as uint8, if all are from 0 to below `limit`."""
    narrow = np.empty(len(labels), np.uint8)
    for start in range(0, len(labels), _CHUNK):
        part = labels[start : start + _CHUNK]
        # Seen as unsigned, a negative label is a huge one, so one comparison finds both.
        if part.view(f"u{part.itemsize}").max() >= min(limit, 128 if part.dtype == "i1" else 256):
            return None
        narrow[start : start + _CHUNK] = part
    return narrow


class ClassScores:
    """The scores that follow from each class's right, true and predicted pixels."""

    def _totals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        raise NotImplementedError

    @property
    def true_pixels(self) -> np.ndarray:
        """Per class, the pixels that have it as their target."""
        return self._totals()[1]

    @property
    def intersection(self) -> np.ndarray:
        """Per class, the pixels that were predicted correctly."""
        return self._totals()[0]

    @property
    def union(self) -> np.ndarray:
        """Per class, the pixels that have it as their target or their prediction."""
        right, true, predicted = self._totals()
        return true + predicted - right

    @property
    def iou(self) -> np.ndarray:
        """Per class, intersection over union."""
        return ratio(self.intersection, self.union)

    @property
    def dice(self) -> np.ndarray:
        """Per class, the Dice score, which is F1."""
        return ratio(2 * self.intersection, self.union + self.intersection)

    @property
    def precision(self) -> np.ndarray:
        """Per class, the fraction of its predictions that were correct."""
        return ratio(self.intersection, self._totals()[2])

    @property
    def recall(self) -> np.ndarray:
        """Per class, the fraction of its pixels that were found."""
        return ratio(self.intersection, self.true_pixels)

    @property
    def miou(self) -> float:
        """The mean IoU."""
        return mean_score(self.iou)

    @property
    def mean_dice(self) -> float:
        """The mean Dice score."""
        return mean_score(self.dice)

    @property
    def mean_precision(self) -> float:
        """The mean precision. A class that is present and never predicted counts as 0."""
        return mean_score(np.nan_to_num(self.precision)[self.union > 0])

    @property
    def mean_recall(self) -> float:
        """The mean recall, or mean accuracy, over the classes that are in the truth."""
        return mean_score(self.recall)


class ConfusionMatrix(ClassScores):
    """A confusion matrix with its scores. Rows are targets, and columns are predictions.

    Per-class scores are float arrays, NaN where they are 0/0. A class that is in neither the truth
    nor the predictions stays out of the means.

    Args:
        n_classes: The number of classes. Labels run from 0 to `n_classes - 1`.
        ignore_index: The target label of pixels that aren't counted, or None.
    """

    def __init__(self, n_classes: int, *, ignore_index: int | None = None) -> None:
        if n_classes < 1:
            raise InputError(f"n_classes must be 1 or more, not {n_classes}.")
        self.n_classes, self.ignore_index = n_classes, ignore_index
        self.reset()

    def reset(self) -> None:
        """Forget all counts."""
        self._counts = np.zeros(self.n_classes**2, np.int64)
        self._on_device: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def update(self, pred: Tensor | np.ndarray, target: Tensor | np.ndarray) -> None:
        """Count a batch, on the device that holds it.

        Args:
            pred: The predicted class ids, as integers of any shape.
            target: The true ids, of the same shape. Either may have an extra channel axis of 1.

        Raises:
            InputError: The labels are floats, the shapes differ, or a label is out of range. On a
                GPU, the last is raised only when a result is read.
        """
        pred, target = label_pair(pred, target)
        if pred.device.type == target.device.type == "cpu":
            preds, targets = pred.reshape(-1).numpy(), target.reshape(-1).numpy()
            counts = self._count_bytes(preds, targets) if self.n_classes <= 256 else None
            self._counts += self._count_any(preds, targets) if counts is None else counts
        elif target.numel():
            device = target.device if pred.device.type == "cpu" else pred.device
            self._count_on_device(pred.to(device).reshape(-1), target.to(device).reshape(-1))

    def _count_bytes(self, preds: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
        """Count the usual case quickly. None means that some label is no byte, or out of range."""
        n, counts = self.n_classes, np.zeros((256, self.n_classes), np.int64)
        for start in range(0, len(targets), _BYTES_AT_ONCE):
            span = slice(start, start + _BYTES_AT_ONCE)
            target, pred = _as_bytes(targets[span], 256), _as_bytes(preds[span], n)
            if target is None or pred is None:
                return None
            found = cv2.calcHist([target[None], pred[None]], [0, 1], None, [256, n], [0, 256, 0, n])
            counts += found.reshape(256, n).astype(np.int64)
        if self.ignore_index is not None and 0 <= self.ignore_index < 256:
            counts[self.ignore_index] = 0
        return None if counts[n:].any() else counts[:n].ravel()

    def _count_any(self, preds: np.ndarray, targets: np.ndarray) -> np.ndarray:
        n = self.n_classes
        chunk = max(_CHUNK, 2 * n * n)  # adding up the bins must not outweigh counting
        counts = np.zeros(n * n + 1, np.int64)
        for start in range(0, len(targets), chunk):
            pred = preds[start : start + chunk].astype(np.int64, copy=False)
            target = targets[start : start + chunk].astype(np.int64, copy=False)
            cells = target * n
            cells += pred
            stray = (target.view(np.uint64) >= n) | (pred.view(np.uint64) >= n)
            if self.ignore_index is not None:
                ignored = target == self.ignore_index
                stray &= ~ignored
                np.putmask(cells, ignored, n * n)
            if stray.any():
                self._check(target=int(target[stray][0]), prediction=int(pred[stray][0]))
            counts += np.bincount(cells, minlength=n * n + 1)
        return counts[:-1]

    def _count_on_device(self, pred: Tensor, target: Tensor) -> None:
        """Count without a host sync. The lowest and highest labels are kept for a later check."""
        n = self.n_classes
        pairs = torch.stack([target.long(), pred.long()])
        if pairs.device not in self._on_device:
            self._on_device[pairs.device] = pairs.new_zeros(n * n), pairs.new_zeros(2, 2)
        counts, extremes = self._on_device[pairs.device]
        known = is_labelled(pairs.select(0, 0), self.ignore_index)
        pairs = pairs * known
        low, high = pairs.aminmax(dim=1)
        extremes = torch.maximum(extremes, torch.stack([-low, high]))
        rows, columns = pairs.clamp(0, n - 1).unbind()
        counts = counts + histogram(rows * n + columns, n * n, known)
        self._on_device[pairs.device] = counts, extremes

    def _check(self, *, target: int, prediction: int) -> None:
        expected = f"expected 0 to {self.n_classes - 1}"
        if not 0 <= target < self.n_classes:
            raise InputError(
                f"A target has the label {target}; {expected}. Set ignore_index={target} if it "
                "marks unlabelled pixels, or raise n_classes."
            )
        if not 0 <= prediction < self.n_classes:
            raise InputError(
                f"A prediction has the label {prediction}; {expected}. Set n_classes to the "
                "number of classes that the model predicts."
            )

    def add(self, other: "ConfusionMatrix") -> None:
        """Add the counts of another matrix to this one.

        Args:
            other: A matrix with the same number of classes.
        """
        self._counts += other.matrix.ravel()

    def restore(self, matrix: np.ndarray) -> None:
        """Replace the counts with a `matrix` that was read earlier."""
        self.n_classes = len(matrix)
        self.reset()
        self._counts += matrix.ravel()

    def sum_over_ranks(self) -> None:
        """Replace the counts with their sum over all processes. Every rank must call this."""
        self.restore(all_reduce_sum(self.matrix))

    @property
    def matrix(self) -> np.ndarray:
        """A copy of the counts, as an int64 `(n_classes, n_classes)` array."""
        for device, (counts, extremes) in list(self._on_device.items()):
            negated_low, high = extremes.tolist()
            self._check(target=-negated_low[0], prediction=-negated_low[1])
            self._check(target=high[0], prediction=high[1])
            self._counts += counts.cpu().numpy()
            del self._on_device[device]
        return self._counts.reshape(self.n_classes, self.n_classes).copy()

    def _totals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        matrix = self.matrix
        return matrix.diagonal().copy(), matrix.sum(1), matrix.sum(0)

    @property
    def pixel_accuracy(self) -> float:
        """The fraction of all counted pixels that were predicted correctly."""
        return float(ratio(self.intersection.sum(), self.matrix.sum()))
