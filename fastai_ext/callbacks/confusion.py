"""Callbacks that count a confusion matrix."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from fastai.basic_train import Learner
from fastai.torch_core import add_metrics
from torch import Tensor, nn

from fastai_ext.base.distributed import exchange
from fastai_ext.base.ops import best_labels, drop_channel_axis
from fastai_ext.base.targets import (
    NO_LABEL,
    IgnoreIndex,
    class_scores,
    first_target,
    has_planes,
    ignore_index_for,
    logits_in,
    scored_labels,
    whole_labels,
)
from fastai_ext.callbacks.extra_scores import ExtraScores
from fastai_ext.callbacks.learner_metrics import LearnerMetrics
from fastai_ext.compat.connections import running_learner
from fastai_ext.errors import InputError
from fastai_ext.imaging.row_chunks import labels_at, resized_chunks
from fastai_ext.inference.learner_card import card_of, loss_layers
from fastai_ext.loop.fit import Kind, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.metrics.boundary import DEFAULT_TOLERANCE
from fastai_ext.metrics.confusion import ConfusionMatrix
from fastai_ext.metrics.counts import to_tensor
from fastai_ext.metrics.overlapping import OverlapCounts

__all__ = ["ConfusionMatrixClbk", "SegmentationMetrics", "cm_pred_func", "cm_target_func"]


def cm_target_func(last_target: Any) -> Tensor:
    """Return the first of several targets, or the only one.

    Args:
        last_target: A batch's target: a tensor, or a list, tuple or dict of them.
    """
    return first_target(last_target)


def cm_pred_func(func: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Tensor]:
    """Make a `pred_func` for `ConfusionMatrixClbk`, from a function that takes a size.

    Args:
        func: Takes the model's output and the first target's `(H, W)`, and returns a sequence
            whose first item is the predicted labels.
    """
    return partial(_first_prediction, func)


def _first_prediction(
    func: Callable[[Any, Any], Any], last_output: Any, last_target: Any
) -> Tensor:
    return func(last_output, cm_target_func(last_target).shape[-2:])[0]


def _may_end_in_sigmoid(learn: Learner | None) -> bool:
    if learn is None:
        return False
    last_layer, loss = [*learn.model.modules()][-1], loss_layers(learn.loss_func)[-1]
    is_bce = isinstance(loss, nn.BCELoss) or loss is nn.functional.binary_cross_entropy
    return is_bce or isinstance(last_layer, nn.Sigmoid)


def _scores_for(target: Tensor, output: Any) -> Tensor:
    """Return a channel of logits for each class, also from a model that has one output in all."""
    logits = logits_in(output).detach()
    if logits.shape == drop_channel_axis(target).shape and logits.ndim == 3:
        logits = logits.unsqueeze(1)
    if logits.ndim > 1 and logits.shape[1] == 1 and _may_end_in_sigmoid(running_learner()):
        are_probabilities = ((logits >= 0) & (logits <= 1)).all()
        logits = torch.where(are_probabilities, logits.float().logit(1e-7), logits)
    return class_scores(logits)


def _labels_for(target: Tensor, scores: Tensor) -> Tensor:
    is_map = scores.ndim == 4 and target.ndim >= 3
    return labels_at(scores, target.shape[-2:]) if is_map else best_labels(scores)


def _ignored(given: IgnoreIndex, n_classes: int) -> int | None:
    """Return the label that isn't counted. For "auto", the running Learner may know it."""
    if given == "auto" and (learn := running_learner()) is not None:
        given = card_of(learn).ignore_index
    return ignore_index_for(n_classes, given)


def _counted_labels(target: Any, given: IgnoreIndex, ignored: int | None) -> Tensor:
    """Return integer labels. With "auto", torch's -100 is left out as well, as in its losses."""
    labels = whole_labels(to_tensor(target) if isinstance(target, np.ndarray) else target)
    if given != "auto" or ignored is None or labels.dtype != torch.int64:
        return labels
    return labels.masked_fill(labels == NO_LABEL, ignored)


def _scored(target: Tensor, predicted: Tensor, ignored: int | None) -> Tensor:
    """Settle the partial labels of the running Learner's data, if it has any."""
    learn = running_learner()
    if learn is None or ignored is None or not (labels := vars(learn.data).get("partial_labels")):
        return target
    return scored_labels(target, to_tensor(predicted), labels, ignored)


