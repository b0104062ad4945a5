"""The learning rate of a run that was given more epochs than it began with."""

import math
from collections.abc import Callable
from typing import NamedTuple

__all__ = ["Lengthening", "plan_lengthening", "rate_factor"]

Factors = Callable[[int, int], float]
_RAMP = 0.25  # of the steps that are left
_LOWEST_TOP, _HIGHEST_TOP = 0.1, 0.5  # of the peak rate


class Lengthening(NamedTuple):
    """A straight ramp from the last rate, and then the rest of the longer schedule, scaled."""

    start: float  # as a fraction of the new length, which holds if an epoch's steps change
    first: float  # the factor at which the ramp begins
    scale: float  # of the schedule's height above its own end


def _ramp_end(done: int, total: int) -> int:
    return done - 1 + math.ceil((total - done) * _RAMP)


def rate_factor(schedule: Factors, lengthening: Lengthening | None, step: int, total: int) -> float:
    """Return the fraction of the peak rate at `step` of `total`."""
    if lengthening is None:
        return schedule(step, total)
    start, first, scale = lengthening
    done = round(start * total)
    ramp_end, end = _ramp_end(done, total), schedule(total - 1, total)
    scaled = end + scale * (schedule(max(step, ramp_end), total) - end)
    if step >= ramp_end:
        return scaled
    return first + (scaled - first) * max(step + 1 - done, 0) / max(ramp_end + 1 - done, 1)


def plan_lengthening(
    schedule: Factors, earlier: Lengthening | None, *, done: int, old_total: int, total: int
) -> Lengthening | None:
    """Plan the steps from `done` to `total`. None if the schedule doesn't depend on the length.

    The longer schedule alone could return to the peak, or stay next to zero. So its top is held
    within bounds, but may be as high as anything that the `earlier` plan still had ahead.
    """
    if earlier is None and all(
        schedule(step, total) == schedule(step, old_total) for step in range(old_total)
    ):
        return None
    ahead = [
        rate_factor(schedule, earlier, step, old_total)
        for step in range(max(done - 1, 0), old_total)
    ]
    end = schedule(total - 1, total)
    top = max(schedule(step, total) for step in range(_ramp_end(done, total), total))
    wanted = min(max(top, _LOWEST_TOP), max(_HIGHEST_TOP, *ahead))
    scale = max(wanted - end, 0) / (top - end) if top > end else 1
    return Lengthening(done / total, float(ahead[0]), float(scale))
