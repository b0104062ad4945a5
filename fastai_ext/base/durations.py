"""Read and write lengths of time."""

import re

from fastai_ext.errors import InputError

__all__ = ["duration", "seconds_in"]

_UNITS = {"h": 3600, "m": 60, "s": 1}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]+)?"
_PART = rf"({_NUMBER}) ?(h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?) ?"


def seconds_in(time: float | str) -> float:
    """Read a number of seconds, or a time such as "90s", "10m", "1.5h" or "1h30min".

    Raises:
        InputError: It is neither, or it is 0.
    """
    text = str(time).strip().lower()
    text += "s" * bool(re.fullmatch(_NUMBER, text))
    parts = re.findall(_PART, text) if re.fullmatch(f"({_PART})+", text) else []
    if seconds := sum(float(number) * _UNITS[unit[0]] for number, unit in parts):
        return seconds
    raise InputError(f"{time!r} is no length of time. Write it as 90s, 10m or 1.5h.")


def duration(seconds: float) -> str:
    """Return a time as people round it, such as "40 s", "12 min" or "3.5 h"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
