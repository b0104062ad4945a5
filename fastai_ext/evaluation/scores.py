"""Score a predictor on a data set, at the masks' own resolution."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor

from fastai_ext.base.targets import NO_LABEL
from fastai_ext.data.formats.layout import split_name
from fastai_ext.data.seen import are_among, unseen
from fastai_ext.data.splits import CheckedSplit, CustomSplit, Split
from fastai_ext.errors import InputError
from fastai_ext.evaluation.objects import ObjectMatches, match_objects
from fastai_ext.evaluation.passes import over_pairs
from fastai_ext.evaluation.score_names import (
    PER_CLASS,
    Source,
    class_columns,
    find_columns,
    read_columns,
)
from fastai_ext.evaluation.verdicts import ImageScores
from fastai_ext.imaging.card import ModelCard
from fastai_ext.inference.decision import RowScores, background_class, object_of
from fastai_ext.inference.options import AS_TRAINED, PredictOptions
from fastai_ext.inference.predictor import Predictor, read_scores
from fastai_ext.inference.verdict import FaultScores
from fastai_ext.metrics.bootstrap import count_groups, iou_scores, miou_interval
from fastai_ext.metrics.boundary import DEFAULT_TOLERANCE, BoundaryF1
from fastai_ext.metrics.confusion import ConfusionMatrix
from fastai_ext.metrics.counts import ratio
from fastai_ext.metrics.curve import PrecisionRecallCurve
from fastai_ext.metrics.overlapping import OverlapBoundaryF1, OverlapCounts

__all__ = [
    "IMAGE_HEADER",
    "Scores",
    "as_split",
    "count_scores",
    "ignored_in",
    "judged_pairs",
    "percent",
]

_IMAGE_MEANS = {
    "miou": Source("cm", "miou"),
    "pixel_acc": Source("cm", "pixel_accuracy"),
    "mean_dice": Source("cm", "mean_dice"),
    "mean_boundary_f1": Source("boundaries", "mean_f1"),
}
# How each image's row starts, whatever the classes.
IMAGE_HEADER: list[str] = ["image", *_IMAGE_MEANS]


@dataclass(frozen=True, repr=False)
class Scores:
    """A predictor's counts on a split.

    Attributes:
        card: The predictor's, with the rule by which the labels were taken.
        overlaps: `(images, 2, classes)` intersections and unions.
        curve: For two classes, the object's scores at every threshold.
        by_image: Each image's value of some columns.
        objects: Each true and each invented object, if the classes are sparse objects.
        verdicts: Each image's score for a fault, if the card has a rule.
        split: The split's name. A threshold is tuned on "val" alone.
        pairs: The pairs that were scored.
        n_trained_on: How many of the images the model was trained on, as far as is known.
        n_chosen_on: How many of them took part in choosing its epoch.
        n_rule_chosen_on: How many of them took part in choosing its verdict rule.
        n_left_out: How many more images the split has, which the model was trained on.
    """

    card: ModelCard
    confusion: ConfusionMatrix | OverlapCounts
    overlaps: np.ndarray
    boundaries: BoundaryF1
    curve: PrecisionRecallCurve | None
    by_image: dict[str, np.ndarray]
    objects: ObjectMatches | None
    verdicts: ImageScores | None
    split: str
    pairs: CheckedSplit
    n_trained_on: int
    n_chosen_on: int
    n_rule_chosen_on: int
    n_left_out: int

    @property
    def classes(self) -> list[str]:
        """The name of each class."""
        return self.card.classes

    @property
    def groups(self) -> list[str] | None:
        """Each image's group of relatives, if the intervals are drawn over those."""
        return self.pairs.groups

    @property
    def miou(self) -> float:
        """The mean of the classes' IoUs, from 0 to 1."""
        return self.confusion.miou

    def image_rows(self) -> Iterator[dict[str, float | None]]:
        """Yield each image's scores by column, with None for those that are 0/0."""
        ious = class_columns("iou", self.classes)
        for index, overlap in enumerate(self.overlaps):
            row = {column: values[index] for column, values in self.by_image.items()}
            row |= dict(zip(ious, ratio(*overlap).tolist(), strict=True))
            yield {column: _defined(score) for column, score in row.items()}

    def per_class(self) -> list[dict[str, Any]]:
        """Return each class's scores, with None for those that are 0/0."""
        counters = {"cm": self.confusion, "boundaries": self.boundaries}
        scores = {key: getattr(counters[it.counter], it.attribute) for key, it in PER_CLASS.items()}
        pixels = self.confusion.true_pixels.tolist()
        return [
            {"id": index, "name": name, "pixels": pixels[index]}
            | {key: _defined(values[index]) for key, values in scores.items()}
            for index, name in enumerate(self.classes)
        ]

    def _interval(self, classes: slice | list[int]) -> list[float]:
        """Return the 95% interval of the mean IoU of some classes."""
        return list(miou_interval(self.overlaps[:, :, classes], self.groups))

    def _object(self) -> dict[str, Any] | None:
        """Return the object's scores, if there are two classes and it is true or predicted."""
        index = object_of(self.card)
        if index is None or not self.confusion.union[index]:
            return None
        interval = self._interval([index])
        return self.per_class()[index] | {
            "iou_interval": interval,
            "dice_interval": [2 * iou / (1 + iou) for iou in interval],  # Dice rises with IoU
        }

    def _unrelated(self) -> dict[str, Any] | None:
        """Return the scores of the images without a relative in train, if some have one."""
        if not (is_related := np.array(self.pairs.is_related_to_train)).any():
            return None
        overlaps, index = self.overlaps[~is_related], object_of(self.card)
        scores = iou_scores(overlaps.sum(0))
        found = None if index is None else _defined(scores[index + 1])
        return {"images": len(overlaps), "miou": _defined(scores[0]), "object_iou": found}

    def caveats(self) -> list[str]:
        """Return a sentence for each thing that a reader of these scores must know."""
        n_images, rule, found = len(self.overlaps), self.card.decision, []
        if self.n_left_out:
            found.append(f"{self.n_left_out} image(s) that the model was trained on are left out.")
        if self.n_trained_on:
            found.append(
                f"The model was trained on {self.n_trained_on} of these {n_images} images, so "
                "expect less on new ones."
            )
        if self.n_chosen_on:
            some = "These" if self.n_chosen_on == n_images else f"{self.n_chosen_on} of these"
            what = "the epoch and the threshold" if rule.tuned_on else "the epoch"
            found.append(f"{some} images chose {what}, so expect a little less on new ones.")
        if count := self.n_rule_chosen_on:
            some = "these same" if count == n_images else f"{count} of these"
            found.append(
                f"The verdict rule was chosen on {some} images, so expect more misses on new ones."
            )
        if self.verdicts and self.card.verdict:
            found += filter(None, [self.verdicts.shortfall(self.card.verdict)])
        if unrelated := self._unrelated():
            related = f"{n_images - unrelated['images']} of these images have a relative in train"
            is_object = unrelated["object_iou"] is not None
            score = unrelated["object_iou" if is_object else "miou"]
            others = f"the {'object IoU' if is_object else 'mIoU'} is {percent(score)}"
            found.append(
                f"{related}. On the {unrelated['images']} unrelated ones, {others}."
                if unrelated["images"]
                else f"All {related}, so expect less on new ones."
            )
        return found

    def _tuned(self) -> dict[str, Any] | None:
        if self.curve is None or self.split != "val":
            return None
        tuned = self.curve.tuned
        return None if math.isnan(tuned["threshold"]) else {**tuned, "tuned_on": self.split}

    @property
    def best_threshold(self) -> float | None:
        """The threshold with the object's best IoU. None but on val, with two classes present."""
        tuned = self._tuned()
        return None if tuned is None else tuned["threshold"]

    def with_best_min_area(self) -> Self:
        """Return the scores with the least area of an object on the card that does best here."""
        least = self.objects.best_min_area() if self.objects and self.split == "val" else 0
        return replace(self, card=replace(self.card, min_area=least))

    def _verdicts(self) -> dict[str, Any] | None:
        if self.verdicts is None or (rule := self.card.verdict) is None:
            return None
        return self.verdicts.as_dict(rule) | {"chosen_on": self.n_rule_chosen_on}

    def as_dict(self) -> dict[str, Any]:
        """Return all scores as plain values from 0 to 1, with 95% intervals over images."""
        curve = self.curve
        return {
            "images": len(self.overlaps),
            "groups": count_groups(self.groups),
            "left_out": self.n_left_out,
            "trained_on": self.n_trained_on,
            "chosen_on": self.n_chosen_on,
            "unrelated": self._unrelated(),
            "caveats": self.caveats(),
            "object": self._object(),
            "average_precision": curve and _defined(curve.average_precision),
            "average_precision_error": curve and _defined(curve.average_precision_error),
            "best_threshold": self._tuned(),
            "threshold": self.card.decision.threshold,
            "threshold_tuned_on": self.card.decision.tuned_on,
            "miou": self.confusion.miou,
            "miou_interval": self._interval(slice(None)),
            "pixel_acc": self.confusion.pixel_accuracy,
            "mean_acc": self.confusion.mean_recall,
            "mean_dice": self.confusion.mean_dice,
            "mean_precision": self.confusion.mean_precision,
            "mean_boundary_f1": _defined(self.boundaries.mean_f1),
            "boundary_tolerance": self.boundaries.tolerance,
            "overlapping": self.card.overlapping,
            "per_class": self.per_class(),
            "objects": self.objects and self.objects.as_dict(self.card),
            "verdicts": self._verdicts(),
        }


