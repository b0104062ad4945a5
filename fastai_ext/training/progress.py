"""Each rank's own state, and how far an epoch has come: to a checkpoint, and back."""

import copy
import math
from typing import NamedTuple

import torch
from fastai.basic_train import Learner
from fastai.torch_core import get_model
from torch import Tensor

from fastai_ext.base.distributed import exchange, group_rank, group_size, leads_group
from fastai_ext.base.rng import derive_seed, get_rng_state, seed_everything, set_rng_state
from fastai_ext.checkpoints.state import RankState, RunState, Weights, WithinEpoch
from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Fit
from fastai_ext.training.callback_state import CallbackStates

__all__ = ["Progress", "Snapshot"]

_RECORDED = ("losses", "lrs", "moms")  # the Recorder's lists with an entry for each batch


class Snapshot(NamedTuple):
    """What this rank held after a step, of all that a validation could change."""

    batch: int
    batches: int
    iteration: int
    seconds: float
    own: RankState


class Progress:
    """Captures and restores the generators and the callbacks, between epochs or within one.

    A resumed epoch calls `on_epoch_begin` again, for its effects on the model and the data. So the
    callbacks first get the state with which they began that epoch, and afterwards the later one.
    """

    def __init__(self, fit: Fit, learn: Learner) -> None:
        self.fit, self.learn = fit, learn
        self._states = CallbackStates(learn, fit.callbacks)
        self._at_start = RankState({}, {})
        self._recorded_before: dict[str, int] = {}
        fit.on(Event.EPOCH_STARTING, self._start_epoch)

    def _start_epoch(self) -> None:
        self._at_start = self._at_start._replace(rng=get_rng_state(self.learn.data.device))
        self._recorded_before = {name: len(vars(self.fit.recorder)[name]) for name in _RECORDED}

    def _own(self, *, within_epoch: bool) -> RankState:
        callbacks = self._states.state_dict(within_epoch=within_epoch)
        # A copy, because the callbacks go on changing their tensors.
        return RankState(get_rng_state(self.learn.data.device), copy.deepcopy(callbacks))

    def after_epoch(self) -> list[RankState]:
        """Return the state of every rank, as an epoch ends."""
        self._at_start = self._own(within_epoch=False)
        return exchange(self._at_start)

    def snapshot(self) -> Snapshot:
        """Return this rank's state, as a training batch ends."""
        fit, batches = self.fit, len(self.learn.data.train_dl)
        own = self._own(within_epoch=True)
        return Snapshot(fit.position.batch + 1, batches, fit.iteration + 1, fit.history.clock, own)

    def gather(self, snapshot: Snapshot) -> tuple[list[RankState], WithinEpoch]:
        """Join every rank's `snapshot`."""
        buffers = {} if leads_group() else self._buffers()  # rank 0's are in the weights
        parts = exchange((snapshot.own, self._at_start, buffers))
        ranks, at_start, all_buffers = map(list, zip(*parts, strict=True))
        recorded = {name: self._recorded(name) for name in _RECORDED}
        batch, batches, _, seconds, _ = snapshot
        return ranks, WithinEpoch(batch, batches, seconds, recorded, at_start, all_buffers)

    def _buffers(self) -> Weights:
        model = get_model(self.learn.model)
        saved = model.state_dict().keys()
        return {
            name: value.detach().cpu() for name, value in model.named_buffers() if name in saved
        }

    def _recorded(self, name: str) -> Tensor:
        values = vars(self.fit.recorder)[name][self._recorded_before[name] :]
        numbers = [math.nan if value is None else float(value) for value in values]
        return torch.tensor(numbers, dtype=torch.float64)

    def _restore(self, ranks: list[RankState], iteration: int) -> RankState:
        same_ranks = len(ranks) == group_size()
        own = ranks[group_rank() if same_ranks else 0]
        self._states.load_state_dict(copy.deepcopy(own.callbacks))
        if same_ranks:
            set_rng_state(own.rng, self.learn.data.device)
        else:
            seed_everything(derive_seed(iteration, group_rank()))
        return own

    def restore_before_epoch(self, run: RunState) -> None:
        """Restore this rank as it was before the first epoch that has work left."""
        ranks = run.within_epoch.at_start if run.within_epoch else run.ranks
        self._at_start = self._restore(ranks, run.iteration)

    def restore_within_epoch(self, run: RunState, within: WithinEpoch) -> None:
        """Restore this rank as it was at the save, once `on_epoch_begin` has run."""
        self._restore(run.ranks, run.iteration)
        if len(run.ranks) == group_size():
            get_model(self.learn.model).load_state_dict(within.buffers[group_rank()], strict=False)
        self.fit.history.set_clock(within.seconds)
        lists, recorded = vars(self.fit.recorder), within.recorded
        lists["losses"] += recorded["losses"].float().unbind()
        lists["lrs"] += recorded["lrs"].tolist()
        lists["moms"] += [None if math.isnan(mom) else mom for mom in recorded["moms"].tolist()]
