"""Score a predictor on a data set, at the masks' own resolution."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import InputError, printable
from fastai_ext.inference.inputs import ImageMismatch
from fastai_ext.inference.predictor import Predictor
from fastai_ext.metrics.bootstrap import count_groups, miou_interval
from fastai_ext.metrics.confusion import ConfusionMatrix
from fastai_ext.progress import track

__all__ = ["Evaluation", "evaluate", "percent"]


@dataclass(frozen=True)
class Evaluation:
    """A split's confusion matrix, and its `(images, 2, classes)` intersections and unions."""

    classes: list[str]
    confusion: ConfusionMatrix
    overlaps: np.ndarray
    groups: list[str] | None = None  # each image's, where the interval is drawn over groups

    def image_scores(self) -> np.ndarray:
        """Return each image's mIoU over the classes in it, or NaN for one without labels."""
        intersection, union = self.overlaps.transpose(1, 0, 2)
        present = (union > 0).sum(1)
        total = (intersection / np.maximum(union, 1)).sum(1)
        return np.where(present > 0, total / np.maximum(present, 1), np.nan)

    def per_class(self) -> list[dict[str, Any]]:
        """Return each class's scores, with None for those that are 0/0."""
        counts = self.confusion
        scores = {
            "iou": counts.iou,
            "dice": counts.dice,
            "precision": counts.precision,
            "recall": counts.recall,
        }
        pixels = counts.matrix.sum(1).tolist()
        return [
            {"id": index, "name": name, "pixels": pixels[index]}
            | {key: _defined(values[index]) for key, values in scores.items()}
            for index, name in enumerate(self.classes)
        ]

    def as_dict(self) -> dict[str, Any]:
        """Return all scores as plain values from 0 to 1, with a 95% interval over images."""
        return {
            "images": len(self.overlaps),
            "miou": self.confusion.miou,
            "miou_interval": list(miou_interval(self.overlaps, self.groups)),
            "groups": count_groups(self.groups),
            "pixel_acc": self.confusion.pixel_accuracy,
            "mean_acc": self.confusion.mean_recall,
            "mean_dice": self.confusion.mean_dice,
            "per_class": self.per_class(),
        }


def _defined(score: float) -> float | None:
    return None if np.isnan(score) else float(score)


def evaluate(predictor: Predictor, pairs: Any, ignore_index: int, **options: Any) -> Evaluation:
    """Predict every `(image, mask)` of `pairs`, with the `options` of `Predictor.predict`."""
    n_classes = len(predictor.classes)
    total, overlaps = ConfusionMatrix(n_classes), np.zeros((len(pairs), 2, n_classes), np.int64)
    for index in track(range(len(pairs)), len(pairs), "Evaluating"):
        image, mask = pairs[index]
        own = ConfusionMatrix(n_classes, ignore_index=ignore_index)
        try:
            own.update(predictor.predict(image, **options), mask)
        except ImageMismatch as error:
            name = pairs.pair_name(index) if isinstance(pairs, CheckedSplit) else f"image {index}"
            raise ImageMismatch(f"{printable(name)}: {error}") from None
        overlaps[index] = own.intersection, own.union
        total.add(own)
    if not overlaps.any():
        raise InputError(
            f"The split has {len(pairs)} images and no labelled pixel. Choose another."
        )
    groups = pairs.groups if isinstance(pairs, CheckedSplit) else None
    return Evaluation(predictor.classes, total, overlaps, groups)


def percent(score: float | None, sign: str = "") -> str:
    """Format a score in 0-1 as a percentage, or None as a dash. `sign="+"` shows its sign."""
    return "-" if score is None else f"{100 * score:{sign}.1f}"
