"""What `evaluate` and `audit` are asked about: a predictor, and some pairs."""

from copy import copy
from dataclasses import replace
from typing import Any

from fastai_ext.errors import InputError
from fastai_ext.imaging.card import ImageSet
from fastai_ext.inference.from_learner import original_pairs
from fastai_ext.inference.predictor import Predictor

__all__ = ["for_own_data", "model_and_pairs"]


def model_and_pairs(model: Any, pairs: Any, split: str) -> tuple[Predictor, Any]:
    """Return a Learner's predictor and by default its own split, or a predictor and its pairs."""
    if isinstance(model, Predictor):
        if pairs is None:
            raise InputError(
                'A Predictor has no data. Pass pairs, such as open_dataset(root)["val"].'
            )
        return model, pairs
    predictor = Predictor.from_learner(model)
    if pairs is not None:
        return predictor, pairs
    return for_own_data(predictor, ImageSet()), original_pairs(model, split, predictor.card)


def for_own_data(predictor: Predictor, inherited: ImageSet) -> Predictor:
    """Return a copy that keeps the user's split: a variant of a training image is scored too.

    Args:
        inherited: What the model had seen before it was trained on that split.
    """
    predictor, seen = copy(predictor), predictor.card.trained_on
    predictor.card = replace(predictor.card, trained_on=seen and seen.exact() | inherited)
    return predictor
