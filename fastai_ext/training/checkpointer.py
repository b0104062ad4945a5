"""Save a fit after every epoch, and continue it exactly."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastai.basic_train import Learner, LearnerCallback
from fastai.torch_core import get_model

from fastai_ext.callbacks.stock_fp16 import refuse_to_fp16
from fastai_ext.checkpoints.format import Checkpoint, serialise
from fastai_ext.checkpoints.resume import check_can_continue
from fastai_ext.checkpoints.retention import Keep, kept_epochs
from fastai_ext.checkpoints.start import Start, find_start, old_rows, tidy_files
from fastai_ext.checkpoints.state import Best, RankState, RunState, Weights
from fastai_ext.checkpoints.store import RunFiles
from fastai_ext.distributed import exchange, get_rank, get_world_size, is_main_process, on_main
from fastai_ext.errors import CheckpointError, InputError, MissingFileError, NonFiniteError, some
from fastai_ext.files import PathLike
from fastai_ext.loop.fit import Fit, Kind, current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.monitor import Mode, Monitor
from fastai_ext.loop.order import Order
from fastai_ext.loop.seeding import resume_seed
from fastai_ext.loop.state_ids import stateless
from fastai_ext.models.weights import load_weights, read_weights
from fastai_ext.rng import derive_seed, get_rng_state, seed_everything, set_rng_state
from fastai_ext.training import learner_state
from fastai_ext.training.callback_state import CallbackStates
from fastai_ext.training.fit_setup import describe_setup, trainable_norms
from fastai_ext.training.interruption import explained_interruption

__all__ = ["Checkpointer"]


@stateless
class Checkpointer(FitCallback, LearnerCallback):
    """Write `<save>_<epoch>.pth` after each epoch, and keep the best by `monitor` as `<save>.pth`.

    A checkpoint holds the whole run, the history and the best weights included, so the other files
    can always be made to agree with it.

    Args:
        learn: The Learner. The files go into its `model_dir`.
        monitor: The column that decides the best epoch. Case and punctuation may differ.
        save: The run's name. Earlier files of that name are moved aside, unless it continues.
        mode: "min" or "max". "auto" asks the metric, or else goes by the column's name.
        keep: The checkpoints to keep: the last N, "every:N", "powers_of_two" or "all".
        resume: Continue from the newest whole checkpoint, or start if there is none.
        start_epoch: Continue from `<save>_<start_epoch - 1>`, or else from `load`.
        load: A checkpoint's name or path, whose weights to start from.

    Raises:
        CheckpointError: During the fit, if the run can't be continued or can't be saved.
    """

    _order = Order.CHECKPOINT

    def __init__(
        self,
        learn: Learner,
        monitor: str = "valid_loss",
        save: str = "bestmodel",
        *,
        mode: Mode = "auto",
        keep: Keep = 2,
        resume: bool = False,
        start_epoch: int = 0,
        load: PathLike | None = None,
    ) -> None:
        kept_epochs(keep, ())  # refuses a wrong value now
        super().__init__(learn)
        self.monitor, self.save, self.mode, self.keep = monitor, save, mode, keep
        self.resume, self.start_epoch, self.load = resume, start_epoch, load
        self.best_epoch: int | None = None
        self.best_score: float | None = None
        self._best_weights: Weights | None = None
        self._start: Start | None = None
        self._is_prepared = False
        self.exclude += ["files", "history", "watched", "_settings", "_states", "_start"]
        self.exclude += ["_best_weights", "_is_prepared"]

    def prepare(self) -> None:
        """Check the arguments against the fit, and take the weights of `load` if it is there."""
        fit = current_fit()
        refuse_to_fp16(self)
        if not 0 <= self.start_epoch <= fit.epochs:
            raise InputError(
                f"start_epoch={self.start_epoch} must be from 0 to epochs={fit.epochs}."
            )
        self.history = fit.history
        self.watched = Monitor(self.monitor, self.mode, self.history, self.learn)
        if (path := self._load_path()) and on_main(path.is_file):  # a resumed run can do without
            self._load_weights(on_main(lambda: read_weights(path)), path)
        fit.set(self, "_is_prepared", True)

    def on_train_begin(self, n_epochs: int, **kwargs: Any) -> dict[str, int] | None:
        if (fit := current_fit()).kind is not Kind.FIT:
            return None
        if not self._is_prepared:
            self.prepare()
        self.files = RunFiles(self.learn.path, self.learn.model_dir, self.save)
        self._settings = describe_setup(self.learn, fit, self.watched)
        self.best_epoch = self.best_score = self._best_weights = None
        self._start = start = self._begin(fit)
        self._states = CallbackStates(self.learn, fit.callbacks)
        self._saved_epochs = start.epoch
        fit.checkpointed_runs.add(self.save)
        fit.enter(explained_interruption(self._advice))

        if start.epoch >= n_epochs or (self.resume and start.run and start.run.stopped):
            print(f"The run {self.save!r} is finished, after {start.epoch} epoch(s).")
            if start.epoch < n_epochs:
                print(f"A callback ended it. To go on, swap resume for start_epoch={start.epoch}.")
            fit.skip_all_epochs()
        elif start.epoch:
            print(f"Continuing {self.save!r} at epoch {start.epoch}.")
        return {"epoch": start.epoch} if start.epoch else None

    def _begin(self, fit: Fit) -> Start:
        """Find where to start. Whatever can be refused is, before any file is touched."""
        if is_main_process():
            fit.enter(self.files.claimed())
        load = self._load_path()
        start = on_main(
            lambda: find_start(
                self.files, resume=self.resume, start_epoch=self.start_epoch, can_load=bool(load)
            )
        )
        if start.run and start.path:
            self._keep_direction(start.run)
            check_can_continue(
                start.path,
                start.run,
                self._settings,
                lengthened=not self.resume,
                trainable_norms=trainable_norms(self.learn),
            )
        if start.checkpoint is not None:
            self._load_weights(start.checkpoint.raw_weights, start.path)
        elif load:
            if not on_main(load.is_file):
                raise MissingFileError(
                    f"There are no weights at {load}. Check the name given to load."
                )
            self.learn.opt.opt.state.clear()  # its momentum belongs to other weights
        rows = on_main(
            lambda: old_rows(self.files, self.history.columns, start) if not start.run else []
        )
        self._adopt(rows)
        on_main(lambda: tidy_files(self.files, start, load))
        return start

    def _keep_direction(self, run: RunState) -> None:
        """Keep the direction that chose the run's best model, if "auto" now gives the other."""
        watched, before = self.watched, run.setup
        if self.mode == "auto" and before.monitor == watched.name and before.mode != watched.mode:
            warnings.warn(
                f"The run began with mode={before.mode!r} for {watched.name}, and goes on so. For "
                f"{watched.mode!r}, start a run under another name, with load.",
                stacklevel=2,
            )
            watched.mode = before.mode
            self._settings = replace(self._settings, mode=before.mode)

    def _load_path(self) -> Path | None:
        if (load := self.load) is None:
            return None
        named = self.learn.path / self.learn.model_dir / f"{load}.pth"
        return Path(load) if Path(load).is_file() and not named.exists() else named

    def _load_weights(self, state: Mapping[str, Any], path: Path | None) -> None:
        try:
            load_weights(get_model(self.learn.model), state)
        except CheckpointError as error:
            raise CheckpointError(f"Can't start from {path}. {error}") from None

    def _adopt(self, rows: list[list[Any]]) -> None:
        """Take over the rows and the best model of a run that has no state of ours."""
        self.history.rows[:] = rows
        if on_main(self.files.best.exists):
            for row in rows:
                if self.watched.improves(value := self.watched.value(row), self.best_score):
                    self.best_epoch, self.best_score = row[0], value
        if self.best_epoch is not None and is_main_process():
            self._best_weights = read_weights(self.files.best)

    def jump_to_epoch(self, epoch: int) -> None:
        # fastai calls this after the other callbacks' jumps, which would disturb restored state.
        start, self._start = self._start, None
        if start is None or start.checkpoint is None:
            return
        self._load_weights(start.checkpoint.raw_weights, start.path)
        if (optimizer := start.checkpoint.optimizer) is None:
            return
        if start.run is None:  # fastai's own file, whose rates aren't this fit's
            rates = self.learn.opt._lr
            learner_state.restore_optimizer(self.learn, optimizer, None)
            self.learn.opt.lr = rates
        else:
            learner_state.restore_optimizer(self.learn, optimizer, start.run.gradients)
            self._best_weights = start.checkpoint.best_weights
            self._restore(current_fit(), start.run)

    def _restore(self, fit: Fit, run: RunState) -> None:
        self.history.rows[:] = run.rows
        if run.best:
            self.best_epoch, self.best_score = run.best.epoch, run.best.score
        fit.restore(run.iteration, run.smoother)
        resume_seed(fit, run.seed)
        if fit.average and run.average:
            fit.average.load_state_dict(run.average)
        same_ranks = len(run.ranks) == get_world_size()
        own = run.ranks[get_rank() if same_ranks else 0]
        self._states.load_state_dict(own.callbacks)
        if same_ranks:
            set_rng_state(own.rng, self.learn.data.device)
        else:
            seed_everything(derive_seed(run.iteration, get_rank()))
        if is_main_process():
            self.files.prune(self.keep)  # a kill may have come before it

    def on_epoch_end(self, epoch: int, **state: Any) -> None:
        if current_kind(state) is not Kind.FIT:
            return
        if broken := learner_state.non_finite_weights(self.learn):
            raise NonFiniteError(
                f"After epoch {epoch}, batch {state['num_batch'] - 1}, there is a NaN or an "
                f"infinity in {some(broken, 3)}. That epoch was not saved. Lower lr or set clip."
            )
        ranks = exchange(
            RankState(get_rng_state(self.learn.data.device), self._states.state_dict())
        )
        score = exchange(self.watched.value(self.history.rows[-1]))[0]
        if self.watched.improves(score, self.best_score):
            self.best_epoch, self.best_score = epoch, score
        stopped = bool(state["stop_training"])
        on_main(lambda: self._write(self._run_state(epoch, state["iteration"], stopped, ranks)))

    def _run_state(
        self, epoch: int, iteration: int, stopped: bool, ranks: list[RankState]
    ) -> RunState:
        fit, best = current_fit(), None
        if self.best_epoch is not None and self.best_score is not None:
            weights = (
                self._averaged_weights(fit) if self.best_epoch == epoch else self._best_weights
            )
            best = Best(self.best_epoch, self.best_score, weights)
        return RunState(
            name=self.files.name,
            epoch=epoch,
            iteration=iteration,
            stopped=stopped,
            setup=self._settings,
            rows=self.history.rows,
            best=best,
            smoother=fit.smoother_state,
            gradients=learner_state.gradient_state(self.learn),
            seed=fit.seed,
            ranks=ranks,
            average=fit.average.state_dict() if fit.average else None,
        )

    def _averaged_weights(self, fit: Fit) -> Weights | None:
        if fit.average is None:
            return None
        with fit.average.applied():
            return learner_state.weights(self.learn)

    def _write(self, run: RunState) -> None:
        weights = learner_state.weights(self.learn)
        checkpoint = Checkpoint(weights, learner_state.optimizer_state(self.learn), run)
        content = serialise(checkpoint)
        self.files.add_checkpoint(run.epoch, content)  # the commit point
        self._saved_epochs = run.epoch + 1
        if self.best_epoch == run.epoch:
            best = checkpoint.as_best_model()
            self._best_weights = best.weights
            self.files.write(self.files.best, content if best is checkpoint else serialise(best))
        self.files.prune(self.keep)

    def _advice(self) -> str:
        return (
            f"{self._saved_epochs} epoch(s) of {self.save!r} are saved. To resume, run the same "
            "command again, with resume=True if it calls fit_and_log."
        )

    def on_train_end(self, exception: Any, **kwargs: Any) -> None:
        self._best_weights = None
