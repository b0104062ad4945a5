"""Watch one column of a fit's table."""

import math
import re
from typing import Any, Literal

from fastai.basic_train import Learner

from fastai_ext.errors import InputError
from fastai_ext.loop.history import History

__all__ = ["Mode", "Monitor"]

Mode = Literal["auto", "min", "max"]


def _normalised(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _find_column(name: str, columns: list[str]) -> int:
    """Return the index of `name`, or else of the column that differs in case or punctuation."""
    matches = [index for index, column in enumerate(columns) if column == name] or [
        index for index, column in enumerate(columns) if _normalised(column) == _normalised(name)
    ]
    if len(matches) != 1:
        raise InputError(
            f"monitor={name!r} names {len(matches) or 'none'} of the columns, and must name "
            f"one: {', '.join(columns[1:-1])}."
        )
    return matches[0]


class Monitor:
    """One column of a history, and the direction in which it improves."""

    def __init__(self, name: str, mode: Mode, history: History, learn: Learner) -> None:
        if mode not in ("auto", "min", "max"):
            raise InputError(f"mode must be 'auto', 'min' or 'max', not {mode!r}.")
        self.index = _find_column(name, history.columns)
        self.name = history.columns[self.index]
        if self.name in history.shared_names:
            raise InputError(
                f"monitor={name!r} is the name of several columns. Remove a metric that was added "
                "twice, or give each function a __name__ of its own."
            )
        if learn.data.empty_val and 2 <= self.index <= 2 + len(learn.metrics):
            raise InputError(f"There is no validation set, so no {self.name}. Monitor train_loss.")
        self.mode = history.direction(self.name) if mode == "auto" else mode

    def value(self, row: list[Any]) -> float | None:
        """Return the row's value, or None where it has none."""
        value = row[self.index]
        return None if value is None or math.isnan(value) else value

    def improves(self, value: float | None, best: float | None, margin: float = 0) -> bool:
        """Return whether `value` beats `best` by more than `margin`."""
        if value is None or best is None:
            return value is not None
        return (value - best if self.mode == "max" else best - value) > margin
