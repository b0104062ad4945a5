"""Learning-rate schedules, as functions of the step.

`schedule(step, total)` is the fraction of the peak rate at `step` of `total`, counted from 0.
Every layer group is scaled alike, so the ratios between groups are kept.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from fastai_ext.errors import InputError

__all__ = ["Flat", "FlatCosine", "OneCycle", "Polynomial", "Restarted", "Schedule"]


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) / 2 * (math.cos(math.pi * progress) + 1)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The base of the schedules. A subclass is a frozen dataclass that defines `__call__`."""

    _FRACTIONS: ClassVar[tuple[str, ...]] = ()  # the fields that must be from 0 to 1

    def __call__(self, step: int, total: int) -> float:
        """Return the fraction of the peak learning rate to use.

        Args:
            step: The optimizer step, counted from 0.
            total: The number of steps in the whole run.
        """
        raise NotImplementedError

    def momentum(self, step: int, total: int) -> float | None:
        """Return the momentum to use, or None to leave the optimizer's own.

        Args:
            step: The optimizer step, counted from 0.
            total: The number of steps in the whole run.
        """
        return None

    def __post_init__(self) -> None:
        for name in self._FRACTIONS:
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise InputError(f"{name} must be a fraction from 0 to 1, not {value}.")


@dataclass(frozen=True, kw_only=True)
class OneCycle(Schedule):
    """fastai's one-cycle schedule: the rate rises and then falls, and momentum does the reverse.

    Args:
        pct_start: The fraction of the steps over which the rate rises.
        div_factor: The peak rate divided by the first rate.
        final_div: The peak rate divided by the rate that the fall ends at.
        moms: The momentum at both ends, and at the peak.

    Raises:
        InputError: `pct_start` isn't from 0 to 1.
    """

    _FRACTIONS = ("pct_start",)

    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div: float = 25e4
    moms: tuple[float, float] = (0.95, 0.85)

    def __call__(self, step: int, total: int) -> float:
        return self._arc(1 / self.div_factor, 1.0, 1 / self.final_div, step, total)

    def momentum(self, step: int, total: int) -> float:
        high, low = self.moms
        return self._arc(high, low, high, step, total)

    def _arc(self, start: float, middle: float, end: float, step: int, total: int) -> float:
        rising = int(total * self.pct_start)
        if step < max(rising, 1):
            return _cosine(start, middle, step / max(rising, 1))
        return _cosine(middle, end, (step - max(rising, 1)) / max(total - rising, 1))


@dataclass(frozen=True, kw_only=True)
class Flat(Schedule):
    """A constant learning rate, after an optional linear warm-up.

    Args:
        warmup: The fraction of the steps over which the rate rises to its peak.

    Raises:
        InputError: `warmup` isn't from 0 to 1.
    """

    _FRACTIONS: ClassVar[tuple[str, ...]] = ("warmup",)

    warmup: float = 0.0

    def __call__(self, step: int, total: int) -> float:
        rising = round(total * self.warmup)
        if step < rising:
            return (step + 1) / rising
        return self._after_warmup((step - rising) / max(total - rising, 1))

    def _after_warmup(self, progress: float) -> float:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class FlatCosine(Flat):
    """A learning rate that warms up, stays at its peak, and then falls along a cosine.

    Args:
        warmup: The fraction of the steps over which the rate rises to its peak.
        hold: The fraction of the remaining steps that stay at the peak.
        floor: The rate that the fall ends at, as a fraction of the peak.

    Raises:
        InputError: An argument isn't from 0 to 1.
    """

    _FRACTIONS = ("warmup", "hold", "floor")

    hold: float = 0.72
    floor: float = 0.0

    def _after_warmup(self, progress: float) -> float:
        if progress <= self.hold:
            return 1.0
        return _cosine(1.0, self.floor, (progress - self.hold) / (1 - self.hold))


@dataclass(frozen=True, kw_only=True)
class Polynomial(Flat):
    """A learning rate that warms up, and then falls as `(1 - progress) ** power`.

    Args:
        warmup: The fraction of the steps over which the rate rises to its peak.
        power: The exponent. 1 gives a straight line.
        floor: The rate that the fall ends at, as a fraction of the peak.

    Raises:
        InputError: `warmup` or `floor` isn't from 0 to 1.
    """

    _FRACTIONS = ("warmup", "floor")

    power: float = 0.9
    floor: float = 0.0

    def _after_warmup(self, progress: float) -> float:
        return self.floor + (1 - self.floor) * (1 - progress) ** self.power


@dataclass(frozen=True, kw_only=True)
class Restarted(Schedule):
    """A schedule that runs to its end by the step `at()`, and once more, times `peak`."""

    schedule: Callable[[int, int], float]
    at: Callable[[], int]
    peak: float

    def _place(self, step: int, total: int) -> tuple[int, int]:
        first = self.at()
        return (step, first) if step < first else (step - first, max(total - first, 1))

    def __call__(self, step: int, total: int) -> float:
        return self.schedule(*self._place(step, total)) * (
            self.peak if step >= self.at() > 0 else 1
        )

    def momentum(self, step: int, total: int) -> float | None:
        is_ours = isinstance(self.schedule, Schedule)
        return self.schedule.momentum(*self._place(step, total)) if is_ours else None  # type: ignore[attr-defined]

    def __str__(self) -> str:
        return f"twice {self.schedule if isinstance(self.schedule, Schedule) else 'a function'}"
