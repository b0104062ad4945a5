"""Callbacks that end a fit before its last epoch."""

import math
from typing import Any

import torch
from fastai.basic_train import Learner, LearnerCallback
from fastai.callback import Callback
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastai_ext.base.targets import first_target
from fastai_ext.compat.connections import loss_layers, running_learner
from fastai_ext.errors import InputError, NonFiniteError
from fastai_ext.loop.fit import current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.history import Mode, Monitor, say
from fastai_ext.loop.order import Order

__all__ = ["EarlyStopping", "FiniteLossGuard"]


class EarlyStopping(FitCallback, LearnerCallback):
    """End the fit once a column has stopped improving.

    Args:
        learn: The Learner.
        monitor: The column to watch. Case and punctuation may differ.
        patience: How many epochs without an improvement end the fit. Those without a value, as
            when validation is skipped, don't count.
        min_delta: The margin by which a value must beat the best so far.
        mode: "min" or "max". "auto" asks the metric, or else goes by the column's name.
    """

    _order = Order.STOPPING

    def __init__(
        self,
        learn: Learner,
        monitor: str = "valid_loss",
        *,
        patience: int = 5,
        min_delta: float = 0.0,
        mode: Mode = "auto",
    ) -> None:
        if patience < 1:
            raise InputError(f"patience must be 1 epoch or more, not {patience}.")
        super().__init__(learn)
        self.monitor, self.patience, self.min_delta, self.mode = monitor, patience, min_delta, mode
        self.exclude.append("_watched")

    def on_train_begin(self, **kwargs: Any) -> None:
        if current_kind(kwargs).trains:
            self._watched = Monitor(self.monitor, self.mode, current_fit().history, self.learn)

    def on_epoch_end(self, **kwargs: Any) -> dict[str, bool] | None:
        if not current_kind(kwargs).trains:
            return None
        history, watched = current_fit().history, self._watched  # so resuming needs no more state
        scored = [row for row in history.rows if watched.value(row) is not None]
        rows = [row for row in scored if row[0] >= history.patience_from and watched.counts(row[0])]
        best = watched.best_row(rows, self.min_delta)
        waited = sum(row[0] > best[0] for row in rows) if best else 0
        if waited < self.patience:
            return None
        say(f"Stopping early: {watched.name} hasn't improved for {waited} epoch(s).")
        return {"stop_training": True}


class FiniteLossGuard(Callback):
    """Raise on a loss that is NaN, infinite or meaningless. Only BCE adds a wait for a GPU."""

    _order = Order.GUARD

    def on_epoch_begin(self, **kwargs: Any) -> None:
        self._validated = 0

    def on_batch_begin(self, last_target: Any, **state: Any) -> None:
        learn, target = running_learner(), first_target(last_target)
        is_bce = learn and isinstance(loss_layers(learn.loss_func)[-1], nn.BCEWithLogitsLoss)
        if is_bce and ((target < 0) | (target > 1)).any():  # torch would learn it without a word
            raise InputError(
                "A target has a value outside 0 to 1, such as an ignore label, which a BCE loss "
                "would learn. Use fastai_ext.CrossEntropyLoss(), which takes one channel too."
            )

    def on_backward_begin(self, smooth_loss: Tensor, num_batch: int, **state: Any) -> None:
        self._check(smooth_loss, "training", num_batch, state)

    def on_batch_end(self, last_loss: Tensor, train: bool, **state: Any) -> None:
        if not train:
            self._check(last_loss, "validation", self._validated, state)
            self._validated += 1

    @staticmethod
    def _check(loss: Tensor, phase: str, batch: int, state: dict[str, Any]) -> None:
        if math.isfinite(value := float(loss)):
            return
        remedy = (
            "Lower lr or set clip. If a batch can have every pixel ignored, use "
            "fastai_ext.CrossEntropyLoss: torch's gives NaN for it."
        )
        for part in ("target", "input"):
            tensors = filter(torch.is_tensor, tree_leaves(state[f"last_{part}"]))
            if not all(tensor.isfinite().all() for tensor in tensors):
                remedy = (
                    f"The batch's {part} holds a NaN or an infinity. Remove that sample, or "
                    "replace such values in the data set, as torch.nan_to_num does."
                )
        raise NonFiniteError(
            f"The {phase} loss is {value} in epoch {state['epoch']}, batch {batch}. That epoch "
            f"was not saved. {remedy}"
        )
