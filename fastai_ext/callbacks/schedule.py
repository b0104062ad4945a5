"""Callbacks that follow a plan over the steps or the epochs of a fit."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fastai.basic_train import Learner, LearnerCallback
from fastai.callback import Callback
from fastai.callbacks import GeneralScheduler, OneCycleScheduler

from fastai_ext.callbacks.rivals import refuse_a_second
from fastai_ext.errors import InputError
from fastai_ext.loop.fit import Fit, Kind, current_fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.schedules import Schedule

__all__ = ["ScheduleLR", "ValidateEvery"]


class ScheduleLR(FitCallback, LearnerCallback):
    """Set the learning rates before every step, as a fraction of those that `fit` was given.

    Where another callback lowers the rates, as `ReduceLROnPlateauCallback` does, the rest of the
    schedule is scaled by as much. A second schedule, which sets them from the start, is refused.

    Args:
        learn: The Learner.
        schedule: Returns that fraction for `(step, total)`, such as `Polynomial()`. Steps are
            those of the optimizer, counted from 0. `OneCycle` also sets the momentum.
    """

    _order = Order.SCHEDULE

    def __init__(self, learn: Learner, schedule: Callable[[int, int], float]) -> None:
        super().__init__(learn)
        self.schedule = schedule

    def _note_rates(self) -> None:
        self._optimizer, self._rates = self.learn.opt.opt, self._rates_now()

    def _rates_now(self) -> list[float]:
        # Until we set them, the optimizer that `unfreeze` makes has a slice for its rates.
        rates = [group["lr"] for group in self.learn.opt.opt.param_groups[::2]]
        return [0.0 if isinstance(rate, slice) else float(rate) for rate in rates]

    def begin_at(self, peaks: Sequence[float]) -> None:
        """Take these as the rates that the fit was given."""
        self.peaks = [float(rate) for rate in peaks]
        self._note_rates()

    def _follow_changes(self, fit: Fit) -> None:
        rates = self._rates_now()
        if self._optimizer is not self.learn.opt.opt or rates == self._rates:
            return  # `unfreeze` makes a new optimizer, at default rates
        if fit.position <= (0, 1):
            raise InputError(
                "ScheduleLR and a callback of yours both set the learning rate. Remove one; "
                "fit_and_log adds its own unless no_one_cycle=True."
            )
        self.peaks = [
            min(peak * (now / then), max(peak, now)) if then else peak  # never above both
            for peak, then, now in zip(self.peaks, self._rates, rates, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """Return the peak rates, which other callbacks may have scaled, and the last ones."""
        is_same = self._optimizer is self.learn.opt.opt
        return {"peaks": self.peaks, "rates": self._rates if is_same else self._rates_now()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""
        self._note_rates()
        self.peaks, self._rates = state["peaks"], state.get("rates", self._rates)

    def on_train_begin(self, **kwargs: Any) -> None:
        if (fit := current_fit()).kind is not Kind.FIT:  # `lr_find` sets the rates itself
            return
        stock, remedy = (OneCycleScheduler, GeneralScheduler), "unless no_one_cycle=True"
        refuse_a_second(self, "learning rate", *stock, remedy=remedy)
        fit.rates.schedule = self.schedule
        self.begin_at(self.learn.opt._lr)
        fit.at(
            "batch_begin", Order.LAST, lambda: self._note_rates() if fit.state["train"] else None
        )
        fit.on_end(delattr, self, "_optimizer")

    def on_batch_begin(self, train: bool, **kwargs: Any) -> None:
        if not train or (fit := current_fit()).kind is not Kind.FIT:
            return
        self._follow_changes(fit)
        epoch, batch = fit.position
        per_epoch = math.ceil(len(self.learn.data.train_dl) / fit.batches_per_step)
        step, total = epoch * per_epoch + batch // fit.batches_per_step, fit.epochs * per_epoch
        fit.rates.schedule = self.schedule  # a callback may have replaced it
        factor = fit.rates.at(step, total)
        self.learn.opt.lr = [peak * factor for peak in self.peaks]
        fit.rates.factor = float(factor)
        if isinstance(self.schedule, Schedule):  # a user's plain function has no momentum
            momentum = self.schedule.momentum(step, total)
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
