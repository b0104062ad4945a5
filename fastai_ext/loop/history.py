"""The table of a fit, at full precision."""

from time import perf_counter
from typing import Any, Literal

from fastai.basic_train import Recorder

from fastai_ext.loop.columns import added_columns
from fastai_ext.metrics.direction import guess_higher_is_better, stated_direction

__all__ = ["History"]


class History:
    """A row for each epoch, with a number or None for each of `columns`."""

    def __init__(self, columns: list[str], recorder: Recorder, metrics: Any) -> None:
        self.columns = columns
        self.shared_names = {name for name in columns if recorder.names.count(name) > 1}
        self.rows: list[list[Any]] = []
        self._recorder, self._metrics, self._guessed = recorder, metrics, set[str]()
        # valid_loss and `metrics=`: all but epoch, train_loss, time and the callbacks' columns
        self._n_validation_values = len(columns) - 3 - len(added_columns(recorder))

    def direction(self, column: str) -> Literal["min", "max"]:
        """Return the direction in which a column improves. Say so once if that is a guess."""
        higher = stated_direction(column, self._recorder, self._metrics)
        if higher is None:
            higher = guess_higher_is_better(column)
            if column not in self._guessed:
                self._guessed.add(column)
                way, other = ("Maximising", "min") if higher else ("Minimising", "max")
                print(f"{way} {column}, going by its name. If that is wrong, pass mode={other!r}.")
        return "max" if higher else "min"

    def start_clock(self) -> None:
        """Begin to time an epoch."""
        self.set_clock(0)

    def set_clock(self, seconds: float) -> None:
        """Go on timing an epoch from `seconds`."""
        self._started = perf_counter() - seconds

    @property
    def clock(self) -> float:
        """The seconds that this epoch has taken so far."""
        return perf_counter() - self._started

    def pad(self, state: dict[str, Any]) -> None:
        """Fill in for an epoch without validation, where the later values would shift left."""
        if state["last_metrics"][0] is None:
            state["last_metrics"] = [None] * self._n_validation_values

    def add_row(self, state: dict[str, Any]) -> None:
        """Add the row that the Recorder has just printed."""
        reported = (state["smooth_loss"], *state["last_metrics"])
        values = [None if value is None else float(value) for value in reported]
        n_values = len(self.columns) - 2  # all but epoch and time
        values = (values + [None] * n_values)[:n_values]
        self.rows.append([state["epoch"], *values, self.clock])