def _defined(score: float) -> float | None:
    return None if math.isnan(score) else float(score)


def _image_columns(card: ModelCard) -> dict[str, Source]:
    found = object_of(card)
    columns = {} if found is None else find_columns(PER_CLASS, card.classes)
    return _IMAGE_MEANS | {name: source for name, source in columns.items() if source.item == found}


def as_split(pairs: Any, card: ModelCard) -> CheckedSplit:
    """Return a data set's split as it is. Any other pairs get the card's ignore label."""
    if isinstance(pairs, CheckedSplit):
        return pairs
    ignored = NO_LABEL if card.ignore_index is None else card.ignore_index
    return CustomSplit(pairs, len(card.classes), ignored, card.overlapping)


def judged_pairs(pairs: CheckedSplit, card: ModelCard, split: str) -> CheckedSplit:
    """Leave out what the model was trained on, unless the training split itself is asked for."""
    return pairs if split_name(split) == "train" else unseen(pairs, card.trained_on, split)


def ignored_in(pairs: Any) -> int:
    """Return the label of the pixels that count in no score, in what `as_split` returns."""
    return (pairs.reader if isinstance(pairs, Split) else pairs).ignore_index


def _predict(
    predictor: Predictor,
    options: PredictOptions,
    curve: PrecisionRecallCurve | None,
    image: Tensor,
    mask: Tensor,
) -> tuple[np.ndarray, float]:
    """Return an image's labels, and its score if there is a verdict rule. Add it to `curve`."""
    card, faults = predictor.card, FaultScores(predictor.card)
    if curve is None and card.verdict is None:
        return predictor.predict(image, **options.changed()), math.nan

    def read(chunk: RowScores) -> list[Tensor]:
        if curve is not None:
            curve.update(chunk.probabilities()[0, curve.positive], mask[..., chunk.rows, :])
        if card.verdict:
            faults.read(chunk)
        return [chunk.labels(card)[0]]

    return read_scores(predictor, [image], options, read)[0], float(faults.values[0])