def _planes_for(target: Tensor, scores: Tensor) -> Tensor:
    """Return where each class's probability reaches a half, at the target's size."""
    least: Any = 0
    if _may_end_in_sigmoid(running_learner()):
        least = ((scores >= 0) & (scores <= 1)).all() / 2
    return torch.cat([chunk >= least for _, chunk in resized_chunks(scores, target.shape[-2:])], 2)


class ConfusionMatrixClbk(FitCallback):
    """Count each epoch's validation batches into `.cm`, a `ConfusionMatrix`, and `.matrix`.

    Args:
        n_classes: The number of classes.
        pred_func: Returns the predicted labels for `(last_output, last_target)`. By default they
            are the best class, after the logits are resized to the target. One channel of logits
            gives class 1 where it is positive.
        target_func: Returns the true labels for `last_target`. By default, the first target.
        ignore_index: The label of pixels that aren't counted, or None. "auto" is that of the
            Learner's loss or data, and else 255 unless that is a class.
        include_train: Count the training batches too.
    """

    _result_matrices = ("cm",)
    _epoch_sums = ("cm", "_holds_other_counts")

    _order = Order.COUNTS
    _given: IgnoreIndex = None  # a pickled one from before "auto" keeps the label of its matrix

    def __init__(
        self,
        n_classes: int,
        pred_func: Callable[[Any, Any], Tensor] | None = None,
        target_func: Callable[[Any], Tensor] | None = None,
        *,
        ignore_index: IgnoreIndex = "auto",
        include_train: bool = False,
    ) -> None:
        self.n_classes, self.include_train = n_classes, include_train
        self.pred_func, self.target_func = pred_func, target_func or cm_target_func
        self._given, ignored = ignore_index, ignore_index_for(n_classes, ignore_index)
        self.cm = ConfusionMatrix(2 if n_classes == 1 else n_classes, ignore_index=ignored)
        self._holds_other_counts = False  # those of a `learn.validate` in the middle of an epoch

    @property
    def matrix(self) -> np.ndarray:
        """The last epoch's counts. Rows are targets."""
        return self.cm.matrix

    def on_epoch_begin(self, **kwargs: Any) -> None:
        self.cm.reset()
        self._holds_other_counts = False

    def on_batch_end(self, last_output: Any, last_target: Any, train: bool, **kwargs: Any) -> None:
        if current_kind(kwargs) is Kind.PREDICTION or (train and not self.include_train):
            return
        if self._holds_other_counts:
            self.on_epoch_begin()
        if self._given == "auto":
            self.cm.ignore_index = _ignored("auto", self.n_classes)
        target = _counted_labels(self.target_func(last_target), self._given, self.cm.ignore_index)
        if self.pred_func is None:
            labels = _labels_for(target, _scores_for(target, last_output))
        else:
            labels = self.pred_func(last_output, last_target)
        self.cm.update(labels, _scored(target, labels, self.cm.ignore_index))

    def on_epoch_end(self, **kwargs: Any) -> None:
        trains = current_kind(kwargs).trains
        self._holds_other_counts = not trains
        if trains:  # `validate` is never sharded, and one rank may call it alone
            self.cm.sum_over_ranks()


def _class_names(learn: Learner, classes: Sequence[str] | None, n_classes: int | None) -> list[str]:
    if classes is None:
        classes = card_of(learn).classes
    if classes is None or n_classes not in (None, len(classes)):
        raise InputError(
            "SegmentationMetrics needs a name for each class to add extra scores. Pass classes=, "
            "with one for each channel of the logits."
        )
    return list(map(str, classes))


