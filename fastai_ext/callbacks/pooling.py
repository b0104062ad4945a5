"""Make the ranks of a fit agree: on its losses, its metrics and when it stops."""

import warnings
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from fastai import metrics as stock
from fastai.basic_train import Learner
from fastai.callback import AverageMetric, Callback, SmoothenValue
from fastai.core import first_el
from torch import Tensor

from fastai_ext.callbacks.batches import SeededBatches
from fastai_ext.callbacks.columns import LearnerMetrics
from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.running import RunningFit
from fastai_ext.distributed import announce_failure, exchange

__all__ = ["Agreement"]

_STOPS = ("stop_epoch", "stop_training", "skip_validate")
_Table = dict[type, tuple[str, ...]]  # the attributes that hold a kind of metric's state
_SUMMED: _Table = {AverageMetric: ("val", "count"), stock.ConfusionMatrix: ("cm",)}
_JOINED: _Table = {stock.RegMetrics: ("preds", "targs"), stock.AUROC: ("preds", "targs")}


class _PooledSmoother(SmoothenValue):
    """Smooths the mean loss of all ranks, so a NaN on one is a NaN on all."""

    def add_value(self, val: Tensor) -> None:
        super().add_value(torch.tensor(exchange(float(val))).mean())


def _state_names(metric: Callback, table: _Table) -> tuple[str, ...]:
    return next((names for kind, names in table.items() if isinstance(metric, kind)), ())


def _pool_metric(metric: Callback) -> None:
    for name in _state_names(metric, _SUMMED):
        setattr(metric, name, sum(it for it in exchange(getattr(metric, name)) if it is not None))
    for name in _state_names(metric, _JOINED):
        setattr(metric, name, torch.cat(exchange(getattr(metric, name))))
    if isinstance(metric, stock.ConfusionMatrix):
        metric.n_classes = len(metric.cm)


class Agreement(Callback):
    """Runs after the other callbacks. The ranks meet in it, and hear there of a rank's failure."""

    _order = Order.AGREEMENT

    def __init__(self, learn: Learner, fit: RunningFit, batches: SeededBatches) -> None:
        self.learn, self._batches, handler = learn, batches, fit.handler
        end_epoch, end_training = handler.on_epoch_end, handler.on_train_end

        def announce_and_end(exception: Exception | bool) -> None:
            if isinstance(exception, Exception):  # first, since a callback's end may wait for all
                announce_failure(exception)
            end_training(exception)

        handler.on_train_end = announce_and_end
        handler.smoothener = _PooledSmoother(handler.beta)
        # `metrics=` report before any callback can run, so the pooling goes ahead of the event.
        handler.on_epoch_end = lambda val_loss: end_epoch(self._pool_validation(handler.state_dict))
        self._metrics = handler.metrics
        for metric in self._metrics:
            if isinstance(metric, AverageMetric):
                metric.world = 0  # its all-reduce in every batch would hang on unequal shards
            elif not (
                isinstance(metric, LearnerMetrics) or _state_names(metric, _SUMMED | _JOINED)
            ):
                warnings.warn(
                    f"{type(metric).__name__} sees only its own rank's batches, unless it sums "
                    "its state with fastai_ext.all_reduce_sum.",
                    stacklevel=2,
                )

    def on_epoch_begin(self, **kwargs: Any) -> None:
        self._losses: list[tuple[float, int]] = []
        self._validates = False

    def on_batch_end(self, train: bool, **state: Any) -> dict[str, bool] | None:
        if not train:
            self._losses.append((float(state["last_loss"]), len(first_el(state["last_target"]))))
            return None
        votes = exchange([bool(state[flag]) for flag in _STOPS])
        agreed = dict(zip(_STOPS, map(any, zip(*votes, strict=True)), strict=True))
        data = self.learn.data
        if agreed["stop_epoch"] or state["num_batch"] + 1 == len(data.train_dl):
            for buffer in self.learn.model.buffers():  # validate the very model that rank 0 saves
                dist.broadcast(buffer, 0)
            self._validates = not (agreed["skip_validate"] or data.empty_val)
            self._batches.shares_validation = self._validates
            if self._validates and not len(data.valid_dl):
                agreed["skip_validate"] = True  # fastai can't average an empty shard
        return agreed

    def _pool_validation(self, state: dict[str, Any]) -> np.float32 | None:
        self._batches.shares_validation = False
        if not self._validates:
            return None
        state["skip_validate"] = False
        shards = exchange(self._losses)
        for metric in self._metrics:
            _pool_metric(metric)
        # In one process's order and precision, so that the mean is the same to the last bit.
        dealt = [
            shard[turn] for turn in range(len(shards[0])) for shard in shards if turn < len(shard)
        ]
        losses, sizes = (np.array(column, np.float32) for column in zip(*dealt, strict=True))
        return (losses * sizes).sum() / sizes.sum()

    def on_epoch_end(self, stop_training: bool, **kwargs: Any) -> dict[str, bool]:
        return {"stop_training": any(exchange(bool(stop_training)))}
