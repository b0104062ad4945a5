"""The base of the callbacks that add columns to a fit's table."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

from fastai.basic_train import Learner, LearnerCallback
from fastai.core import camel2snake

from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.running import is_fit, is_prediction
from fastai_ext.errors import InputError

__all__ = ["LearnerMetrics"]

Hook = Callable[..., Any]


class LearnerMetrics(LearnerCallback):
    """Add the columns `metrics_names` to every epoch's row.

    A subclass defines `_reset`, which runs as each epoch starts, `on_batch_end`, and an
    `on_epoch_end` that returns `add_metrics(last_metrics, values)`. Under torchrun, pass its sums
    through `all_reduce_sum` before dividing them.

    `higher_is_better` tells `mode="auto"` the columns' direction: one flag, or a dict by column.
    """

    higher_is_better: bool | Mapping[str, bool] | None = None
    _order = Order.COLUMNS
    _values_before = 0
    _holds_other_sums = False  # those of a `learn.validate` in the middle of an epoch

    def __init__(self, learn: Learner, metrics_names: str | Sequence[str]) -> None:
        super().__init__(learn)
        self.metric_names = [metrics_names] if isinstance(metrics_names, str) else [*metrics_names]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.on_batch_end = _not_in_prediction(cls.on_batch_end)
        cls.on_epoch_end = _aligned(cls.on_epoch_end)

    def _reset(self) -> None:
        """Clear the sums of the last epoch."""

    def on_train_begin(self, **kwargs: Any) -> None:
        if is_fit(kwargs) and (stated := self.higher_is_better) is not None:
            own = (
                stated if isinstance(stated, Mapping) else dict.fromkeys(self.metric_names, stated)
            )
            vars(self.learn.recorder).setdefault("higher_is_better", {}).update(own)
        # The Recorder starts its header from this very list, after the names of `metrics=`.
        names = kwargs.get("metrics_names", [])
        if any(metric is self for metric in kwargs.get("metrics") or ()):
            place = names.index(camel2snake(type(self).__name__))
            names[place : place + 1] = self.metric_names
            self._values_before = 1 + place
        elif is_fit(kwargs):
            recorder = self.learn.recorder
            added = vars(recorder).get("_added_met_names", [])
            self._values_before = 1 + len(names) + len(added)
            # A new list: the one that is there may belong to another callback.
            recorder._added_met_names = [*added, *self.metric_names]
        else:
            self._values_before = 0

    def on_epoch_begin(self, **kwargs: Any) -> None:
        self._holds_other_sums = False
        self._reset()

    def get_state(self, minimal: bool = True) -> dict[str, Any]:
        # `load_learner` looks the constructor's arguments up by name.
        return {"metrics_names": self.metric_names, **super().get_state(minimal)}


def _not_in_prediction(hook: Hook) -> Hook:
    @wraps(hook)
    def on_batch_end(self: LearnerMetrics, *args: Any, **state: Any) -> Any:
        if is_prediction(state):
            return None
        if self._holds_other_sums:
            LearnerMetrics.on_epoch_begin(self)
        return hook(self, *args, **state)

    return on_batch_end


def _aligned(hook: Hook) -> Hook:
    """Keep a subclass's values under its own names, which fastai matches by position alone."""

    @wraps(hook)
    def on_epoch_end(self: LearnerMetrics, *args: Any, **state: Any) -> Any:
        if type(self).on_epoch_end is not on_epoch_end or "last_metrics" not in state:
            return hook(self, *args, **state)  # reached through `super()`
        # Without validation, fastai leaves out the values of `metrics=`, but not their names.
        before = list(state["last_metrics"] or [])
        before += [None] * (self._values_before - len(before))
        update = hook(self, *args, **{**state, "last_metrics": list(before)})
        self._holds_other_sums = not is_fit(state)
        count = len((update or {}).get("last_metrics", before)) - len(before)
        if count != len(self.metric_names):
            raise InputError(
                f"{type(self).__name__} added {count} value(s) for {self.metric_names}. Its "
                "on_epoch_end must return add_metrics(last_metrics, values), with one for each."
            )
        return update

    return on_epoch_end
