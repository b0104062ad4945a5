"""The table of a fit at full precision, the column that is watched, and the lines beside it."""

import math
import re
import sys
from time import perf_counter
from typing import Any, Literal

from fastai.basic_train import Learner, Recorder

from fastai_ext.checkpoints.table import distinct_columns
from fastai_ext.errors import InputError, printable
from fastai_ext.metrics.direction import guess_higher_is_better, stated_direction

__all__ = ["History", "Mode", "Monitor", "added_columns", "say"]

Mode = Literal["auto", "min", "max"]
Row = list[Any]


def say(line: str, *, interrupts: bool = False) -> None:
    """Print a line about a fit beside fastai's table. One that `interrupts` it goes to stderr."""
    start, stream = ("\n", sys.stderr) if interrupts else ("", sys.stdout)
    print(start + printable(line), file=stream, flush=True)


def added_columns(recorder: Recorder) -> list[str]:
    """Return the columns that callbacks have added, which follow those of `metrics=`."""
    return vars(recorder).get("_added_met_names", [])


class _Blank:
    """A value that fastai's Recorder prints as an empty cell."""

    def __format__(self, spec: str) -> str:
        return ""


def _is_gap(value: Any) -> bool:
    return value is None or math.isnan(value)


class History:
    """A row for each epoch, with a number or None for each of `columns`. The last is "time"."""

    def __init__(self, recorder: Recorder, metrics: Any) -> None:
        names = recorder.names[: -1 if recorder.add_time else None]
        self.columns = distinct_columns([*names, "time"])
        self.rows: list[Row] = []
        self.patience_from = 0  # the first epoch that counts for early stopping
        self.scores_from = 0  # the first epoch that was validated on the present data
        self._recorder, self._metrics, self._guessed = recorder, metrics, set[str]()

    def index(self, name: str) -> int:
        """Return the place of the column `name`, whose case and punctuation may differ."""
        loose = [re.sub(r"[\W_]", "", text.casefold()) for text in (name, *self.columns)]
        matches = [column for column in self.columns if column == name] or [
            column for column, text in zip(self.columns, loose[1:], strict=True) if text == loose[0]
        ]
        if len(matches) != 1:
            raise InputError(
                f"monitor={name!r} names {len(matches) or 'none'} of the columns, and must name "
                f"one: {', '.join(self.columns[1:-1])}."
            )
        if self._recorder.names.count(matches[0]) > 1:
            raise InputError(
                f"monitor={name!r} is the name of several columns. Remove a metric that was added "
                "twice, or give each function a __name__ of its own."
            )
        return self.columns.index(matches[0])

    def direction(self, column: str) -> Literal["min", "max"]:
        """Return the direction in which a column improves. Say so once if that is a guess."""
        higher = stated_direction(column, self._recorder, self._metrics)
        if higher is None:
            higher = guess_higher_is_better(column)
            if column not in self._guessed:
                self._guessed.add(column)
                way, other = ("Maximising", "min") if higher else ("Minimising", "max")
                say(f"{way} {column}, going by its name. If that is wrong, pass mode={other!r}.")
        return "max" if higher else "min"

    def set_clock(self, seconds: float = 0) -> None:
        """Time an epoch from `seconds` on."""
        self._started = perf_counter() - seconds

    @property
    def clock(self) -> float:
        """The seconds that this epoch has taken so far."""
        return perf_counter() - self._started

    def pad(self, state: dict[str, Any]) -> None:
        """Fill in for an epoch without validation, where the later values would shift left."""
        self._is_validated = state["last_metrics"][0] is not None
        if not self._is_validated:
            others = 3 + len(added_columns(self._recorder))  # with epoch, train_loss and time
            state["last_metrics"] = [None] * (len(self.columns) - others)

    def blank_next_row(self) -> None:
        """Have the Recorder print empty cells for an epoch without validation, and not #na#."""
        recorder, own = self._recorder, vars(self._recorder).get("format_stats")

        def once(stats: list[Any]) -> None:
            del recorder.format_stats
            recorder.format_stats([_Blank() if _is_gap(value) else value for value in stats])

        if not self._is_validated and own is None:
            recorder.format_stats = once

    def add_row(self, state: dict[str, Any]) -> None:
        """Add the row that the Recorder has just printed."""
        reported = (state["smooth_loss"], *state["last_metrics"])
        values = [None if value is None else float(value) for value in reported]
        if not self._is_validated:
            values = [None if _is_gap(value) else value for value in values]
        n_values = len(self.columns) - 2  # all but epoch and time
        values = (values + [None] * n_values)[:n_values]
        self.rows.append([state["epoch"], *values, self.clock])

    def state_dict(self) -> dict[str, Any]:
        """Return all but the rows, which a checkpoint keeps where readers need no fit for them."""
        return {"patience_from": self.patience_from, "scores_from": self.scores_from}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""
        self.patience_from = state["patience_from"]
        self.scores_from = state.get("scores_from", 0)


class Monitor:
    """One column of a history, and the direction in which it improves."""

    def __init__(self, name: str, mode: Mode, history: History, learn: Learner) -> None:
        if mode not in ("auto", "min", "max"):
            raise InputError(f"mode must be 'auto', 'min' or 'max', not {mode!r}.")
        self._history, self.index = history, history.index(name)
        self.name = history.columns[self.index]
        if learn.data.empty_val and 2 <= self.index <= 2 + len(learn.metrics):
            raise InputError(f"There is no validation set, so no {self.name}. Monitor train_loss.")
        self.mode = history.direction(self.name) if mode == "auto" else mode

    def value(self, row: Row) -> float | None:
        """Return the row's value, or None where it has none."""
        value = row[self.index]
        return None if _is_gap(value) else value

    def counts(self, epoch: int | None) -> bool:
        """Return whether an epoch's value still counts. One on other validation data doesn't."""
        return epoch is not None and (
            self.name == "train_loss" or epoch >= self._history.scores_from
        )

    def improves(self, value: float | None, best: float | None, margin: float = 0) -> bool:
        """Return whether `value` beats `best` by more than `margin`."""
        if value is None or best is None:
            return value is not None
        return (value - best if self.mode == "max" else best - value) > margin

    def best_row(self, rows: list[Row], margin: float = 0) -> Row | None:
        """Return the last row that beat the best before it by more than `margin`."""
        best = None
        for row in rows:
            if self.improves(self.value(row), self.value(best) if best else None, margin):
                best = row
        return best
