"""What `evaluate` and `audit` are asked about: a predictor, and some pairs."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from fastai_ext.data.seen import seen_in
from fastai_ext.errors import InputError
from fastai_ext.inference.from_learner import all_seen_by, original_pairs
from fastai_ext.inference.predictor import Predictor

__all__ = ["for_splits", "model_and_pairs"]


def model_and_pairs(model: Any, pairs: Any, split: str) -> tuple[Predictor, Any]:
    """Return a Learner's predictor and by default its own split, or a predictor and its pairs."""
    if isinstance(model, Predictor):
        if pairs is None:
            raise InputError(
                'A Predictor has no data. Pass pairs, such as open_dataset(root)["val"].'
            )
        return model, pairs
    predictor, splits = Predictor.from_learner(model), vars(model.data).get("splits", {})
    if pairs is None:
        return for_splits(predictor, splits), original_pairs(model, split, predictor.card)
    if any(pairs is own for own in splits.values()):
        return for_splits(predictor, splits), pairs
    if not splits:  # a user's own data is hashed only now, since that reads it all
        predictor.card = replace(predictor.card, trained_on=all_seen_by(model, predictor.card))
    return predictor, pairs


def for_splits(predictor: Predictor, splits: Mapping[str, Any]) -> Predictor:
    """Return a copy for scoring one of a data set's splits. `seen_in` says what it leaves out."""
    predictor, seen = copy(predictor), predictor.card.trained_on
    predictor.card = replace(predictor.card, trained_on=seen and seen_in(splits, seen))
    return predictor
