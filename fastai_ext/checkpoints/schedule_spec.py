"""A learning-rate schedule as plain values, which a later release can still compare."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

__all__ = ["FASTAI_ONE_CYCLE", "FLAT", "FUNCTION", "ScheduleSpec"]

FLAT, FUNCTION, FASTAI_ONE_CYCLE = "flat", "a function", "fit_one_cycle"
# Public names, which never change.
_CALL = re.compile(rf"(OneCycle|Flat|FlatCosine|Polynomial|{FASTAI_ONE_CYCLE})\((.*)\)")
_ARGUMENT = re.compile(r"(\w+)=(.*?)(?=, \w+=|$)")
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d[\d.]*(?:e[-+]?\d+)?|inf)")


@dataclass(frozen=True)
class ScheduleSpec:
    """A schedule's name, and its arguments as lists of numbers."""

    name: str
    arguments: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def from_arguments(cls, name: str, arguments: dict[str, Any]) -> "ScheduleSpec":
        """Describe a schedule whose arguments are numbers, or sequences of them."""
        numbers = {
            key: np.hstack([*np.ravel(np.asarray(value, object)), []]).astype(float)
            for key, value in arguments.items()
        }
        # Seven digits, so that a float32 equals the number that it was typed as.
        return cls(name, {key: [float(f"{x:.7g}") for x in xs] for key, xs in numbers.items()})

    @classmethod
    def from_text(cls, text: str) -> "ScheduleSpec":
        """Describe a schedule by its `str`, which is all that format 1 or a user's class offers."""
        if not (call := _CALL.fullmatch(text)):
            return cls(text)
        arguments = _ARGUMENT.findall(call[2])
        return cls.from_arguments(
            call[1], {key: _NUMBER.findall(value) for key, value in arguments}
        )

    def limited_to(self, other: "ScheduleSpec") -> "ScheduleSpec":
        """Leave out the arguments that a schedule has gained since `other` was saved."""
        if other.name != self.name:
            return self
        kept = {key: value for key, value in self.arguments.items() if key in other.arguments}
        return ScheduleSpec(self.name, kept)

    def __str__(self) -> str:
        shown = [
            f"{key}={xs[0] if len(xs) == 1 else tuple(xs)}" for key, xs in self.arguments.items()
        ]
        return f"{self.name}({', '.join(shown)})" if shown else self.name
