"""Turn scores into probabilities and labels, by the rule on a model's card."""

from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from fastai_ext.base.ops import best_labels
from fastai_ext.base.tables import plain
from fastai_ext.data.classes import BACKGROUNDS
from fastai_ext.errors import InputError
from fastai_ext.imaging.card import ModelCard

__all__ = ["RowScores", "check_threshold", "label_dtype", "object_class"]


def object_class(classes: Sequence[str]) -> int | None:
    """Return which of two classes is the object: the second, unless that is the background."""
    if len(classes) != 2:
        return None
    return 0 if plain(str(classes[1])) in BACKGROUNDS else 1


def check_threshold(threshold: float | None, classes: Sequence[str]) -> None:
    """Raise an `InputError` unless `threshold` is None, or a probability for two classes."""
    if threshold is None:
        return
    if len(classes) != 2:
        raise InputError(
            f"A threshold is for two classes, and the model has {len(classes)}. Leave it out."
        )
    if not (isinstance(threshold, Real) and 0 < threshold < 1):
        raise InputError(f"threshold={threshold!r} must be a probability above 0 and below 1.")


def label_dtype(card: ModelCard) -> torch.dtype:
    """Return the type of a predicted mask."""
    return torch.uint8 if len(card.classes) <= 256 else torch.int32


class RowScores(NamedTuple):
    """The `(B,C,rows,W)` logits or probabilities of some rows of a batch of images."""

    rows: slice
    scores: Tensor
    are_logits: bool

    def probabilities(self) -> Tensor:
        """Return scores that sum to 1 at each pixel."""
        return self.scores.softmax(1) if self.are_logits else self.scores

    def labels(self, card: ModelCard) -> Tensor:
        """Return the `(B,rows,W)` best classes, or the object wherever it reaches a threshold."""
        threshold, found = card.decision.threshold, object_class(card.classes)
        if threshold is None or found is None:
            return best_labels(self.scores).to(label_dtype(card))
        is_object = self.probabilities()[:, found] >= threshold
        return (is_object if found else ~is_object).to(label_dtype(card))
