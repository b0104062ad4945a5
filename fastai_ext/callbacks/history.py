"""The table of a fit at full precision, and the watching of one of its columns."""

import math
import re
from time import perf_counter
from typing import Any, Literal

from fastai.basic_train import Learner, Recorder
from fastai.callback import Callback

from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.running import RunningFit
from fastai_ext.errors import InputError
from fastai_ext.metrics.direction import guess_higher_is_better, stated_direction

__all__ = ["History", "Mode", "Monitor"]

Mode = Literal["auto", "min", "max"]


class _Padding(Callback):
    """Without validation, fastai leaves out the values of `metrics=`, and the later ones shift."""

    _order = Order.FIRST

    def __init__(self, n_values: int) -> None:
        self.n_values = n_values

    def on_epoch_end(self, last_metrics: list, **kwargs: Any) -> dict[str, list] | None:
        return {"last_metrics": [None] * self.n_values} if last_metrics[0] is None else None


class History(Callback):
    """Collect a row for each epoch. The fit's other callbacks share one, through `of`."""

    _order = Order.HISTORY

    def __init__(self, recorder: Recorder, metrics: Any) -> None:
        self._recorder, self._metrics, self._guessed = recorder, metrics, set[str]()
        self.columns = [*recorder.names[: -1 if recorder.add_time else None], "time"]
        self.rows: list[list[Any]] = []

    @classmethod
    def of(cls, fit: RunningFit) -> "History":
        """Return the fit's history, adding it if there is none yet."""
        if (history := fit.find(cls)) is None:
            recorder = fit.find(Recorder)
            history = fit.add(cls(recorder, fit.handler.state_dict["metrics"]))
            added = vars(recorder).get("_added_met_names", [])
            fit.add(_Padding(len(history.columns) - len(added) - 3))  # epoch, train_loss, time
        return history

    def mode_of(self, column: str) -> Literal["min", "max"]:
        """Return the direction in which a column improves. Say so once if that is a guess."""
        higher = stated_direction(column, self._recorder, self._metrics)
        if higher is None:
            higher = guess_higher_is_better(column)
            if column not in self._guessed:
                self._guessed.add(column)
                way, other = ("Maximising", "min") if higher else ("Minimising", "max")
                print(f"{way} {column}, going by its name. If that is wrong, pass mode={other!r}.")
        return "max" if higher else "min"

    def on_epoch_begin(self, **kwargs: Any) -> None:
        self._start = perf_counter()

    def on_epoch_end(self, epoch: int, smooth_loss: Any, last_metrics: list, **kwargs: Any) -> None:
        values = [None if it is None else float(it) for it in (smooth_loss, *last_metrics)]
        room = len(self.columns) - 2
        values = (values + [None] * room)[:room]
        self.rows.append([epoch, *values, perf_counter() - self._start])


def _loosely(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


class Monitor:
    """One column of a history, and the direction in which it improves."""

    def __init__(self, name: str, mode: Mode, history: History, learn: Learner) -> None:
        if mode not in ("auto", "min", "max"):
            raise InputError(f"mode must be 'auto', 'min' or 'max', not {mode!r}.")
        columns = history.columns
        matches = [index for index, column in enumerate(columns) if column == name]
        matches = matches or [i for i, it in enumerate(columns) if _loosely(it) == _loosely(name)]
        if len(matches) != 1:
            raise InputError(
                f"monitor={name!r} names {len(matches) or 'none'} of the columns, and must name "
                f"one: {', '.join(columns[1:-1])}."
            )
        self.index, self.name = matches[0], columns[matches[0]]
        if learn.data.empty_val and 2 <= self.index <= 2 + len(learn.metrics):
            raise InputError(f"There is no validation set, so no {self.name}. Monitor train_loss.")
        self.mode = history.mode_of(self.name) if mode == "auto" else mode

    def value(self, row: list[Any]) -> float | None:
        """Return the row's value, or None where it has none."""
        value = row[self.index]
        return None if value is None or math.isnan(value) else value

    def improves(self, value: float | None, best: float | None, margin: float = 0) -> bool:
        """Return whether `value` beats `best` by more than `margin`."""
        if value is None or best is None:
            return value is not None
        return (value - best if self.mode == "max" else best - value) > margin
