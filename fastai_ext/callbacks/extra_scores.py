"""Count the columns that `SegmentationMetrics` adds on request."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastai_ext.errors import InputError
from fastai_ext.evaluation.score_names import find_columns, read_columns
from fastai_ext.imaging.row_chunks import resized_chunks
from fastai_ext.inference.decision import object_class
from fastai_ext.metrics.boundary import BoundaryF1
from fastai_ext.metrics.confusion import ClassScores
from fastai_ext.metrics.curve import PrecisionRecallCurve
from fastai_ext.metrics.overlapping import OverlapBoundaryF1

__all__ = ["ExtraScores"]


class ExtraScores:
    """The columns beyond the usual three, and the counters that only they need."""

    def __init__(self, names: Sequence[str], classes: list[str], tolerance: float) -> None:
        self.columns, self.n_classes = find_columns(names, classes), len(classes)
        needed = {source.counter for source in self.columns.values()}
        self.counters: dict[str, Any] = {}
        if "boundaries" in needed:
            self.counters["boundaries"] = BoundaryF1(len(classes), tolerance=tolerance)
        if "curve" in needed and (positive := object_class(classes)) is not None:
            self.counters["curve"] = PrecisionRecallCurve(positive)

    def expect_planes(self) -> None:
        """Count classes that overlap from now on, or raise if a column has no meaning for them."""
        if curves := [name for name, source in self.columns.items() if source.counter == "curve"]:
            raise InputError(
                f"{curves[0]} is for one object on a background, and these classes overlap. Use "
                "mean_dice, or a class's own score, such as iou/CLASS."
            )
        if type(outlines := self.counters.get("boundaries")) is BoundaryF1:
            tolerance = outlines.tolerance
            self.counters["boundaries"] = OverlapBoundaryF1(self.n_classes, tolerance=tolerance)

    def update(self, logits: Tensor, labels: Tensor, target: Tensor, ignored: int | None) -> None:
        """Count a batch. `labels` are the best classes of `logits`, at the target's size."""
        if logits.ndim != 4 or logits.shape[1] != self.n_classes:
            raise InputError(
                f"The model returned the shape {tuple(logits.shape)}; extra scores need "
                f"(B,{self.n_classes},h,w) logits. Pass classes=, with a name for each channel."
            )
        for counter in self.counters.values():
            counter.ignore_index = ignored
        if boundaries := self.counters.get("boundaries"):
            boundaries.update(labels, target)
        if curve := self.counters.get("curve"):
            for rows, chunk in resized_chunks(logits.detach(), target.shape[-2:]):
                curve.update(chunk.softmax(1).select(1, curve.positive), target[..., rows, :])

    def reset(self) -> None:
        """Forget all counts."""
        for counter in self.counters.values():
            counter.reset()

    def sum_over_ranks(self) -> None:
        """Replace the counts with their sum over all processes. Every rank must call this."""
        for counter in self.counters.values():
            counter.sum_over_ranks()

    def values(self, cm: ClassScores) -> list[float]:
        """Return each column's value. `cm` has counted the same batches."""
        return list(read_columns(self.columns, cm=cm, **self.counters).values())
