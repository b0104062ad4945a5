"""Give all ranks of a fit the same losses, the same metrics and the same moment to stop."""

import warnings

import numpy as np
import torch
import torch.distributed as dist
from fastai import metrics as stock
from fastai.callback import AverageMetric, Callback, SmoothenValue
from fastai.core import first_el
from fastai.torch_core import get_model
from torch import Tensor

from fastai_ext.base.distributed import announce_failure, exchange, group_rank, leads_group
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order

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

    def __init__(self, fit: Fit) -> None:
        self.fit, self.learn = fit, fit.learn
        fit.handler.smoothener = _MeanLossSmoother(fit.handler.beta)
        for metric in fit.handler.metrics:
            _prepare_metric(metric)
        fit.register("buffers", self)
        fit.at("epoch_begin", Order.LAST, self._start_epoch)
        fit.at("batch_end", Order.RANKS, self._finish_batch)
        fit.at("batch_end", Order.LAST, self._finish_training_if_due)
        fit.at("epoch_end", Order.FIRST, self._combine_validation)
        fit.at("epoch_end", Order.RANKS, lambda: self._share("stop_training"))
        fit.at("train_end", Order.FIRST, self._announce_failure)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the model's buffers, as long as they differ from rank 0's in the checkpoint."""
        model = get_model(self.learn.model)
        saved = model.state_dict() if self.fit.in_epoch and not leads_group() else {}
        return {name: value.detach() for name, value in model.named_buffers() if name in saved}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the `state` that `state_dict` returned."""
        for name, value in state.items():
            get_model(self.learn.model).get_buffer(name).detach().copy_(value)

    def _announce_failure(self) -> None:
        if isinstance(self.fit.error, Exception):  # an `on_train_end` may wait for all ranks
            announce_failure(self.fit.error)

    def _share(self, *flags: str) -> None:
        """Give all ranks each of fastai's `flags` that any has set, and all their requests."""
        fit = self.fit
        raised = {flag for flag in flags if fit.state[flag]}
        wishes = set().union(*exchange(raised | fit.requests))
        fit.state.update({flag: flag in wishes for flag in flags})
        fit.requests = wishes - set(flags)

    def _start_epoch(self) -> None:
        self._losses: list[tuple[float, int]] = []
        self._validates = False
        if not len(self.learn.data.train_dl):  # an earlier start left only the validation
            self._share("skip_validate")
            self._finish_training()

    def _finish_batch(self) -> None:
        state = self.fit.state
        if state["train"]:
            self._share("stop_epoch", "stop_training", "skip_validate")
        else:
            self._losses.append((float(state["last_loss"]), len(first_el(state["last_target"]))))

    def _finish_training_if_due(self) -> None:
        if self.fit.state["train"] and (self.fit.state["stop_epoch"] or self.fit.is_last_batch):
            self._finish_training()

    def _finish_training(self) -> None:
        state, data = self.fit.state, self.learn.data
        averaged = self.fit.average.statistics if self.fit.average else []
        for buffer in (*self.learn.model.buffers(), *averaged):
            dist.broadcast(buffer, 0)  # validate the very model that rank 0 saves
        self._validates = not (state["skip_validate"] or data.empty_val)
        if self._validates and len(data.valid_dl) <= group_rank():
            state["skip_validate"] = True  # fastai can't average an empty shard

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
        self.fit.state.update(last_metrics=[mean], skip_validate=False)
