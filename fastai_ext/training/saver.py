"""Write a running fit's checkpoints, and its best model."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from fastai.basic_train import Learner
from fastai.torch_core import get_model

from fastai_ext.base.distributed import on_main
from fastai_ext.checkpoints.data_summary import DataSummary
from fastai_ext.checkpoints.format import serialise, serialise_best
from fastai_ext.checkpoints.policy import Keep
from fastai_ext.checkpoints.setup import Setup
from fastai_ext.checkpoints.state import Best, RankState, RunState, Weights, WithinEpoch
from fastai_ext.checkpoints.store import RunFiles
from fastai_ext.errors import NonFiniteError, some
from fastai_ext.loop.fit import Fit, Position
from fastai_ext.training import learner_state
from fastai_ext.training.progress import Progress, Snapshot

__all__ = ["Saver"]


class Saver:
    """Every rank calls it, and rank 0 writes.

    Attributes:
        best: The best epoch so far. Only rank 0 is sure to have its weights.
        data: What the run is trained on.
        saved: How much of the run is on the disk.
    """

    def __init__(self, fit: Fit, learn: Learner, files: RunFiles, setup: Setup, keep: Keep) -> None:
        self.fit, self.learn, self.files, self.setup, self.keep = fit, learn, files, setup, keep
        self.progress = Progress(fit, learn)
        self.best: Best | None = None
        self.data: DataSummary | None = None
        self.saved = Position(0, 0)

    def save_within_epoch(self, snapshot: Snapshot) -> None:
        """Replace the run's one save from within an epoch."""
        self._refuse_non_finite(snapshot.batch - 1)
        ranks, within = self.progress.gather(snapshot)
        on_main(lambda: self._write_within_epoch(ranks, within, snapshot.iteration))
        self.saved = Position(self.fit.position.epoch, snapshot.batch)

    def save_epoch(self, best_score: float | None, *, stopped: bool) -> None:
        """Commit the epoch that has just ended. With a `best_score`, it is the new best."""
        epoch, batches = self.fit.position
        self._refuse_non_finite(batches - 1)
        ranks = self.progress.after_epoch()
        if best_score is not None:
            self.best = Best(epoch, best_score, self._averaged_weights())
        on_main(lambda: self._write_epoch(replace(self._run_state(ranks), stopped=stopped)))
        self.saved = Position(epoch + 1, 0)

    def advice(self) -> str:
        """Say what is saved, and how to go on."""
        epochs, batches = self.saved
        more = f", and {batches} batch(es) of the next" if batches else ""
        return (
            f"{epochs} epoch(s) of {self.files.save!r} are saved{more}. To resume, run the same "
            "command again, with resume=True if it calls fit_and_log."
        )

    def _refuse_non_finite(self, batch: int) -> None:
        if broken := learner_state.non_finite_weights(self.learn):
            raise NonFiniteError(
                f"After epoch {self.fit.position.epoch}, batch {batch}, there is a NaN or an "
                f"infinity in {some(broken, 3)}. That epoch was not saved. Lower lr or set clip."
            )

    def _averaged_weights(self) -> Weights | None:
        if self.fit.average is None:
            return None
        with self.fit.average.applied():
            return learner_state.weights(self.learn)

    def _run_state(self, ranks: list[RankState]) -> RunState:
        fit, noted = self.fit, vars(get_model(self.learn.model)).get("trained_input")
        return RunState(
            name=self.files.name,
            epoch=int(fit.position.epoch),
            iteration=fit.iteration,
            stopped=False,
            setup=self.setup,
            rows=fit.history.rows,
            best=self.best,
            smoother=fit.smoother_state,
            gradients=learner_state.gradient_state(self.learn),
            seed=fit.seed,
            ranks=ranks,
            epochs=int(fit.epochs),
            rate_factors=torch.tensor(fit.rate_factors, dtype=torch.float64),
            lengthening=fit.lengthening,
            patience_from=fit.patience_from,
            data=self.data,
            input=json.loads(json.dumps(noted, default=np.generic.item)),  # without numpy's numbers
            average=fit.average.state_dict() if fit.average else None,
        )

    def _state(self) -> tuple[Weights, dict[str, Any]]:
        return learner_state.weights(self.learn), learner_state.optimizer_state(self.learn)

    def _write_within_epoch(
        self, ranks: list[RankState], within: WithinEpoch, iteration: int
    ) -> None:
        run = replace(self._run_state(ranks), iteration=iteration, within_epoch=within)
        weights, optimizer = self._state()
        self.files.write(self.files.within_epoch, serialise(weights, optimizer, run))

    def _write_epoch(self, run: RunState) -> None:
        weights, optimizer = self._state()
        self.files.add_checkpoint(run.epoch, serialise(weights, optimizer, run))  # the commit point
        self.saved = Position(run.epoch + 1, 0)
        if run.best and run.best.epoch == run.epoch:
            weights = run.best.weights or weights
            self.best = run.best._replace(weights=weights)
            self.files.write(self.files.best, serialise_best(weights, run, run.epoch))
        self.files.prune(self.keep)
