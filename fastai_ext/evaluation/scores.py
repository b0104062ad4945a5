"""Score a predictor on a data set, at the masks' own resolution."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastai_ext.base.progress import track
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import InputError, printable
from fastai_ext.evaluation.score_names import (
    PER_CLASS,
    Source,
    class_columns,
    find_columns,
    read_columns,
)
from fastai_ext.inference.decision import label_dtype, object_class
from fastai_ext.inference.inputs import ImageMismatch
from fastai_ext.inference.predictor import Predictor
from fastai_ext.metrics.bootstrap import count_groups, miou_interval
from fastai_ext.metrics.boundary import DEFAULT_TOLERANCE, BoundaryF1
from fastai_ext.metrics.confusion import ConfusionMatrix
from fastai_ext.metrics.counts import ratio
from fastai_ext.metrics.curve import PrecisionRecallCurve

__all__ = ["IMAGE_HEADER", "Evaluation", "evaluate", "percent"]

_IMAGE_MEANS = {
    "miou": Source("cm", "miou"),
    "pixel_acc": Source("cm", "pixel_accuracy"),
    "mean_dice": Source("cm", "mean_dice"),
    "mean_boundary_f1": Source("boundaries", "mean_f1"),
}
IMAGE_HEADER = ["image", *_IMAGE_MEANS]  # how each image's row starts, whatever the classes


@dataclass(frozen=True)
class Evaluation:
    """A predictor's counts on a split.

    Attributes:
        overlaps: `(images, 2, classes)` intersections and unions.
        curve: For two classes, the object's scores at every threshold.
        by_image: Each image's value of some columns.
        split: The split's name. A threshold is tuned on "val" alone.
        threshold: The predictor's own, at which the labels were taken.
        threshold_tuned_on: The split on which that was tuned, if it was.
        groups: Each image's patient or video, if the intervals are drawn over those.
    """

    classes: list[str]
    confusion: ConfusionMatrix
    overlaps: np.ndarray
    boundaries: BoundaryF1
    curve: PrecisionRecallCurve | None
    by_image: dict[str, np.ndarray]
    split: str
    threshold: float | None
    threshold_tuned_on: str | None
    groups: list[str] | None

    def image_scores(self) -> np.ndarray:
        """Return each image's mIoU over the classes in it, or NaN for one without labels."""
        return self.by_image["miou"]

    def image_rows(self) -> Iterator[dict[str, float | None]]:
        """Yield each image's scores by column, with None for those that are 0/0."""
        ious = class_columns("iou", self.classes)
        for index, overlap in enumerate(self.overlaps):
            row = {column: values[index] for column, values in self.by_image.items()}
            row |= dict(zip(ious, ratio(*overlap).tolist(), strict=True))
            yield {column: _defined(score) for column, score in row.items()}

    def per_class(self) -> list[dict[str, Any]]:
        """Return each class's scores, with None for those that are 0/0."""
        counts = self.confusion
        scores = {
            "iou": counts.iou,
            "dice": counts.dice,
            "precision": counts.precision,
            "recall": counts.recall,
            "boundary_f1": self.boundaries.f1,
        }
        pixels = counts.matrix.sum(1).tolist()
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
        index = object_class(self.classes)
        if index is None or not self.confusion.union[index]:
            return None
        interval = self._interval([index])
        return self.per_class()[index] | {
            "iou_interval": interval,
            "dice_interval": [2 * iou / (1 + iou) for iou in interval],  # Dice rises with IoU
        }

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

    def as_dict(self) -> dict[str, Any]:
        """Return all scores as plain values from 0 to 1, with 95% intervals over images."""
        curve = self.curve
        return {
            "images": len(self.overlaps),
            "groups": count_groups(self.groups),
            "object": self._object(),
            "average_precision": curve and _defined(curve.average_precision),
            "average_precision_error": curve and _defined(curve.average_precision_error),
            "best_threshold": self._tuned(),
            "threshold": self.threshold,
            "threshold_tuned_on": self.threshold_tuned_on,
            "miou": self.confusion.miou,
            "miou_interval": self._interval(slice(None)),
            "pixel_acc": self.confusion.pixel_accuracy,
            "mean_acc": self.confusion.mean_recall,
            "mean_dice": self.confusion.mean_dice,
            "mean_precision": self.confusion.mean_precision,
            "mean_boundary_f1": _defined(self.boundaries.mean_f1),
            "boundary_tolerance": self.boundaries.tolerance,
            "per_class": self.per_class(),
        }


