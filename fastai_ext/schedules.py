"""Learning-rate schedules, as functions of the step.

`schedule(step, total)` is the share of the peak rate to use at `step`, counted from 0, of `total`.
Every layer group is scaled alike, so the ratios between groups are kept.
"""

import math
from dataclasses import dataclass, fields

from fastai_ext.errors import InputError

__all__ = ["Flat", "FlatCosine", "OneCycle", "Polynomial", "Schedule"]


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) / 2 * (math.cos(math.pi * progress) + 1)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The base of the schedules. A subclass is a frozen dataclass that defines `__call__`."""

    def __call__(self, step: int, total: int) -> float:
        raise NotImplementedError

    def momentum(self, step: int, total: int) -> float | None:
        """Return the momentum at `step`, or None to leave the optimizer's own."""
        return None

    def __post_init__(self) -> None:
        for name in {"pct_start", "warmup", "hold", "floor"} & {it.name for it in fields(self)}:
            if not 0 <= (share := getattr(self, name)) <= 1:
                raise InputError(f"{name} is a share, from 0 to 1, and can't be {share}.")


@dataclass(frozen=True, kw_only=True)
class OneCycle(Schedule):
    """fastai's one-cycle: rise over `pct_start` of the steps, then fall. Momentum mirrors it."""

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
    """Stay at the peak rate, after a linear rise over the share `warmup` of the steps."""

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
    """After the warm-up, stay flat for the share `hold` of the rest, then fall to `floor`."""

    hold: float = 0.72
    floor: float = 0.0

    def _after_warmup(self, progress: float) -> float:
        if progress <= self.hold:
            return 1.0
        return _cosine(1.0, self.floor, (progress - self.hold) / (1 - self.hold))


@dataclass(frozen=True, kw_only=True)
class Polynomial(Flat):
    """After the warm-up, fall to `floor` as `(1 - progress) ** power`."""

    power: float = 0.9
    floor: float = 0.0

    def _after_warmup(self, progress: float) -> float:
        return self.floor + (1 - self.floor) * (1 - progress) ** self.power
