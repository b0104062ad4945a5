"""Columns that say where an epoch's time went."""

from time import perf_counter
from typing import Any, Literal

from fastai.basic_train import Learner
from fastai.core import first_el
from fastai.torch_core import add_metrics

from fastai_ext.base.distributed import all_reduce_sum
from fastai_ext.callbacks.learner_metrics import LearnerMetrics
from fastai_ext.errors import InputError
from fastai_ext.loop.fit import Fit, current_fit, current_kind
from fastai_ext.loop.order import Order

__all__ = ["DataTime", "ImagesPerSecond"]

_COLUMNS = {"min": "data_time", "s": "data_time_s"}


class DataTime(LearnerMetrics):
    """Add a column: how long an epoch waited for its training and validation batches.

    The time that callbacks take is left out.

    Args:
        learn: The Learner.
        unit: "min" adds `data_time`, in minutes, and "s" adds `data_time_s`, in seconds.
    """

    higher_is_better = False
    _epoch_sums = ("seconds",)

    def __init__(self, learn: Learner, *, unit: Literal["min", "s"] = "min") -> None:
        if unit not in _COLUMNS:
            raise InputError(f"unit must be 'min' or 's', not {unit!r}.")
        super().__init__(learn, _COLUMNS[unit])
        self.unit, self.seconds, self._since = unit, 0.0, 0.0

    def _reset(self) -> None:
        self.seconds = 0.0

    def on_train_begin(self, **kwargs: Any) -> None:
        super().on_train_begin(**kwargs)
        fit = current_fit()
        fit.at("epoch_begin", Order.LAST, self._start)
        fit.at("batch_end", Order.LAST, self._start)
        fit.at("batch_begin", Order.FIRST, self._stop)

    def _start(self) -> None:
        self._since = perf_counter()

    def _stop(self) -> None:
        self.seconds += perf_counter() - self._since

    def on_epoch_end(self, last_metrics: list, **kwargs: Any) -> dict[str, Any]:
        return add_metrics(last_metrics, self.seconds / (60 if self.unit == "min" else 1))


class ImagesPerSecond(LearnerMetrics):
    """Add `images_per_s`: the speed of an epoch's training, over all ranks, waiting included.

    Args:
        learn: The Learner.
    """

    higher_is_better = True
    _epoch_sums = ("images", "seconds", "rate")

    def __init__(self, learn: Learner) -> None:
        super().__init__(learn, "images_per_s")

    def _join(self, fit: Fit) -> None:
        fit.at("epoch_begin", Order.LAST, self._start_clock)  # once a resumed epoch has its sums

    def _start_clock(self) -> None:
        self._start = perf_counter() - self.seconds

    def _reset(self) -> None:
        self.images, self.seconds, self.rate = 0, 0.0, 0.0
        self._start_clock()

    def on_batch_end(self, last_input: Any, train: bool, **kwargs: Any) -> None:
        if train:
            self.images += len(first_el(last_input))
            self.seconds = perf_counter() - self._start
            self.rate = self.images / self.seconds

    def on_epoch_end(self, last_metrics: list, **kwargs: Any) -> dict[str, Any]:
        return add_metrics(
            last_metrics, all_reduce_sum(self.rate) if current_kind(kwargs).trains else self.rate
        )
