"""How often a run is saved within an epoch."""

import re
from numbers import Integral
from typing import NamedTuple

from fastai_ext.errors import InputError

__all__ = ["Interval", "checkpoint_interval"]

_SECONDS = {"s": 1, "min": 60, "h": 3600}
_DURATION = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]+)?) ?({'|'.join(_SECONDS)})")


class Interval(NamedTuple):
    """A number of optimizer steps, or of seconds. The other one is None."""

    steps: int | None = None
    seconds: float | None = None

    def is_over(self, step: int, seconds: float) -> bool:
        """Return whether to save after the run's `step`, from 1, `seconds` since the last save."""
        if self.steps is not None:
            return step % self.steps == 0
        return self.seconds is not None and seconds >= self.seconds


def checkpoint_interval(every: int | str | None) -> Interval | None:
    """Read a value of `checkpoint_every`.

    Args:
        every: A number of optimizer steps, a time such as "30s", "10min" or "1.5h", or None.

    Returns:
        The interval, or None for None.

    Raises:
        InputError: It is none of those.
    """
    if every is None:
        return None
    if isinstance(every, Integral) and not isinstance(every, bool) and int(every) >= 1:
        return Interval(steps=int(every))
    if isinstance(every, str) and (time := _DURATION.fullmatch(every)) and float(time[1]):
        return Interval(seconds=float(time[1]) * _SECONDS[time[2]])
    raise InputError(
        "checkpoint_every must be a number of steps from 1, or a time such as '30s', '10min' or "
        f"'1.5h', not {every!r}."
    )
