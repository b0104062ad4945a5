"""The settings of a fit that decide what it learns, and when each may change."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal, NamedTuple, get_args

from fastai_ext.checkpoints.policy import Change, MayChange
from fastai_ext.checkpoints.schedule_spec import ScheduleSpec

__all__ = ["Setup"]


class _Rule(NamedTuple):
    name: str  # for messages
    may_change: MayChange = MayChange.NEVER


@dataclass(frozen=True)
class Setup:
    """A fit's settings. One that is None doesn't apply to the fit, and isn't compared."""

    columns: Annotated[list[str], _Rule("the list of columns")]
    monitor: Annotated[str, _Rule("monitor")]
    mode: Annotated[Literal["min", "max"], _Rule("mode")]
    trainable: Annotated[list[int], _Rule("the number of trainable weights in the layer groups")]
    optimizer: Annotated[str, _Rule("the optimizer")]
    lr: Annotated[list[float], _Rule("the schedule's lr")]
    wd: Annotated[list[float], _Rule("wd")]
    accumulate: Annotated[int, _Rule("accumulate", MayChange.WITH_PROCESSES)]
    batches: Annotated[int, _Rule("the number of batches in an epoch", MayChange.WITH_PROCESSES)]
    schedule: Annotated[ScheduleSpec, _Rule("the schedule")]
    # A function has no arguments to compare, so some of its values stand for it.
    schedule_samples: Annotated[
        list[float] | None,
        _Rule("the schedule's shape", MayChange.WHEN_LENGTHENED | MayChange.WITH_PROCESSES),
    ]
    epochs: Annotated[int | None, _Rule("epochs in the schedule", MayChange.WHEN_LENGTHENED)]
    ema: Annotated[float, _Rule("ema")] = 0.0  # 0 without averaged weights

    def changes_to(self, now: "Setup") -> dict[str, Change]:
        """Pair each setting with its value `now`, by the name of its field."""
        before, after = vars(self), vars(now) | {"schedule": now.schedule.limited_to(self.schedule)}
        rules = {setting.name: get_args(setting.type)[1] for setting in fields(self)}
        return {
            key: Change(rule.name, before[key], after[key], rule.may_change)
            for key, rule in rules.items()
            if before[key] is not None and after[key] is not None
        }
