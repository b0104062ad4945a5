"""Callbacks that follow a plan over the steps or the epochs of a fit."""

import math
from collections.abc import Callable
from typing import Any

from fastai.basic_train import Learner, LearnerCallback
from fastai.callback import Callback

from fastai_ext.checkpoints.lengthening import rate_factor
from fastai_ext.errors import InputError
from fastai_ext.loop.fit import Fit, current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.loop.state_ids import stateless
from fastai_ext.schedules import Schedule

__all__ = ["ScheduleLR", "ValidateEvery"]


@stateless
class ScheduleLR(FitCallback, LearnerCallback):
    """Set the learning rates before every step, as a fraction of those that `fit` was given.

    Args:
        learn: The Learner.
        schedule: Returns that fraction for `(step, total)`, such as `Polynomial()`. Steps are
            those of the optimizer, counted from 0. `OneCycle` also sets the momentum.
    """

    _order = Order.SCHEDULE

    def __init__(self, learn: Learner, schedule: Callable[[int, int], float]) -> None:
        super().__init__(learn)
        self.schedule = schedule

    def _join(self, fit: Fit) -> None:
        fit.scheduler = fit.scheduler or self

    def on_train_begin(self, **kwargs: Any) -> None:
        if current_kind(kwargs).trains:
            self.peaks = [float(rate) for rate in self.learn.opt._lr]
            self.batches_per_step = current_fit().batches_per_step

    def on_batch_begin(self, train: bool, **kwargs: Any) -> None:
        if not (train and current_kind(kwargs).trains):
            return
        # The step follows from the position, so there is no state to resume.
        fit = current_fit()
        epoch, batch = fit.position
        per_epoch = math.ceil(len(self.learn.data.train_dl) / self.batches_per_step)
        step, total = epoch * per_epoch + batch // self.batches_per_step, fit.epochs * per_epoch
        factor = rate_factor(self.schedule, fit.lengthening, step, total)
        self.learn.opt.lr = [peak * factor for peak in self.peaks]
        fit.rate_factor = float(factor)
        if isinstance(self.schedule, Schedule):  # a user's plain function has no momentum
            momentum = self.schedule.momentum(step, total)
            if momentum is not None:
                self.learn.opt.mom = momentum


@stateless
class ValidateEvery(Callback):
    """Validate only after every `n_epochs` epochs, and after the last."""

    def __init__(self, n_epochs: int) -> None:
        if n_epochs < 1:
            raise InputError(f"validate_every must be 1 or more, not {n_epochs}.")
        self.n_epochs = n_epochs

    def on_epoch_begin(self, epoch: int, n_epochs: int, **kwargs: Any) -> dict[str, bool]:
        return {"skip_validate": (epoch + 1) % self.n_epochs != 0 and epoch + 1 < n_epochs}