class SegmentationMetrics(LearnerMetrics):
    """Add the validation columns `miou`, `pixel_acc` and `mean_acc`, and any `extra` ones.

    The last epoch's IoU of each class is in `.iou`, and its other results are in `.cm`, a
    `ConfusionMatrix`.

    Classes may overlap: the target is then `(B,C,H,W)` of 0, 1 and the ignore label, and a class is
    predicted wherever its sigmoid reaches a half. `.cm` has the same scores, and a 2x2 matrix for
    each class.

    Args:
        learn: A Learner whose model returns `(B,C,h,w)` logits. They are resized to the masks.
            One channel is that of class 1, against class 0.
        n_classes: The number of classes. By default, the number of channels in the logits.
        ignore_index: The label of pixels that aren't scored, or None. "auto" is that of the
            Learner's loss or data, and else 255 unless that is a class.
        extra: More columns. `iou`, `dice`, `precision`, `recall` and `boundary_f1` each add one
            for every class, and a name such as `dice/car` adds that one. There are also
            `mean_dice`, `mean_precision`, `mean_recall` and `mean_boundary_f1`, and for two
            classes `average_precision`, `tuned_threshold`, `tuned_iou` and `tuned_dice`.
        classes: The names that `extra` goes by. By default, `learn.data.classes`.
        tolerance: For boundary F1, the largest distance of a match, in the masks' pixels.

    Raises:
        InputError: An extra column is unknown. The message says what is allowed.
    """

    higher_is_better = True
    _extra: ExtraScores | None = None  # also for one that an earlier release pickled
    _cells = ConfusionMatrix(1)  # those of `OverlapCounts`, which a checkpoint can keep

    def __init__(
        self,
        learn: Learner,
        n_classes: int | None = None,
        *,
        ignore_index: IgnoreIndex = "auto",
        extra: str | Sequence[str] = (),
        classes: Sequence[str] | None = None,
        tolerance: float = DEFAULT_TOLERANCE,
    ) -> None:
        columns = ["miou", "pixel_acc", "mean_acc"]
        if extra:
            names = _class_names(learn, classes, n_classes)
            extra, n_classes = [extra] if isinstance(extra, str) else extra, len(names)
            self._extra = ExtraScores(extra, names, tolerance)
            columns += self._extra.columns
            if getattr(vars(learn.data).get("card"), "overlapping", False):
                self._extra.expect_planes()  # which refuses a column before any training
        super().__init__(learn, columns)
        self.n_classes, self.ignore_index = 2 if n_classes == 1 else n_classes, ignore_index
        self._reset()

    @property
    def _result_matrices(self) -> tuple[str, ...]:
        return ("_cells",) if self._overlapping else ("cm",)

    @property
    def _overlapping(self) -> bool:
        return self._cells.n_classes > 1

    @property
    def cm(self) -> ConfusionMatrix | OverlapCounts:
        """The last epoch's counts, with their scores."""
        return OverlapCounts.over(self._cells) if self._overlapping else vars(self)["cm"]

    @cm.setter
    def cm(self, counts: ConfusionMatrix) -> None:
        self.__dict__["cm"] = counts

    @property
    def iou(self) -> np.ndarray:
        """Each class's IoU, or NaN where it is in neither the truth nor the predictions."""
        return self.cm.iou

    def _reset(self) -> None:
        self.cm, self._cells = ConfusionMatrix(self.n_classes or 1), ConfusionMatrix(1)
        if self._extra is not None:
            self._extra.reset()

    def on_batch_end(self, last_output: Any, last_target: Any, train: bool, **kwargs: Any) -> None:
        if train:
            return
        target = whole_labels(cm_target_func(last_target))
        scores = _scores_for(target, last_output)
        overlapping = has_planes(target, scores)
        self._grow_to(scores.shape[1], overlapping)
        counts = self.cm
        ignored = _ignored(self.ignore_index, 2 if overlapping else counts.n_classes)
        labels = (_planes_for if overlapping else _labels_for)(target, scores)
        target = _scored(_counted_labels(target, self.ignore_index, ignored), labels, ignored)
        if self._extra is not None:
            self._extra.update(scores, labels, target, ignored)
        counts.ignore_index = ignored
        counts.update(labels, target)

    def _grow_to(self, n_classes: int, overlapping: bool) -> None:
        if overlapping and not self._overlapping:
            self._cells = OverlapCounts(n_classes).cells
            if self._extra is not None:
                self._extra.expect_planes()
        elif self.n_classes is None and self.cm.n_classes < n_classes:
            self.cm = ConfusionMatrix(n_classes)

    def on_epoch_end(self, last_metrics: list, **kwargs: Any) -> dict[str, Any]:
        if current_kind(kwargs).trains:
            # A rank may have seen no batch.
            overlapping, n_classes = max(exchange((self._overlapping, self.cm.n_classes)))
            self._grow_to(n_classes, overlapping)
            self.cm.sum_over_ranks()
            if self._extra is not None:
                self._extra.sum_over_ranks()
        extra = [] if self._extra is None else self._extra.values(self.cm)
        return add_metrics(
            last_metrics, [self.cm.miou, self.cm.pixel_accuracy, self.cm.mean_recall, *extra]
        )
