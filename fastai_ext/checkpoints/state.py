"""All that a run needs to continue exactly, beside its weights and its optimizer."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args

import numpy as np

from fastai_ext.checkpoints.policy import Change, MayChange

__all__ = [
    "Best",
    "Gradients",
    "PartStates",
    "RunState",
    "Setup",
    "Weights",
    "WithinEpoch",
    "schedule_text",
]

Weights = dict[str, Any]
PartStates = dict[str, Any]  # the `state_dict` of each part of a fit, by its name
_WITH_STEPS = MayChange.WITH_PROCESSES | MayChange.WITH_DATA


def schedule_text(name: str, arguments: dict[str, Any]) -> str:
    """Spell a schedule as a call, whatever the types of the numbers in its `arguments`."""

    def spelt(value: Any) -> float | tuple[float, ...]:
        flat = np.hstack([*np.ravel(np.asarray(value, object)), []]).astype(float)
        # Seven digits, so that a float32 equals the number that it was typed as.
        numbers = tuple(float(f"{number:.7g}") for number in flat)
        return numbers[0] if len(numbers) == 1 else numbers

    listed = ", ".join(f"{key}={spelt(value)}" for key, value in arguments.items())
    return f"{name}({listed})" if listed else name


class _Rule(NamedTuple):
    name: str  # for messages
    may_change: MayChange = MayChange.NEVER


@dataclass(frozen=True)
class Setup:
    """The settings that decide what a fit learns. One that is None isn't compared."""

    columns: Annotated[list[str], _Rule("the list of columns")]
    monitor: Annotated[str, _Rule("monitor")]
    mode: Annotated[Literal["min", "max"], _Rule("mode")]
    trainable: Annotated[list[int], _Rule("the number of trainable weights in the layer groups")]
    optimizer: Annotated[str, _Rule("the optimizer")]
    lr: Annotated[list[float], _Rule("the schedule's lr")]
    wd: Annotated[list[float], _Rule("wd")]
    accumulate: Annotated[int, _Rule("accumulate", MayChange.WITH_PROCESSES)]
    batches: Annotated[int, _Rule("the number of batches in an epoch", _WITH_STEPS)]
    schedule: Annotated[str, _Rule("the schedule")]
    # A function has no arguments to compare, so some of its values stand for it.
    schedule_samples: Annotated[
        list[float] | None,
        _Rule("the schedule's shape", MayChange.WHEN_LENGTHENED | _WITH_STEPS),
    ]
    epochs: Annotated[int | None, _Rule("epochs in the schedule", MayChange.WHEN_LENGTHENED)]
    ema: Annotated[float, _Rule("ema")] = 0.0  # 0 without averaged weights
    # It tells fewer samples from larger batches.
    batch_size: Annotated[int | None, _Rule("the batch size", MayChange.ALWAYS)] = None

    @property
    def steps(self) -> int:
        """The number of optimizer steps in an epoch."""
        return math.ceil(self.batches / self.accumulate)

    def changes_to(self, now: "Setup") -> dict[str, Change]:
        """Pair each setting with its value `now`, by the name of its field."""
        before, after = vars(self), vars(now)
        rules = {setting.name: get_args(setting.type)[1] for setting in fields(self)}
        return {
            key: Change(rule.name, before[key], after[key], rule.may_change)
            for key, rule in rules.items()
            if before[key] is not None and after[key] is not None
        }


class Best(NamedTuple):
    """The best epoch so far. Its `weights` are the ones to ship."""

    epoch: int
    score: float
    weights: Weights | None  # None if they are the checkpoint's own


class Gradients(TypedDict):
    """What decides the next step, beside the optimizer's state.

    A parameter whose gradient is zero still moves by its momentum, and one without a gradient
    doesn't. A callback may also have unfrozen layers, or changed the weight decay.
    """

    trainable: list[bool]
    has_gradient: list[bool]
    wd: list[float]


class WithinEpoch(NamedTuple):
    """How far an unfinished epoch has come."""

    batch: int  # the training batches that are done
    batches: int  # of so many
    at_start: list[PartStates]  # of each rank, before the epoch's `on_epoch_begin`

    def batch_among(self, batches: int, accumulate: int) -> int:
        """Return `batch`, or the step at the same fraction of an epoch whose length has changed."""
        if self.batch == self.batches:
            return batches
        return self.batch * batches // self.batches // accumulate * accumulate


@dataclass(frozen=True)
class RunState:
    """A run, as it stands after `epoch`, or within it."""

    name: str
    epoch: int
    epochs: int | None  # that the run is to have, if that is known
    stopped: bool  # by a callback
    setup: Setup
    rows: list[list[Any]]  # of the table, under `setup.columns`
    best: Best | None
    gradients: Gradients
    shared: PartStates  # the parts that are the same on all ranks
    ranks: list[PartStates]  # and each rank's own
    within_epoch: WithinEpoch | None = None
    data: Any = None  # a summary, to tell the run's data from other data
    input: dict[str, Any] | None = None  # the arguments of the model's `Preprocessing`, if known
    # Only migrations set these two.
    raw_weights: Weights | None = None  # where the file's own are the average
    froze_norms: bool = False  # `freeze` also froze the batch norms that fastai doesn't know

    @property
    def next_epoch(self) -> int:
        """The first epoch that has work left."""
        return self.epoch if self.within_epoch else self.epoch + 1

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain values and the very same tensors."""
        return vars(self) | {
            "setup": asdict(self.setup),
            "best": self.best and self.best._asdict(),
            "within_epoch": self.within_epoch and self.within_epoch._asdict(),
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "RunState":
        """Undo `to_dict`."""
        typed: dict[str, Any] = {
            "setup": Setup(**saved["setup"]),
            "best": saved["best"] and Best(**saved["best"]),
            "within_epoch": saved["within_epoch"] and WithinEpoch(**saved["within_epoch"]),
        }
        return cls(**saved | typed)
