"""Save a running fit, after each epoch and within one, and give its parts their state back."""

import copy
import json
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from fastai.torch_core import get_model
from torch import Tensor

from fastai_ext.base.distributed import exchange, group_rank, group_size, on_main
from fastai_ext.base.rng import derive_seed, get_rng_state, seed_everything, set_rng_state
from fastai_ext.checkpoints.format import serialise
from fastai_ext.checkpoints.plain import NotPlainError, from_plain, to_plain
from fastai_ext.checkpoints.policy import Interval, Keep
from fastai_ext.checkpoints.state import Best, PartStates, RunState, Setup, Weights, WithinEpoch
from fastai_ext.checkpoints.store import RunFiles
from fastai_ext.errors import CheckpointError, NonFiniteError, some
from fastai_ext.loop.fit import Fit, Part, Position
from fastai_ext.loop.interruption import explained_interruption
from fastai_ext.loop.loader import PlannedLoader
from fastai_ext.loop.optimizer import gradient_state, optimizer_state
from fastai_ext.loop.order import Order
from fastai_ext.loop.parts import LossState, register_callbacks
from fastai_ext.loop.tracing import broken_weights

__all__ = ["Saver"]

_LARGE = 16 << 20  # bytes of weights, from which a save takes a noticeable time


def _states_of(parts: dict[str, Part]) -> PartStates:
    states = {}
    for name, part in parts.items():
        try:
            states[name] = to_plain(part.state_dict())
        except NotPlainError as error:
            raise CheckpointError(
                f"{type(part).__name__}.state_dict() can't be saved: {error}. Return only detached "
                "tensors, numbers, strings, lists and dicts."
            ) from None
    return states


