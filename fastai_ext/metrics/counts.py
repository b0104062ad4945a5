"""What the metrics that count pixels share: their input, their state and their ratios."""

import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.distributed import all_reduce_sum
from fastai_ext.base.ops import histogram
from fastai_ext.errors import InputError

__all__ = ["Counts", "as_labels", "label_pair", "mean_score", "ratio", "same_shape", "to_tensor"]


class Counts:
    """A histogram that stays on the device of its batches until it is read."""

    def __init__(self, n_slots: int) -> None:
        self._n_slots = n_slots
        self.reset()

    def reset(self) -> None:
        """Forget all counts."""
        self._on_device: dict[torch.device, Tensor] = {}

    def _add(self, counts: Tensor) -> None:
        self._on_device[counts.device] = self._on_device.get(counts.device, 0) + counts

    def _count(self, slots: Tensor) -> None:
        self._add(histogram(slots, self._n_slots))

    def _read(self) -> np.ndarray:
        parts = (counts.cpu().numpy() for counts in self._on_device.values())
        return sum(parts, np.zeros(self._n_slots, np.int64))

    def add(self, other: Self) -> None:
        """Add the counts of another metric with the same settings."""
        self._add(torch.from_numpy(other._read()))

    def sum_over_ranks(self) -> None:
        """Replace the counts with their sum over all processes. Every rank must call this."""
        total = all_reduce_sum(self._read())
        self.reset()
        self._add(torch.from_numpy(total))


def to_tensor(values: Tensor | np.ndarray) -> Tensor:
    """Return an array as a tensor. It is a copy, which has no negative strides."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))


def as_labels(labels: Tensor | np.ndarray, name: str) -> Tensor:
    """Return the argument `name` as a tensor, unless it holds floats."""
    labels = to_tensor(labels)
    if labels.is_floating_point():
        raise InputError(
            f"{name} is {labels.dtype}, but labels are integers. Take the best class of logits "
            "with .argmax(1), or convert a mask with .long()."
        )
    return labels


def same_shape(pred: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Drop a channel axis of 1 that only one of the two has, and refuse other differences."""

    def without_channel(labels: Tensor, other: Tensor) -> Tensor:
        if labels.ndim != other.ndim + 1:
            return labels
        is_one_mask = labels.ndim == 3 and labels.shape[0] == 1 and labels.shape[1:] == other.shape
        return labels.squeeze(0 if is_one_mask or labels.ndim == 1 else 1)

    squeezed = without_channel(pred, target), without_channel(target, pred)
    if squeezed[0].shape != squeezed[1].shape:
        raise InputError(
            f"The predictions have shape {tuple(pred.shape)} and the targets "
            f"{tuple(target.shape)}. Resize the logits to the target before taking labels."
        )
    return squeezed


def label_pair(pred: Tensor | np.ndarray, target: Tensor | np.ndarray) -> tuple[Tensor, Tensor]:
    """Return predicted and true labels as integer tensors of one shape."""
    return same_shape(as_labels(pred, "pred"), as_labels(target, "target"))


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divide, with NaN for 0/0."""
    return np.divide(part, whole, out=np.full(np.shape(part), math.nan), where=whole > 0)


def mean_score(scores: np.ndarray) -> float:
    """Return the mean of the scores that aren't NaN, or NaN if there are none."""
    defined = scores[~np.isnan(scores)]
    return float(defined.mean()) if defined.size else math.nan
