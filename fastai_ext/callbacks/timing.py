"""Columns that say where an epoch's time went."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, Literal

from fastai.basic_train import Learner
from fastai.callback import Callback
from fastai.core import first_el
from fastai.torch_core import add_metrics

from fastai_ext.callbacks.columns import LearnerMetrics
from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.running import RunningFit, is_fit
from fastai_ext.distributed import all_reduce_sum
from fastai_ext.errors import InputError

__all__ = ["DataTime", "ImagesPerSecond"]

_COLUMNS = {"min": "data_time", "s": "data_time_s"}


class _Trigger(Callback):
    """Call `action` at some events, at a place of its own in the order."""

    def __init__(self, order: Order, action: Callable[[], None], *events: str) -> None:
        self._order = order
        for event in events:
            setattr(self, event, lambda **state: action())


class DataTime(LearnerMetrics):
    """Add `data_time`: the minutes that an epoch waited for training and validation batches.

    With `unit="s"` the column is `data_time_s`, in seconds. Callbacks' time is left out.
    """

    higher_is_better = False

    def __init__(self, learn: Learner, *, unit: Literal["min", "s"] = "min") -> None:
        if unit not in _COLUMNS:
            raise InputError(f"unit must be 'min' or 's', not {unit!r}.")
        super().__init__(learn, _COLUMNS[unit])
        self.unit, self.seconds, self._since = unit, 0.0, 0.0

    def _reset(self) -> None:
        self.seconds = 0.0

    def on_train_begin(self, **kwargs: Any) -> None:
        super().on_train_begin(**kwargs)
        # The wait runs from after the last callback of one batch to before the first of the next.
        fit = RunningFit.current()
        fit.add(_Trigger(Order.LAST, self._start, "on_epoch_begin", "on_batch_end"))
        fit.add(_Trigger(Order.FIRST, self._stop, "on_batch_begin"))

    def _start(self) -> None:
        self._since = perf_counter()

    def _stop(self) -> None:
        self.seconds += perf_counter() - self._since

    def on_epoch_end(self, last_metrics: list, **kwargs: Any) -> dict[str, Any]:
        return add_metrics(last_metrics, self.seconds / (60 if self.unit == "min" else 1))


class ImagesPerSecond(LearnerMetrics):
    """Add `images_per_s`: the speed of an epoch's training, over all ranks, waiting included."""

    higher_is_better = True

    def __init__(self, learn: Learner) -> None:
        super().__init__(learn, "images_per_s")

    def _reset(self) -> None:
        self.images, self.rate, self._start = 0, 0.0, perf_counter()

    def on_batch_end(self, last_input: Any, train: bool, **kwargs: Any) -> None:
        if train:
            self.images += len(first_el(last_input))
            self.rate = self.images / (perf_counter() - self._start)

    def on_epoch_end(self, last_metrics: list, **kwargs: Any) -> dict[str, Any]:
        return add_metrics(last_metrics, all_reduce_sum(self.rate) if is_fit(kwargs) else self.rate)
