"""What may change when a run continues, for `fit_and_log` and the command alike."""

from collections.abc import Iterable
from enum import Flag, auto
from typing import Any, NamedTuple

__all__ = ["Change", "MayChange", "refused"]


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
