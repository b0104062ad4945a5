"""Choose a model's thresholds and its verdict rule on validation images."""

import math
import warnings
from copy import copy
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastai_ext.data.seen import images_of
from fastai_ext.errors import InputError, some
from fastai_ext.evaluation.passes import over_pairs
from fastai_ext.evaluation.scores import (
    as_split,
    count_scores,
    ignored_in,
    judged_pairs,
)
from fastai_ext.evaluation.subject import model_and_pairs
from fastai_ext.evaluation.verdicts import ImageScores, check_miss_rate
from fastai_ext.imaging.card import VerdictRule
from fastai_ext.inference.decision import RowScores, check_threshold, object_of
from fastai_ext.inference.options import AS_TRAINED
from fastai_ext.inference.predictor import Predictor, read_scores
from fastai_ext.metrics.curve import PrecisionRecallCurve

__all__ = ["choose_rule", "tuned_threshold", "with_verdicts"]


def tuned_threshold(predictor: Predictor, pairs: Any) -> float | tuple[float, ...]:
    """Return the threshold with the object's best IoU, or that of each of classes that overlap.

    Raises:
        InputError: The model takes no threshold, or no image has an object.
    """
    card, found = predictor.card, object_of(predictor.card)
    check_threshold(0.5, card.classes, card.overlapping)
    pairs = judged_pairs(as_split(pairs, card), card, "val")
    positives = dict.fromkeys(range(len(card.classes)), 1) if found is None else {found: found}
    curves = {
        channel: PrecisionRecallCurve(label, ignore_index=ignored_in(pairs))
        for channel, label in positives.items()
    }

    def count(image: Tensor, mask: Tensor) -> None:
        def read(chunk: RowScores) -> list[Tensor]:
            [probabilities], truth = chunk.probabilities(), mask[..., chunk.rows, :]
            for channel, curve in curves.items():
                curve.update(probabilities[channel], truth[channel] if card.overlapping else truth)
            return []

        read_scores(predictor, [image], AS_TRAINED, read)

    list(over_pairs(predictor, pairs, "Tuning", count, lambda *_: None))
    best = {channel: curve.tuned["threshold"] for channel, curve in curves.items()}
    if len(absent := [card.classes[it] for it in best if math.isnan(best[it])]) == len(best):
        raise InputError("No val image has the object. Name a threshold.")
    if absent:
        warnings.warn(f"No val image has {some(absent)}, whose threshold stays 0.5.", stacklevel=2)
    thresholds = tuple(0.5 if math.isnan(it) else it for it in best.values())
    return thresholds if card.overlapping else thresholds[0]


def choose_rule(
    predictor: Predictor, pairs: Any, max_miss_rate: float
) -> tuple[VerdictRule, ImageScores]:
    """Return the rule of `with_verdicts`, and the scores from which it was chosen."""
    check_miss_rate(max_miss_rate)
    trial = copy(predictor)  # a model with any rule has its images scored
    trial.card = replace(predictor.card, verdict=VerdictRule(0.5, max_miss_rate))
    scores = count_scores(trial, pairs)
    if (images := scores.verdicts) is None or not (
        images.is_faulty.any() and images.is_sound.any()
    ):
        kind = "sound" if images and images.is_faulty.any() else "faulty"
        raise InputError(
            f"None of the {len(scores.pairs)} images on which the rule is to be chosen is {kind}. "
            "Add some: an image is faulty if its mask holds any class but the background."
        )
    rule = VerdictRule(images.threshold_for(max_miss_rate), max_miss_rate, images_of(scores.pairs))
    if shortfall := images.shortfall(rule):
        warnings.warn(shortfall, stacklevel=3)
    return rule, images


def with_verdicts(model: Any, pairs: Any = None, *, max_miss_rate: float) -> Predictor:
    """Return a predictor that can accept or reject an image, and whose files can too.

    Its rule rejects the fewest sound images, while it misses at most `max_miss_rate` of the faulty
    ones. An image is faulty if its mask holds any class but the background. A warning says so if
    there are too few faulty images to expect that rate on new ones.

    Args:
        model: A Learner, or a `Predictor`, which is left as it is.
        pairs: Validation data, as `(image, mask)`. By default, the Learner's own. Images that the
            model is known to have been trained on are left out.
        max_miss_rate: The share of faulty images that may be accepted, such as 0.05.

    Raises:
        InputError: As in `evaluate`, or no image is faulty, or none is sound.
    """
    predictor = copy(model) if isinstance(model, Predictor) else Predictor.from_learner(model)
    rule, _ = choose_rule(*model_and_pairs(model, pairs, "val"), float(max_miss_rate))
    predictor.card = replace(predictor.card, verdict=rule)
    return predictor
