"""The precision-recall curve of one class against the rest, from a histogram of probabilities."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.targets import IgnoreIndex, ignore_index_for
from fastai_ext.errors import InputError
from fastai_ext.metrics.counts import Counts, as_labels, ratio, same_shape, to_tensor

__all__ = ["PrecisionRecallCurve"]

_CHUNK = 1 << 22


@cache
def _thresholds() -> np.ndarray:
    """Return 0, 1, and each float32 whose distance from the nearer of them has three digits.

    A trained model's probabilities crowd at the ends, where even bins would lump them together.
    Short decimals also mean that the threshold which is printed is the one that was scored.
    """
    distances = np.outer(10.0 ** np.arange(-39, -2), np.arange(100, 1000)).ravel()
    distances = np.append(distances[distances <= 0.5], 0)
    return np.unique(np.concatenate([distances, 1 - distances]).astype(np.float32))


@cache
def _edges(device: torch.device) -> Tensor:
    """Return the thresholds, and the first value that is too large for a probability."""
    return torch.from_numpy(np.append(_thresholds(), np.float32(1.001))).to(device)


class PrecisionRecallCurve(Counts):
    """An object's scores at every threshold on its probability, in constant memory.

    A pixel counts as the object where its probability is at least the threshold. The scores at
    each of `.thresholds` are exact. A ratio is NaN where it is 0/0.

    Args:
        positive: The object's label. Every other label is the background.
        ignore_index: The label of pixels that aren't counted, or None. "auto" is 255, unless that
            is the object.
    """

    def __init__(self, positive: int = 1, *, ignore_index: IgnoreIndex = "auto") -> None:
        self.positive, self.ignore_index = positive, ignore_index_for(positive + 1, ignore_index)
        # For the background, the object and ignored pixels: below 0, each bin, and above 1.
        super().__init__(3 * (len(_thresholds()) + 2))

    def update(self, probabilities: Tensor | np.ndarray, target: Tensor | np.ndarray) -> None:
        """Count a batch, on the device of its probabilities.

        Args:
            probabilities: The object's, in any shape. NaN reaches no threshold, and counts as 0.
            target: The true ids, of the same shape. Either may have an extra channel axis of 1.

        Raises:
            InputError: The labels are floats, or the shapes differ. A value outside 0 to 1 is
                raised when a result is read.
        """
        pair = same_shape(to_tensor(probabilities).detach(), as_labels(target, "target"))
        for values, labels in zip(*(part.flatten().split(_CHUNK) for part in pair), strict=True):
            labels, edges = labels.to(values.device, torch.long), _edges(values.device)
            rows = (labels == self.positive).int()
            if self.ignore_index is not None:
                rows.masked_fill_(labels == self.ignore_index, 2)
            bins = torch.bucketize(values.float().nan_to_num(), edges, out_int32=True, right=True)
            self._count(bins.add_(rows, alpha=len(edges) + 1))

    def _reached(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the object's and the background's pixels that reach each threshold."""
        counts = self._read().reshape(3, -1)[:2]
        if counts[:, [0, -1]].any():
            raise InputError("A probability is outside 0 to 1. Pass logits through a softmax.")
        false, true = counts[:, -2:0:-1].cumsum(1)[:, ::-1]
        return true, false

    @property
    def thresholds(self) -> np.ndarray:
        """The float32 thresholds, rising from 0 to 1."""
        return _thresholds().copy()

    @property
    def precision(self) -> np.ndarray:
        """At each threshold, the fraction of the predicted object that is right."""
        true, false = self._reached()
        return ratio(true, true + false)

    @property
    def recall(self) -> np.ndarray:
        """At each threshold, the fraction of the object that is found."""
        true, _ = self._reached()
        return ratio(true, true[0])

    @property
    def iou(self) -> np.ndarray:
        """At each threshold, the object's intersection over union."""
        true, false = self._reached()
        return ratio(true, true[0] + false)

    @property
    def average_precision(self) -> float:
        """The mean precision over the object's pixels, uninterpolated. NaN without an object."""
        return self._mean_over_object(self.precision)

    @property
    def average_precision_error(self) -> float:
        """The most by which `average_precision` can differ from that of the sorted pixels."""
        true, false = self._reached()
        true_above, false_above = np.append(true[1:], 0), np.append(false[1:], 0)
        # Within a bin, the object's pixels come all before the background's, or all after them.
        best, worst = ratio(true, true + false_above), ratio(true_above + 1, true_above + 1 + false)
        thresholds = _thresholds()
        is_one_value = np.append(np.nextafter(thresholds[:-1], 2) == thresholds[1:], True)
        return self._mean_over_object(np.where(is_one_value, 0, best - worst))

    def _mean_over_object(self, by_bin: np.ndarray) -> float:
        true, _ = self._reached()
        return float(ratio(np.nansum(-np.diff(true, append=0) * by_bin), true[0]))

    @property
    def tuned(self) -> dict[str, float]:
        """The `threshold` with the best IoU, and its `iou`, `dice`, `precision` and `recall`.

        It lies strictly between 0 and 1. Of equally good ones, it is the nearest to 0.5. Without
        an object, all five are NaN.
        """
        names, iou = ("threshold", "iou", "dice", "precision", "recall"), self.iou
        if np.isnan(self.recall[0]):
            return dict.fromkeys(names, math.nan)
        equals = 1 + np.flatnonzero(iou[1:-1] == iou[1:-1].max())
        best = equals[np.abs(_thresholds()[equals].astype(float) - 0.5).argmin()]
        threshold = str(_thresholds()[best])  # the shortest decimal that gives this float32
        dice = 2 * iou[best] / (1 + iou[best])
        scores = threshold, iou[best], dice, self.precision[best], self.recall[best]
        return dict(zip(names, map(float, scores), strict=True))