def _counters(card: ModelCard, tolerance: float, ignored: int | None) -> tuple[Any, BoundaryF1]:
    """Return empty counts of the pixels and of the boundaries."""
    n_classes, overlapping = len(card.classes), card.overlapping
    pixels = (OverlapCounts if overlapping else ConfusionMatrix)(n_classes, ignore_index=ignored)
    kind = OverlapBoundaryF1 if overlapping else BoundaryF1
    return pixels, kind(n_classes, tolerance=tolerance, ignore_index=ignored)


def _are_sparse(total: ConfusionMatrix | OverlapCounts, card: ModelCard) -> bool:
    """Return whether most pixels are the background, or if classes overlap, lack each class."""
    if card.overlapping:
        return bool((2 * total.true_pixels < total.matrix.sum((1, 2))).all())
    background = background_class(card)
    return background is not None and 2 * total.true_pixels[background] > total.true_pixels.sum()


def count_scores(
    predictor: Predictor,
    pairs: Any,
    options: PredictOptions = AS_TRAINED,
    *,
    split: str = "val",
    tolerance: float = DEFAULT_TOLERANCE,
) -> Scores:
    """Predict each pair once, and count. Images that the model was trained on are left out.

    Args:
        predictor, options: The model, and how it predicts.
        pairs: A data set's split, with its own ignore label, or any `(image, mask)` pairs, which
            get that of the predictor's card.
        split: Its name. Only "train" is scored with the images that the model was trained on.
        tolerance: That of boundary F1, in pixels.

    Raises:
        InputError: An image doesn't fit the model, no pixel is labelled, or no image is left.
    """
    card, n_classes = predictor.card, len(predictor.classes)
    whole = as_split(pairs, card)
    pairs, ignored = judged_pairs(whole, card, split), ignored_in(whole)
    if whole.overlapping != card.overlapping:
        kinds = ("data", "model") if whole.overlapping else ("model", "data")
        raise InputError(
            "The {}'s classes overlap, and the {}'s don't. Read the data as the model's own was "
            "read, with the data option overlapping.".format(*kinds)
        )
    found, columns, background = object_of(card), _image_columns(card), background_class(card)
    curve = None if found is None else PrecisionRecallCurve(found, ignore_index=ignored)

    total, boundaries = _counters(card, tolerance, None)
    overlaps, objects, images = np.zeros((len(pairs), 2, n_classes), np.int64), [], []
    by_image = {column: np.empty(len(pairs)) for column in columns}

    def count(place: int, mask: Tensor, predicted: tuple[np.ndarray, float]) -> tuple[Any, ...]:
        (labels, fault), counters = predicted, _counters(card, tolerance, ignored)
        mask, matches = pairs.mask_to_score(place, mask, labels), None
        for counter in counters:
            counter.update(labels, mask)
        if card.overlapping or background is not None:
            matches = match_objects(labels, mask.numpy(force=True), card, ignored)
        return *counters, matches, fault

    predict = partial(_predict, predictor, options, curve)
    counted = over_pairs(predictor, pairs, "Evaluating", predict, count)
    for place, (confusion, outlines, matches, fault) in enumerate(counted):
        overlaps[place] = confusion.intersection, confusion.union
        for column, score in read_columns(columns, cm=confusion, boundaries=outlines).items():
            by_image[column][place] = score
        total.add(confusion)
        boundaries.add(outlines)
        objects.append(matches)
        if card.verdict:
            is_faulty = confusion.true_pixels[np.arange(n_classes) != background].any()
            images.append((fault, is_faulty, not is_faulty and confusion.matrix.any()))
    if not total.matrix.any():
        raise InputError(
            f"The split has {len(pairs)} images and no labelled pixel. Choose another."
        )
    return Scores(
        card=card,
        confusion=total,
        overlaps=overlaps,
        boundaries=boundaries,
        curve=curve,
        by_image=by_image,
        objects=ObjectMatches(*np.concatenate(objects).T) if _are_sparse(total, card) else None,
        verdicts=ImageScores.of(images, pairs.groups) if images else None,
        split=split,
        pairs=pairs,
        n_trained_on=sum(are_among(pairs, card.trained_on)) if split_name(split) == "train" else 0,
        n_chosen_on=sum(are_among(pairs, card.chosen_on)),
        n_rule_chosen_on=sum(are_among(pairs, card.verdict.chosen_on if card.verdict else None)),
        n_left_out=len(whole) - len(pairs),
    )


def percent(score: float | None, sign: str = "") -> str:
    """Format a score in 0-1 as a percentage, or None as a dash. `sign="+"` shows its sign."""
    return "-" if score is None else f"{100 * score:{sign}.1f}"