class _Progress:
    """fastai's count of batches and its `train_loss`, and what it has recorded of this epoch."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit

    def state_dict(self) -> dict[str, Any]:
        fit = self.fit
        state = {
            "iteration": fit.state["iteration"],
            "smoother": dict(vars(fit.handler.smoothener)),
        }
        if fit.in_epoch:  # at the end of a batch, which fastai has yet to count
            recorded = {}
            for name in ("losses", "lrs", "moms"):
                values = vars(fit.recorder)[name][-fit.position.batch - 1 :]
                numbers = [math.nan if value is None else float(value) for value in values]
                recorded[name] = torch.tensor(numbers, dtype=torch.float64)
            state["iteration"] += 1
            state.update(seconds=fit.history.clock, recorded=recorded)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fit, lists = self.fit, vars(self.fit.recorder)
        fit.state["iteration"] = state["iteration"]
        vars(fit.handler.smoothener).update(state["smoother"])
        if recorded := state.get("recorded"):
            fit.state["smooth_loss"] = fit.handler.smoothener.smooth  # if only validation is left
            fit.history.set_clock(state["seconds"])
            lists["losses"] += recorded["losses"].float().unbind()
            lists["lrs"] += recorded["lrs"].tolist()
            lists["moms"] += [None if math.isnan(mom) else mom for mom in recorded["moms"].tolist()]


class Saver:
    """Every rank calls it, and rank 0 writes.

    It also saves by itself after a step, when the `interval` is over or SIGTERM has come.

    Attributes:
        best: The best epoch so far. Only rank 0 is sure to have its weights.
        saved: How much of the run is on the disk.
    """

    def __init__(
        self,
        fit: Fit,
        files: RunFiles,
        setup: Setup,
        data: Any,
        keep: Keep,
        interval: Interval | None,
    ) -> None:
        self.fit, self.learn, self.files, self.setup = fit, fit.learn, files, setup
        self.data, self.keep, self.interval = data, keep, interval
        self.best: Best | None = None
        self.saved, self._saved_at = Position(0, 0), time.monotonic()
        self._at_start: PartStates = {}  # this rank's, before the epoch's `on_epoch_begin`
        self._before_validation: PartStates | None = None
        self._can_skip = self._cut_validation = self._ends = False
        self._termination = fit.enter(explained_interruption(self._advice))
        fit.enter(fit.writes)  # so that the advice counts a save that is under way
        fit.at("train_end", Order.FIRST, fit.writes.wait)
        register_callbacks(fit)
        fit.register("fastai_ext loss", LossState(fit))
        fit.register("progress", _Progress(fit))
        fit.at("epoch_begin", Order.FIRST, self._start_epoch)
        fit.at("epoch_begin", Order.CHECKPOINT, self._examine_loader)
        fit.at("step_end", Order.LAST, self._request_save)
        fit.at("batch_end", Order.CHECKPOINT, self._finish_batch)
        fit.at("epoch_end", Order.FIRST, self._save_if_cut_short)

    def _advice(self) -> str:
        epochs, batches = self.saved
        more = f", and {batches} batch(es) of the next" if batches else ""
        return (
            f"{epochs} epoch(s) of {self.files.save!r} are saved{more}. To resume, run the same "
            "command again, with resume=True if it calls fit_and_log."
        )

    def _own_state(self) -> PartStates:
        states = copy.deepcopy(_states_of(self.fit.parts))  # the parts go on changing their tensors
        return states | {"rng": get_rng_state(self.learn.data.device)}

    def _load(self, parts: dict[str, Part], states: PartStates) -> None:
        for name, part in parts.items():
            if name in states:
                part.load_state_dict(from_plain(states[name], self.learn.data.device))

    def restore_shared(self, run: RunState) -> None:
        """Restore the parts that all ranks share."""
        self._load(self.fit.shared_parts, run.shared)

    def restore_own(self, ranks: list[PartStates]) -> None:
        """Restore this rank's parts and generators. If the ranks have changed, all get rank 0's."""
        has_own = len(ranks) == group_size()
        own = ranks[group_rank() if has_own else 0]
        self._load(self.fit.parts, copy.deepcopy(own))
        if has_own:
            set_rng_state(own["rng"], self.learn.data.device)
        else:
            seed_everything(derive_seed(self.fit.state["iteration"], group_rank()))
        if not self.fit.in_epoch:
            self._at_start = own

    def save_epoch(self, best_score: float | None, *, stopped: bool) -> None:
        """Commit the epoch that has just ended. With a `best_score`, it is the new best."""
        epoch, batches = self.fit.position
        self._refuse_non_finite(batches)
        self._at_start = self._own_state()
        ranks = exchange(self._at_start)
        if best_score is not None:
            self.best = Best(epoch, best_score, self._averaged_weights())
        on_main(lambda: self._write_epoch(self._run_state(ranks, stopped=stopped)))
        self._note_saved(Position(epoch + 1, 0))
        self._ends = any(exchange(self._termination.is_requested))  # once the epoch is logged

    def _note_saved(self, position: Position) -> None:
        self.fit.writes.then(lambda: setattr(self, "saved", position))
        self._saved_at = time.monotonic()

    def _write(self, run: RunState, write: Callable[[memoryview, Weights], None]) -> Weights:
        """Copy the state, and `write` it. Training goes on meanwhile, unless it is small."""
        self.fit.writes.wait()  # so that there is never more than one copy
        weights, optimizer = self._weights(), optimizer_state(self.learn)
        is_large = sum(getattr(it, "nbytes", 0) for it in weights.values()) > _LARGE
        (self.fit.writes.start if is_large else self.fit.writes.then)(
            lambda: write(serialise(weights, optimizer, run), weights)
        )
        return weights

    def _write_epoch(self, run: RunState) -> None:
        best = run.best if run.best and run.best.epoch == run.epoch else None

        def write(content: memoryview, weights: Weights) -> None:
            self.files.add_checkpoint(run.epoch, content)  # the commit point
            self.saved = Position(run.epoch + 1, 0)
            if best:
                self.files.write_best(best.weights or weights, run.epoch, run)
            self.files.prune(self.keep)

        weights = self._write(run, write)
        if best:
            self.best = best._replace(weights=best.weights or weights)

    def _save_within_epoch(self, own: PartStates, batch: int) -> None:
        seconds = own["progress"]["seconds"]
        self._refuse_non_finite(batch)
        ranks, at_start = map(list, zip(*exchange((own, self._at_start)), strict=True))
        within = WithinEpoch(batch, len(self.learn.data.train_dl), at_start)

        def write() -> None:
            run = self._run_state(ranks, within=within)
            self._write(run, lambda content, _: self.files.write(self.files.within_epoch, content))

        on_main(write)
        self._note_saved(Position(self.fit.position.epoch, batch))
        self.fit.history.set_clock(seconds)  # `time` is without the saves

    def _run_state(
        self, ranks: list[PartStates], *, stopped: bool = False, within: WithinEpoch | None = None
    ) -> RunState:
        fit, noted = self.fit, vars(get_model(self.learn.model)).get("trained_input")
        return RunState(
            name=self.files.name,
            epoch=int(fit.position.epoch),
            epochs=int(fit.epochs),
            stopped=stopped,
            setup=replace(self.setup, batches=fit.batches_per_epoch or self.setup.batches),
            rows=list(fit.history.rows),
            best=self.best,
            gradients=gradient_state(self.learn),
            shared=copy.deepcopy(_states_of(fit.shared_parts)),
            ranks=ranks,
            within_epoch=within,
            data=self.data,
            input=json.loads(json.dumps(noted, default=np.generic.item)),  # without numpy's numbers
        )

    def _weights(self) -> Weights:
        """Return a copy of the model's state on the CPU, in the plain memory layout."""
        state = get_model(self.learn.model).state_dict()
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return state

    def _averaged_weights(self) -> Weights | None:
        if self.fit.average is None:
            return None
        with self.fit.average.applied():
            return self._weights()

    def _refuse_non_finite(self, n_batches: int) -> None:
        if broken := broken_weights(get_model(self.learn.model)):
            raise NonFiniteError(
                f"After epoch {self.fit.position.epoch}, batch {n_batches - 1}, there is a NaN or "
                f"an infinity in {some(broken, 3)}. That epoch was not saved. Lower lr or set clip."
            )

    # The rest decides when to save within an epoch, alike on all ranks.

    def _start_epoch(self) -> None:
        if self._ends:
            self._termination.end()
        self._at_start = self._at_start | {"rng": get_rng_state(self.learn.data.device)}

    def _examine_loader(self) -> None:
        self._can_skip = isinstance(self.learn.data.train_dl, PlannedLoader)
        self._termination.can_wait = self._can_skip
        if self.interval and not self._can_skip:
            warnings.warn(
                "checkpoint_every can't skip the batches of this train_dl, so only whole epochs "
                "are saved. Use torch's DataLoader, with a batch size, on a data set that has "
                "indices, and replace it only in on_epoch_end.",
                stacklevel=2,
            )

    def _is_between_steps(self) -> bool:
        return self._can_skip and self.fit.has_stepped and not self.fit.state["skip_zero"]

    def _request_save(self) -> None:
        if not self._is_between_steps():
            return
        step, seconds = len(self.fit.rates.factors), time.monotonic() - self._saved_at
        if self._termination.is_requested:
            self.fit.requests |= {"save", "end"}
        elif self.interval and self.interval.is_over(step, seconds):
            self.fit.requests.add("save")

    def _finish_batch(self) -> None:
        fit, state = self.fit, self.fit.state
        fit.writes.check()
        if not state["train"]:
            # Validation has no collective, so each rank stops independently.
            if self._termination.is_requested and self._before_validation:
                self._cut_validation = state["stop_epoch"] = True
            return
        if not self._can_skip:
            return
        requests, fit.requests = fit.requests, set()
        if not fit.is_distributed:  # or `RankSync` has shared them
            requests = set().union(*exchange(requests))
        is_last, validates = (
            fit.is_last_batch,
            not (self.learn.data.empty_val or state["skip_validate"]),
        )
        if state["stop_epoch"] or state["stop_training"] or (is_last and not validates):
            return  # the epoch's own save is next
        if is_last and self.interval and self._is_between_steps():
            self._before_validation = self._own_state()
        if "save" in requests:
            own = self._before_validation or self._own_state()
            self._save_within_epoch(own, fit.position.batch + 1)
        if "end" in requests:
            self._termination.end()

    def _save_if_cut_short(self) -> None:
        own, self._before_validation = self._before_validation, None
        if own and any(exchange(self._cut_validation)):
            if self.fit.average:
                self.fit.average.restore()
            self._save_within_epoch(own, self.fit.position.batch)
            self._termination.end()
