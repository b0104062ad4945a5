"""Give all ranks of a fit the same losses, the same metrics and the same moment to stop."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from fastai import metrics as stock
from fastai.basic_train import Learner
from fastai.callback import AverageMetric, Callback, SmoothenValue
from fastai.core import first_el
from torch import Tensor

from fastai_ext.base.distributed import announce_failure, exchange, group_rank
from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.handler import FitCallback

__all__ = ["RankSync"]

_Table = dict[type, tuple[str, ...]]  # the attributes that hold a kind of metric's state
_SUMMED: _Table = {AverageMetric: ("val", "count"), stock.ConfusionMatrix: ("cm",)}
_JOINED: _Table = {stock.RegMetrics: ("preds", "targs"), stock.AUROC: ("preds", "targs")}


class _MeanLossSmoother(SmoothenValue):
    """Smooths the mean loss of all ranks, so a NaN on one is a NaN on all."""

    def add_value(self, val: Tensor) -> None:
        super().add_value(torch.tensor(exchange(float(val))).mean())


def _state_names(metric: Callback, table: _Table) -> tuple[str, ...]:
    return next((names for kind, names in table.items() if isinstance(metric, kind)), ())


def _prepare_metric(metric: Callback) -> None:
    """Examine an entry of `metrics=`, and warn if it can't be combined over the ranks."""
    if isinstance(metric, AverageMetric):
        metric.world = 0  # its all-reduce in every batch would hang on unequal shards
    elif not (_state_names(metric, _SUMMED | _JOINED) or isinstance(metric, FitCallback)):
        warnings.warn(
            f"{type(metric).__name__} sees only its own rank's batches, unless it sums "
            "its state with fastai_ext.all_reduce_sum.",
            stacklevel=2,
        )


def _combine_metric(metric: Callback) -> None:
    for name in _state_names(metric, _SUMMED):
        parts = exchange(getattr(metric, name))
        setattr(metric, name, sum(part for part in parts if part is not None))
    for name in _state_names(metric, _JOINED):
        setattr(metric, name, torch.cat(exchange(getattr(metric, name))))
    if isinstance(metric, stock.ConfusionMatrix):
        metric.n_classes = len(metric.cm)


class RankSync:
    """Synchronise the ranks after each batch and epoch, and raise `RankError` if one failed."""

    def __init__(self, fit: Fit, learn: Learner) -> None:
        self.fit, self.learn = fit, learn

    def subscribe(self) -> None:
        """Act from now until the fit ends."""
        fit = self.fit
        fit.handler.smoothener = _MeanLossSmoother(fit.handler.beta)
        for metric in fit.handler.metrics:
            _prepare_metric(metric)
        fit.on(Event.EPOCH_STARTING, self._reset)
        fit.on(Event.EPOCH_RESUMED, self._resume_epoch)
        fit.on(Event.BATCH_FINISHED, self._finish_batch)
        fit.on(Event.EPOCH_FINISHING, self._combine_validation)
        fit.on(Event.EPOCH_FINISHED, lambda: self._share_flags(["stop_training"]))
        fit.on(Event.FAILED, self._announce_failure)

    def _reset(self) -> None:
        self._losses: list[tuple[float, int]] = []
        self._validates = self.fit.has_empty_shard = False

    def _announce_failure(self) -> None:
        if self.fit.error is not None:  # before any `on_train_end`, which may wait for all ranks
            announce_failure(self.fit.error)

    def _share_flags(self, flags: Sequence[str]) -> None:
        """Set each of fastai's flags on all ranks, if any rank has set it. So too the requests."""
        state = self.fit.handler.state_dict
        own = [bool(state[flag]) for flag in flags], self.fit.requests
        by_rank, requests = zip(*exchange(own), strict=True)
        self.fit.requests = set().union(*requests)
        state.update(zip(flags, map(any, zip(*by_rank, strict=True)), strict=True))

    def _finish_batch(self) -> None:
        state, data = self.fit.handler.state_dict, self.learn.data
        if not state["train"]:
            self._losses.append((float(state["last_loss"]), len(first_el(state["last_target"]))))
            return
        self._share_flags(["stop_epoch", "stop_training", "skip_validate"])
        if state["stop_epoch"] or self.fit.position.batch + 1 == len(data.train_dl):
            self._finish_training()

    def _resume_epoch(self) -> None:
        if self.fit.position.batch == len(self.learn.data.train_dl):
            self._share_flags(["skip_validate"])
            self._finish_training()

    def _finish_training(self) -> None:
        state, data = self.fit.handler.state_dict, self.learn.data
        averaged = self.fit.average.statistics if self.fit.average else []
        for buffer in (*self.learn.model.buffers(), *averaged):
            dist.broadcast(buffer, 0)  # validate the very model that rank 0 saves
        self._validates = not (state["skip_validate"] or data.empty_val)
        if self._validates and len(data.valid_dl) <= group_rank():
            state["skip_validate"] = self.fit.has_empty_shard = True  # fastai can't average it

    def _combine_validation(self) -> None:
        if not self._validates:
            return
        shards = exchange(self._losses)
        for metric in self.fit.handler.metrics:
            _combine_metric(metric)
        # In one process's order and precision, so that the mean is the same to the last bit.
        batches = [
            shard[step] for step in range(len(shards[0])) for shard in shards if step < len(shard)
        ]
        losses, sizes = (np.array(column, np.float32) for column in zip(*batches, strict=True))
        mean = (losses * sizes).sum() / sizes.sum()
        self.fit.handler.state_dict.update(last_metrics=[mean], skip_validate=False)
