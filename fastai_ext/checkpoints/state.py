"""All that a run needs to continue exactly, beside its weights and its optimizer."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from fastai_ext.checkpoints.migrations import FORMAT, migrate
from fastai_ext.checkpoints.schedule_spec import ScheduleSpec
from fastai_ext.checkpoints.setup import Setup

__all__ = ["Best", "Gradients", "RankState", "RunState", "Weights"]

Weights = dict[str, Any]


class Best(NamedTuple):
    """The best epoch so far. Its `weights` are the ones to ship."""

    epoch: int
    score: float
    weights: Weights | None  # None if they are the checkpoint's own


class Gradients(NamedTuple):
    """What decides the next step, beside the optimizer's state.

    A parameter whose gradient is zero still moves by its momentum, and one without a gradient
    doesn't. A callback may also have unfrozen layers, or changed the weight decay.
    """

    trainable: list[bool]
    has_gradient: list[bool]
    wd: list[float]


class RankState(NamedTuple):
    """What each process has for itself: its random generators, and its callbacks' state by id."""

    rng: dict[str, Any]
    callbacks: dict[str, Any]


@dataclass(frozen=True)
class RunState:
    """A run, as it stands after `epoch`."""

    name: str
    epoch: int
    iteration: int  # training batches so far
    stopped: bool  # by a callback
    setup: Setup
    rows: list[list[Any]]  # of the table, under `setup.columns`
    best: Best | None
    smoother: dict[str, Any]  # the running mean behind train_loss
    gradients: Gradients
    seed: int | None  # of the batches, if they are seeded
    ranks: list[RankState]
    average: dict[str, Any] | None = None  # the state of the averaged weights
    raw_weights: Weights | None = None  # in a best model's file, if its own are the average
    saved_format: int = FORMAT

    def to_dict(self) -> dict[str, Any]:
        """Return the state in today's format, as plain values and the very same tensors."""
        state = vars(self) | {
            "format": FORMAT,
            "setup": asdict(self.setup),
            "best": self.best and self.best._asdict(),
            "gradients": self.gradients._asdict(),
            "ranks": [rank._asdict() for rank in self.ranks],
        }
        del state["saved_format"]
        return state

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "RunState":
        """Undo `to_dict`, of today's format or an earlier one."""
        state = migrate(saved)
        setup = state["setup"]
        typed: dict[str, Any] = {
            "setup": Setup(**setup | {"schedule": ScheduleSpec(**setup["schedule"])}),
            "best": state["best"] and Best(**state["best"]),
            "gradients": Gradients(**state["gradients"]),
            "ranks": [RankState(**rank) for rank in state["ranks"]],
        }
        return cls(**state | typed, saved_format=saved["format"])
