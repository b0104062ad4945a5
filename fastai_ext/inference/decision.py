"""Turn scores into probabilities and labels, by the rule on a model's card."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.ops import best_labels
from fastai_ext.base.tables import plain
from fastai_ext.base.targets import top_labels
from fastai_ext.data.classes import BACKGROUNDS, background_of
from fastai_ext.data.words import says_sound
from fastai_ext.errors import InputError
from fastai_ext.imaging.card import ModelCard

__all__ = [
    "RowScores",
    "activated",
    "background_class",
    "check_threshold",
    "label_dtype",
    "layer_thresholds",
    "object_class",
    "object_of",
    "shown_labels",
]


def object_class(classes: Sequence[str]) -> int | None:
    """Return which of two classes is the object: the second, unless that is the background."""
    if len(classes) != 2:
        return None
    return 0 if plain(str(classes[1])) in BACKGROUNDS else 1


def object_of(card: ModelCard) -> int | None:
    """Return a model's `object_class`. Two classes that overlap are both objects."""
    return None if card.overlapping else object_class(card.classes)


def background_class(card: ModelCard) -> int | None:
    """Return the class that is no object and no fault, if there is one.

    It is the one that is named so. Otherwise it is the first, if that has only its number or a
    name such as "good", or is one of two, or filled the sound images of a verdict rule.
    """
    names = list(map(str, card.classes))
    if card.overlapping:
        return None
    if (named := background_of(names)) is not None:
        return named
    is_first = plain(names[0]) in ("0", "class0") or says_sound(names[0])
    return 0 if is_first or len(names) == 2 or card.verdict else None


def check_threshold(threshold: object, classes: Sequence[str], overlapping: bool = False) -> None:
    """Raise an `InputError` unless `threshold` is None, or what a `Decision` takes."""
    if threshold is None:
        return
    if len(classes) != 2 and not overlapping:
        raise InputError(
            f"A threshold is for two classes, and the model has {len(classes)}. Leave it out."
        )
    values: Sequence[Any] = [threshold]
    if overlapping and isinstance(threshold, tuple | list) and len(threshold) == len(classes):
        values = threshold
    if not all(isinstance(value, Real) and 0 < float(value) < 1 for value in values):
        each = ", or one for each class" * overlapping
        raise InputError(
            f"threshold={threshold!r} must be a probability above 0 and below 1{each}."
        )


def layer_thresholds(card: ModelCard) -> np.ndarray:
    """Return the `(C,1,1)` probabilities from which a pixel has each of classes that overlap."""
    thresholds = np.array(card.decision.threshold or 0.5, np.float32)
    return np.resize(thresholds, (len(card.classes), 1, 1))


def label_dtype(card: ModelCard) -> torch.dtype:
    """Return the type of a predicted mask."""
    return torch.uint8 if card.overlapping or len(card.classes) <= 256 else torch.int32


def shown_labels(mask: np.ndarray) -> np.ndarray:
    """Return the `(H,W)` labels that picture a mask, which may have a layer for each class."""
    return mask if mask.ndim == 2 else top_labels(torch.as_tensor(mask)).numpy()


class RowScores(NamedTuple):
    """The `(B,C,rows,W)` logits or probabilities of some rows of a batch of images."""

    rows: slice
    scores: Tensor
    are_logits: bool
    overlapping: bool = False

    def probabilities(self) -> Tensor:
        """Return scores in 0-1, which sum to 1 at each pixel unless the classes overlap."""
        return activated(self.scores, self.overlapping) if self.are_logits else self.scores

    def labels(self, card: ModelCard) -> Tensor:
        """Return the `(B,rows,W)` best classes, or the object wherever it reaches a threshold.

        Classes that overlap give `(B,C,rows,W)` of 0 and 1.
        """
        if card.overlapping:
            thresholds = self.scores.new_tensor(layer_thresholds(card))
            return (self.probabilities() >= thresholds).to(torch.uint8)
        threshold, found = card.decision.threshold, object_of(card)
        if not isinstance(threshold, Real) or found is None:
            return best_labels(self.scores).to(label_dtype(card))
        is_object = self.probabilities()[:, found] >= float(threshold)
        return (is_object if found else ~is_object).to(label_dtype(card))

    def confidence(self, labels: Tensor) -> Tensor:
        """Return the probability of each of the chunk's `labels`, or of each class's layer."""
        if self.overlapping:
            return self.probabilities()
        return self.probabilities().gather(1, labels.long().unsqueeze(1))[:, 0]


def activated(logits: Tensor, overlapping: bool) -> Tensor:
    """Turn `(B,C,H,W)` logits into probabilities."""
    return logits.sigmoid() if overlapping else logits.softmax(1)
