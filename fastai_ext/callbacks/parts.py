"""Columns for objects and their parts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fastai.basic_train import Learner
from fastai.torch_core import add_metrics
from torch import Tensor

from fastai_ext.base.ops import best_labels
from fastai_ext.callbacks.learner_metrics import LearnerMetrics
from fastai_ext.data.parts import PartTable
from fastai_ext.imaging.row_chunks import labels_at
from fastai_ext.loop.fit import current_kind
from fastai_ext.metrics.confusion import ConfusionMatrix
from fastai_ext.metrics.counts import mean_score

__all__ = ["ObjectPartMetrics"]


class ObjectPartMetrics(LearnerMetrics):
    """Add `object-P.A.`, `object-mIoU`, `part-P.A.` and `part-mIoU(bg)`, on validation.

    The first two targets are the object mask and the part mask. Parts are scored within their true
    object, where its parts are labelled, and each object's background is a class. The confusion
    matrices are `.objects` and `.parts`.

    Args:
        learn: A Learner whose model returns a dict with "object" and "part" logits.
        table: Which parts each object has.
    """

    _result_matrices = ("objects", "parts")

    higher_is_better = True

    def __init__(self, learn: Learner, table: PartTable) -> None:
        super().__init__(learn, ["object-P.A.", "object-mIoU", "part-P.A.", "part-mIoU(bg)"])
        self.table = table
        self._reset()

    def _reset(self) -> None:
        self.objects = ConfusionMatrix(self.table.n_objects, ignore_index=0)
        self.parts = ConfusionMatrix(self.table.n_channels, ignore_index=-1)

    def on_batch_end(
        self,
        last_output: Mapping[str, Tensor],
        last_target: Sequence[Tensor],
        train: bool,
        **kwargs: Any,
    ) -> None:
        if train:
            return
        objects, parts = last_target[:2]
        self.objects.update(labels_at(last_output["object"], objects.shape[-2:]), objects)
        for chunk in self.table.bands(last_output["part"], objects, parts):
            truth = torch.where(chunk.counted, chunk.first_channel + chunk.place, -1)
            self.parts.update(chunk.first_channel + best_labels(chunk.logits), truth)

    def on_epoch_end(self, last_metrics: list, **kwargs: Any) -> dict[str, Any]:
        if current_kind(kwargs).trains:
            self.objects.sum_over_ranks()
            self.parts.sum_over_ranks()
        objects, parts = self.objects, self.parts
        object_miou = mean_score(
            objects.iou[1:]
        )  # "unlabelled" is a wrong prediction, but no class
        values = [objects.pixel_accuracy, object_miou, parts.pixel_accuracy, parts.miou]
        return add_metrics(last_metrics, values)
