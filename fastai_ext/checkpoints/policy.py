"""How often a run is saved, which checkpoints are kept, and what may change as it continues."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import Flag, auto
from numbers import Integral
from typing import Any, NamedTuple

from fastai_ext.base.durations import seconds_in
from fastai_ext.errors import InputError

__all__ = [
    "Change",
    "Interval",
    "Keep",
    "MayChange",
    "checkpoint_interval",
    "kept_epochs",
    "refused",
]

Keep = int | str
_ALWAYS_KEPT = 2  # the newest checkpoint, and one to fall back on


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
    if isinstance(every, str) and every[-1:].isalpha():  # a bare number would be steps
        with suppress(InputError):
            return Interval(seconds=seconds_in(every))
    raise InputError(
        "checkpoint_every must be a number of steps from 1, or a time such as '30s', '10min' or "
        f"'1.5h', not {every!r}."
    )


def kept_epochs(keep: Keep, epochs: Collection[int]) -> set[int]:
    """Return the `epochs` to keep: the last N, "every:N", "powers_of_two" or "all".

    "every:N" and "powers_of_two" count finished epochs, so "every:5" keeps epochs 4, 9 and so on.
    """
    if type(keep) is int and keep >= 1:
        return set(sorted(epochs)[-keep:])
    newest = set(sorted(epochs)[-_ALWAYS_KEPT:])
    if keep == "all":
        return set(epochs)
    if keep == "powers_of_two":
        return newest | {epoch for epoch in epochs if (epoch + 1).bit_count() == 1}
    if every := re.fullmatch(r"every:([1-9]\d*)", str(keep)):
        return newest | {epoch for epoch in epochs if (epoch + 1) % int(every[1]) == 0}
    raise InputError(
        f"keep must be a number from 1, 'every:N', 'powers_of_two' or 'all', not {keep!r}."
    )


class MayChange(Flag):
    """When a setting may differ from the one with which its run began."""

    NEVER = 0
    ALWAYS = auto()  # it decides how fast the run goes or what it leaves, not what it learns
    WHEN_LENGTHENED = auto()
    WITH_PROCESSES = auto()  # when the number of processes changes
    WITH_DATA = auto()  # when samples were added or removed


class Change(NamedTuple):
    """A setting's saved value and its present one. `name` is for messages."""

    name: str
    before: Any
    now: Any
    may_change: MayChange = MayChange.NEVER


def refused(
    settings: Iterable[Change],
    *,
    lengthened: bool = False,
    other_processes: bool = False,
    other_data: bool = False,
) -> list[Change]:
    """Return the settings that differ, and must not."""
    allowed = MayChange.ALWAYS
    if lengthened:
        allowed |= MayChange.WHEN_LENGTHENED
    if other_processes:
        allowed |= MayChange.WITH_PROCESSES
    if other_data:
        allowed |= MayChange.WITH_DATA
    return [
        setting
        for setting in settings
        if setting.before != setting.now and not setting.may_change & allowed
    ]
