"""End a fit before its last epoch."""

from typing import Any

from fastai.basic_train import Learner, LearnerCallback

from fastai_ext.errors import InputError
from fastai_ext.loop.fit import current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.history import Mode, Monitor, say
from fastai_ext.loop.order import Order

__all__ = ["EarlyStopping"]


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
