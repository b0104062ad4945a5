"""Turn scores into probabilities and labels."""

from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.ops import best_labels
from fastai_ext.base.tables import plain
from fastai_ext.data.discover.labels.classes import BACKGROUNDS
from fastai_ext.errors import InputError

__all__ = ["Rows", "check_threshold", "label_dtype", "labels_of", "object_class"]


def object_class(classes: list[str]) -> int | None:
    """Return which of two classes is the object: the second, unless that is the background."""
    if len(classes) != 2:
        return None
    return 0 if plain(str(classes[1])) in BACKGROUNDS else 1


def check_threshold(threshold: float | None, classes: list[str]) -> None:
    """Raise an `InputError` unless `threshold` is None, or a probability for two classes."""
    if threshold is None:
        return
    if len(classes) != 2:
        raise InputError(
            f"A threshold is for two classes, and the model has {len(classes)}. Leave it out."
        )
    if not (isinstance(threshold, Real) and 0 < threshold < 1):
        raise InputError(f"threshold={threshold!r} must be a probability above 0 and below 1.")


def label_dtype(classes: list[str]) -> type[np.integer]:
    """Return the type of a predicted mask."""
    return np.uint8 if len(classes) <= 256 else np.int32


def labels_of(probabilities: Tensor, classes: list[str], threshold: float | None) -> Tensor:
    """Return the best class in `(C,H,W)`, or the object wherever it reaches a `threshold`."""
    if threshold is None or (found := object_class(classes)) is None:
        return best_labels(probabilities.unsqueeze(0))[0]
    return torch.where(probabilities[found] >= threshold, found, 1 - found)


class Rows(NamedTuple):
    """The `(C,rows,W)` scores of a span of an image: logits, or the sum of so many softmaxes."""

    span: slice
    scores: Tensor
    softmaxes: int

    def probabilities(self) -> Tensor:
        """Return scores that sum to 1 at each pixel."""
        return self.scores / self.softmaxes if self.softmaxes else self.scores.softmax(0)

    def labels(self, classes: list[str], threshold: float | None) -> Tensor:
        """Return the `(rows,W)` class ids. Only a threshold needs the softmax."""
        scores = self.scores if threshold is None else self.probabilities()
        return labels_of(scores, classes, threshold)