def _defined(score: float) -> float | None:
    return None if math.isnan(score) else float(score)


def _image_columns(classes: list[str]) -> dict[str, Source]:
    columns = find_columns(PER_CLASS, classes) if len(classes) == 2 else {}
    found = object_class(classes)
    return _IMAGE_MEANS | {name: source for name, source in columns.items() if source.item == found}


def _predict(
    predictor: Predictor, pair: Any, curve: PrecisionRecallCurve | None, options: dict[str, Any]
) -> np.ndarray:
    """Return an image's labels. The same pass of the model gives `curve` its probabilities."""
    image, mask = pair
    if curve is None:
        return predictor.predict(image, **options)
    with predictor._scored(image, **options) as (shape, parts):
        labels = np.empty(shape, label_dtype(predictor.classes))
        for rows in parts:
            labels[rows.span] = rows.labels(predictor.classes, predictor.threshold).cpu().numpy()
            curve.update(rows.probabilities()[curve.positive], mask[..., rows.span, :])
    return labels


def evaluate(
    predictor: Predictor,
    pairs: Any,
    ignore_index: int,
    *,
    split: str = "val",
    tolerance: float = DEFAULT_TOLERANCE,
    predicted: Sequence[np.ndarray] | None = None,
    **options: Any,
) -> Evaluation:
    """Predict every `(image, mask)` of `pairs` once, with the `options` of `Predictor.predict`.

    For more than two classes, `predicted` may hold each image's labels, which are then scored.
    """
    classes, n_classes = predictor.classes, len(predictor.classes)
    total, overlaps = ConfusionMatrix(n_classes), np.zeros((len(pairs), 2, n_classes), np.int64)
    boundaries = BoundaryF1(n_classes, tolerance=tolerance)
    found, columns = object_class(classes), _image_columns(classes)
    curve = None if found is None else PrecisionRecallCurve(found, ignore_index=ignore_index)
    by_image = {column: np.empty(len(pairs)) for column in columns}
    for index in track(range(len(pairs)), len(pairs), "Evaluating"):
        pair = pairs[index]
        try:
            labels = predicted[index] if predicted else _predict(predictor, pair, curve, options)
        except ImageMismatch as error:
            name = pairs.pair_name(index) if isinstance(pairs, CheckedSplit) else f"image {index}"
            raise ImageMismatch(f"{printable(name)}: {error}") from None
        own = ConfusionMatrix(n_classes, ignore_index=ignore_index)
        outlines = BoundaryF1(n_classes, tolerance=tolerance, ignore_index=ignore_index)
        own.update(labels, pair[1])
        outlines.update(labels, pair[1])
        overlaps[index] = own.intersection, own.union
        for column, score in read_columns(columns, cm=own, boundaries=outlines).items():
            by_image[column][index] = score
        total.add(own)
        boundaries.add(outlines)
    if not overlaps.any():
        raise InputError(
            f"The split has {len(pairs)} images and no labelled pixel. Choose another."
        )
    return Evaluation(
        classes,
        total,
        overlaps,
        boundaries=boundaries,
        curve=curve,
        by_image=by_image,
        split=split,
        threshold=predictor.threshold,
        threshold_tuned_on=predictor.threshold_tuned_on,
        groups=pairs.groups if isinstance(pairs, CheckedSplit) else None,
    )


def percent(score: float | None, sign: str = "") -> str:
    """Format a score in 0-1 as a percentage, or None as a dash. `sign="+"` shows its sign."""
    return "-" if score is None else f"{100 * score:{sign}.1f}"
