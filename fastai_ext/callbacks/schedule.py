"""Callbacks that follow a plan over the steps or the epochs of a fit."""

import math
from collections.abc import Callable
from typing import Any

from fastai.basic_train import Learner, LearnerCallback
from fastai.callback import Callback

from fastai_ext.callbacks.gradients import GradientAccumulation
from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.running import RunningFit, is_fit, is_prediction
from fastai_ext.errors import InputError
from fastai_ext.schedules import Schedule

__all__ = ["ScheduleLR", "ValidateEvery"]


class ScheduleLR(LearnerCallback):
    """Scale the rates that `fit` was given by `schedule(step, total)`, before every step."""

    _order = Order.SCHEDULE

    def __init__(self, learn: Learner, schedule: Callable[[int, int], float]) -> None:
        super().__init__(learn)
        self.schedule = schedule

    def on_train_begin(self, **kwargs: Any) -> None:
        if is_fit(kwargs):
            self.peaks = [float(rate) for rate in self.learn.opt._lr]
            accumulation = RunningFit.current().find(GradientAccumulation)
            self.batches_per_step = accumulation.n_batches if accumulation else 1

    def on_batch_begin(self, train: bool, epoch: int, num_batch: int, **kwargs: Any) -> None:
        if not train or is_prediction(kwargs):
            return
        # The position follows from the epoch and the batch, so there is no state to resume.
        per_epoch = math.ceil(len(self.learn.data.train_dl) / self.batches_per_step)
        step = epoch * per_epoch + num_batch // self.batches_per_step
        total = kwargs["n_epochs"] * per_epoch
        self.learn.opt.lr = [peak * self.schedule(step, total) for peak in self.peaks]
        momentum = (
            self.schedule.momentum(step, total) if isinstance(self.schedule, Schedule) else None
        )
        if momentum is not None:
            self.learn.opt.mom = momentum


class ValidateEvery(Callback):
    """Validate only after every `n_epochs` epochs, and after the last."""

    def __init__(self, n_epochs: int) -> None:
        if n_epochs < 1:
            raise InputError(f"validate_every must be 1 or more, not {n_epochs}.")
        self.n_epochs = n_epochs

    def on_epoch_begin(self, epoch: int, n_epochs: int, **kwargs: Any) -> dict[str, bool]:
        return {"skip_validate": (epoch + 1) % self.n_epochs != 0 and epoch + 1 < n_epochs}
