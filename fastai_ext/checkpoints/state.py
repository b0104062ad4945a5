"""All that a run needs to continue exactly, beside its weights and its optimizer."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fastai_ext.checkpoints.data_summary import DataSummary
from fastai_ext.checkpoints.lengthening import Lengthening
from fastai_ext.checkpoints.migrations import FORMAT, migrate
from fastai_ext.checkpoints.schedule_spec import ScheduleSpec
from fastai_ext.checkpoints.setup import Setup

__all__ = ["Best", "Gradients", "RankState", "RunState", "Weights", "WithinEpoch"]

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


class WithinEpoch(NamedTuple):
    """How far an unfinished epoch has come."""

    batch: int  # the training batches that are done
    batches: int  # of so many
    seconds: float
    recorded: dict[str, Tensor]  # the epoch's entries in the lists of fastai's Recorder
    at_start: list[RankState]  # before its `on_epoch_begin`
    buffers: list[Weights]  # of each rank but 0: they differ until the epoch's training ends

    def batch_among(self, batches: int, accumulate: int) -> int:
        """Return `batch`, or the step at the same fraction of an epoch whose length has changed."""
        if self.batch == self.batches:
            return batches
        return self.batch * batches // self.batches // accumulate * accumulate

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain values and the very same tensors."""
        return self._asdict() | {"at_start": [rank._asdict() for rank in self.at_start]}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "WithinEpoch":
        """Undo `to_dict`."""
        return cls(**saved)._replace(at_start=[RankState(**rank) for rank in saved["at_start"]])


@dataclass(frozen=True)
class RunState:
    """A run, as it stands after `epoch`, or within it."""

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
    epochs: int | None = None  # that the run is to have. Format 1 lacks it for a flat rate.
    rate_factors: Tensor | None = None  # the schedule's, at each step. Format 1 lacks them.
    lengthening: Lengthening | None = None  # the latest
    patience_from: int = 0  # the first epoch that counts for early stopping
    average: dict[str, Any] | None = None  # the state of the averaged weights
    raw_weights: Weights | None = None  # in a best model of format 2, whose own are the average
    within_epoch: WithinEpoch | None = None
    data: DataSummary | None = None  # formats 1 and 2 lack it
    input: dict[str, Any] | None = None  # the arguments of the model's `Preprocessing`, if known
    saved_format: int = FORMAT

    @property
    def next_epoch(self) -> int:
        """The first epoch that has work left."""
        return self.epoch if self.within_epoch else self.epoch + 1

    def to_dict(self) -> dict[str, Any]:
        """Return the state in today's format, as plain values and the very same tensors."""
        state = vars(self) | {
            "format": FORMAT,
            "setup": asdict(self.setup),
            "best": self.best and self.best._asdict(),
            "gradients": self.gradients._asdict(),
            "lengthening": self.lengthening and self.lengthening._asdict(),
            "within_epoch": self.within_epoch and self.within_epoch.to_dict(),
            "ranks": [rank._asdict() for rank in self.ranks],
            "data": self.data and self.data.to_dict(),
        }
        del state["saved_format"]
        return state

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "RunState":
        """Undo `to_dict`, of today's format or an earlier one."""
        state = migrate(saved)
        setup, lengthening = state["setup"], state.get("lengthening")
        within = state.get("within_epoch")
        typed: dict[str, Any] = {
            "setup": Setup(**setup | {"schedule": ScheduleSpec(**setup["schedule"])}),
            "best": state["best"] and Best(**state["best"]),
            "gradients": Gradients(**state["gradients"]),
            "epochs": state.get("epochs", setup["epochs"]),
            "lengthening": lengthening and Lengthening(**lengthening),
            "within_epoch": within and WithinEpoch.from_dict(within),
            "ranks": [RankState(**rank) for rank in state["ranks"]],
            "data": state["data"] and DataSummary.from_dict(state["data"]),
        }
        return cls(**state | typed, saved_format=saved["format"])
