"""The learning rate of a run at each step, also after it was given more epochs."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

__all__ = ["Rates"]

_RAMP = 0.25  # of the steps that are left
_LOWEST_TOP, _HIGHEST_TOP = 0.1, 0.5  # of the peak rate


class _Lengthening(NamedTuple):
    """A straight ramp from the last rate, and then the rest of the longer schedule, scaled."""

    start: float  # as a fraction of the new length, which holds if an epoch's steps change
    first: float  # the factor at which the ramp begins
    scale: float  # of the schedule's height above its own end


def _ramp_end(done: int, total: int) -> int:
    return done - 1 + math.ceil((total - done) * _RAMP)


class Rates:
    """A fit's rates, as factors of the peak rate. Without a `schedule` they are all 1."""

    def __init__(self) -> None:
        self.schedule: Callable[[int, int], float] | None = None
        self.lengthening: _Lengthening | None = None  # the latest
        self.factor = 1.0  # in this batch
        self.factors: list[float] = []  # at each step so far

    def at(self, step: int, total: int) -> float:
        """Return the factor at `step` of `total`."""
        if (schedule := self.schedule) is None:
            return 1.0
        if self.lengthening is None:
            return schedule(step, total)
        start, first, scale = self.lengthening
        done = round(start * total)
        ramp_end, end = _ramp_end(done, total), schedule(total - 1, total)
        scaled = end + scale * (schedule(max(step, ramp_end), total) - end)
        if step >= ramp_end:
            return scaled
        return first + (scaled - first) * max(step + 1 - done, 0) / max(ramp_end + 1 - done, 1)

    def count_step(self) -> None:
        """Note that the optimizer has stepped."""
        self.factors.append(self.factor)

    def assume(self, epochs: Iterable[int], per_epoch: int, n_epochs: int) -> None:
        """Take it that earlier `epochs`, which recorded no factors, followed the schedule."""
        steps = (epoch * per_epoch + step for epoch in epochs for step in range(per_epoch))
        self.factors[:] = (float(self.at(step, n_epochs * per_epoch)) for step in steps)

    def lengthen(self, *, done: int, old_total: int, total: int) -> None:
        """Plan the steps from `done` to `total`, unless the schedule doesn't depend on the length.

        The longer schedule alone could return to the peak, or stay next to zero. So its top is held
        within bounds, but may be as high as anything that the earlier plan still had ahead.
        """
        if (schedule := self.schedule) is None:
            return
        is_same = (schedule(step, total) == schedule(step, old_total) for step in range(old_total))
        if self.lengthening is None and all(is_same):
            return
        ahead = [self.at(step, old_total) for step in range(max(done - 1, 0), old_total)]
        end = schedule(total - 1, total)
        top = max(schedule(step, total) for step in range(_ramp_end(done, total), total))
        wanted = min(max(top, _LOWEST_TOP), max(_HIGHEST_TOP, *ahead))
        scale = max(wanted - end, 0) / (top - end) if top > end else 1
        self.lengthening = _Lengthening(done / total, float(ahead[0]), float(scale))

    def state_dict(self) -> dict[str, Any]:
        """Return the factors so far, and the plan for the others."""
        factors = torch.tensor(self.factors, dtype=torch.float64)
        return {"factors": factors, "lengthening": self.lengthening and self.lengthening._asdict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""
        self.factors[:] = state["factors"].tolist()
        self.lengthening = state["lengthening"] and _Lengthening(**state["lengthening"])
