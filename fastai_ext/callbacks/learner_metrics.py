"""The base of the callbacks that add columns to a fit's table."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

from fastai.basic_train import Learner, LearnerCallback
from fastai.core import camel2snake

from fastai_ext.errors import InputError
from fastai_ext.loop.fit import Kind, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.history import added_columns
from fastai_ext.loop.order import Order

__all__ = ["LearnerMetrics"]

Hook = Callable[..., Any]


class LearnerMetrics(FitCallback, LearnerCallback):
    """The base class of callbacks that add columns to every epoch's row.

    A subclass defines `_reset`, which runs as each epoch starts, `on_batch_end`, and an
    `on_epoch_end` that returns `add_metrics(last_metrics, values)`. Under torchrun, pass its sums
    through `all_reduce_sum` before dividing them.

    Args:
        learn: The Learner.
        metrics_names: The name of each column.

    Attributes:
        higher_is_better: The direction for `mode="auto"`: one flag, or a dict by column.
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
        trains, stated = current_kind(kwargs).trains, self.higher_is_better
        if trains and stated is not None:
            if not isinstance(stated, Mapping):
                stated = dict.fromkeys(self.metric_names, stated)
            # On the Recorder, where fastai's trackers can find it too.
            vars(self.learn.recorder).setdefault("higher_is_better", {}).update(stated)
        # The Recorder starts its header from this very list, after the names of `metrics=`.
        names = kwargs.get("metrics_names", [])
        if any(metric is self for metric in kwargs.get("metrics") or ()):
            index = names.index(camel2snake(type(self).__name__))
            names[index : index + 1] = self.metric_names
            self._values_before = 1 + index
        elif trains:
            added = added_columns(self.learn.recorder)
            self._values_before = 1 + len(names) + len(added)
            # `add_metric_names` would change a list that belongs to another callback.
            self.learn.recorder._added_met_names = [*added, *self.metric_names]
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
        if current_kind(state) is Kind.PREDICTION:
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
        self._holds_other_sums = not current_kind(state).trains
        count = len((update or {}).get("last_metrics", before)) - len(before)
        if count != len(self.metric_names):
            raise InputError(
                f"{type(self).__name__} added {count} value(s) for {self.metric_names}. Its "
                "on_epoch_end must return add_metrics(last_metrics, values), with one for each."
            )
        return update

    return on_epoch_end
