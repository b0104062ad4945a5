"""Save a fit after every epoch, or within one, and continue it exactly."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastai.basic_train import Learner, LearnerCallback
from fastai.callbacks import SaveModelCallback
from fastai.torch_core import get_model

from fastai_ext.base.distributed import exchange, leads_group, on_main
from fastai_ext.base.files import PathLike
from fastai_ext.callbacks.rivals import refuse_other_writers, refuse_to_fp16
from fastai_ext.checkpoints.data_summary import DataSummary
from fastai_ext.checkpoints.policy import Keep, checkpoint_interval, kept_epochs
from fastai_ext.checkpoints.resume import check_can_continue
from fastai_ext.checkpoints.start import Start, find_start, tidy_files
from fastai_ext.checkpoints.state import Best, RunState, WithinEpoch
from fastai_ext.checkpoints.store import RunFiles
from fastai_ext.checkpoints.table import rows_before
from fastai_ext.compat.connections import connect
from fastai_ext.errors import CheckpointError, InputError, MissingFileError
from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Fit, Kind, Position, current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.monitor import Mode, Monitor
from fastai_ext.loop.order import Order
from fastai_ext.loop.planned_loader import PlannedLoader, RestOfEpoch
from fastai_ext.loop.seeding import resume_seed, seed_batches
from fastai_ext.loop.state_ids import stateless
from fastai_ext.models.weights import load_weights, read_weights
from fastai_ext.training import learner_state
from fastai_ext.training.data_check import check_data, summarise
from fastai_ext.training.fit_setup import describe_setup, trainable_norms
from fastai_ext.training.interruption import explained_interruption
from fastai_ext.training.rates import asks_for_more, continue_rates, rebuilt_factors
from fastai_ext.training.save_moments import SaveMoments
from fastai_ext.training.saver import Saver

__all__ = ["CheckedStart", "Checkpointer"]


@stateless
class Checkpointer(FitCallback, LearnerCallback):
    """Write `<save>_<epoch>.pth` after each epoch, and keep the best by `monitor` as `<save>.pth`.

    A checkpoint holds the whole run, the history and the best weights included, so the other files
    can always be made to agree with it. The best model holds only weights, and can be handed on.

    Args:
        learn: The Learner. The files go into its `model_dir`.
        monitor: The column that decides the best epoch. Case and punctuation may differ.
        save: The run's name. Earlier files of that name are moved aside, unless it continues.
        mode: "min" or "max". "auto" asks the metric, or else goes by the column's name.
        keep: The checkpoints to keep: the last N, "every:N", "powers_of_two" or "all".
        resume: Continue from the newest whole checkpoint, or start if there is none. With more
            epochs than before, it lengthens the run.
        start_epoch: Continue from `<save>_<start_epoch - 1>`, or else from `load`.
        load: A checkpoint's name or path, whose weights to start from.
        checkpoint_every: Also write `<save>.within_epoch.pth` after every so many optimizer steps,
            or after a time such as "10min". The batches are then seeded, as in `fit_and_log`.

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
        checkpoint_every: int | str | None = None,
    ) -> None:
        kept_epochs(keep, ())  # refuses a wrong value now
        checkpoint_interval(checkpoint_every)
        super().__init__(learn)
        self.monitor, self.save, self.mode, self.keep = monitor, save, mode, keep
        self.resume, self.start_epoch, self.load = resume, start_epoch, load
        self.checkpoint_every = checkpoint_every
        self.best_epoch: int | None = None
        self.best_score: float | None = None
        self._start: Start | None = None
        self._is_prepared = False
        self.exclude += ["files", "history", "watched", "_settings", "_saver", "_start"]
        self.exclude += ["_is_prepared", "rate_factors", "_moments"]

    def _join(self, fit: Fit) -> None:
        if fit.kind is Kind.FIT:
            folder = self.learn.path / self.learn.model_dir
            refuse_other_writers(fit, self, folder, self.save, SaveModelCallback)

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

    def on_train_begin(self, **kwargs: Any) -> dict[str, int] | None:
        if (fit := current_fit()).kind is not Kind.FIT:
            return None
        if not self._is_prepared:
            self.prepare()
        if interval := checkpoint_interval(self.checkpoint_every):
            seed_batches(fit, self.learn)
        self.files = RunFiles(self.learn.path, self.learn.model_dir, self.save)
        self._settings = describe_setup(self.learn, fit, self.watched)
        self.best_epoch = self.best_score = None
        start, data = self._begin(fit)
        self._start = start
        self._saver = saver = Saver(fit, self.learn, self.files, self._settings, self.keep)
        saver.data = data
        fit.on_end(self._release)
        if within := start.run and start.run.within_epoch:
            seed_batches(fit, self.learn)
        saver.saved = Position(start.epoch, within.batch if within else 0)
        self._take_over_results(start)
        on_main(lambda: tidy_files(self.files, start, self._load_path()))

        fit.checkpointed_runs.add(self.save)
        self.rate_factors = fit.rate_factors
        fit.on(Event.STEP_TAKEN, lambda: fit.rate_factors.append(fit.rate_factor))
        termination = fit.enter(explained_interruption(saver.advice))
        self._moments = SaveMoments(fit, self.learn, interval, termination, saver)
        self._plan_epochs(fit, start)
        if within and not start.epoch:
            self.jump_to_epoch(0)  # fastai calls it only for later epochs
        return {"epoch": start.epoch} if start.epoch else None

    def _release(self) -> None:
        """Let go of the fit, and of every copy of the weights."""
        self._start = None
        for name in ("_saver", "_moments"):
            self.__dict__.pop(name, None)

    def _plan_epochs(self, fit: Fit, start: Start) -> None:
        """Decide the rates of the epochs that are left, if any are, and say so."""
        run, n_epochs = start.run, fit.epochs
        lengthens = bool(self.resume and run and asks_for_more(fit, run))
        if run:
            continue_rates(fit, run, self._settings, lengthens=lengthens)
        else:
            adopted = [row[0] for row in self.history.rows]
            fit.rate_factors[:] = rebuilt_factors(fit, adopted, self._settings.steps, n_epochs)
        if run and lengthens:
            print(f"Lengthening {self.save!r} from {run.epochs} to {n_epochs} epochs.")
        if start.epoch >= n_epochs or (self.resume and run and run.stopped and not lengthens):
            print(f"The run {self.save!r} is finished, after {start.epoch} epoch(s).")
            if start.epoch < n_epochs:
                more = "ask for more epochs, or " if run and run.epochs else ""
                print(
                    f"A callback ended it. To go on, {more}swap resume for "
                    f"start_epoch={start.epoch}."
                )
            fit.skip_all_epochs()
        elif any(saved := self._saver.saved):
            batch = f", batch {saved.batch}" if saved.batch else ""
            print(f"Continuing {self.save!r} at epoch {start.epoch}{batch}.")

    def _begin(self, fit: Fit) -> tuple[Start, DataSummary | None]:
        """Find where to start, and refuse what is wrong, without touching a file."""
        if leads_group():
            fit.enter(self.files.claimed())
        load = self._load_path()
        start = on_main(
            lambda: find_start(
                self.files, resume=self.resume, start_epoch=self.start_epoch, can_load=bool(load)
            )
        )
        earlier = start.run.data if start.run else None
        data = None if fit.is_data_checked else on_main(lambda: summarise(self.learn.data, earlier))
        if start.run and start.path:
            if data is not None:
                check_data(start.path, start.run, data, resume=self.resume, epochs=fit.epochs)
            self._keep_direction(start.run)
            self._keep_rates(fit, start.run)
            check_can_continue(
                start.path,
                start.run,
                self._settings,
                lengthened=not self.resume or asks_for_more(fit, start.run),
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
        return start, data

    def _keep_rates(self, fit: Fit, run: RunState) -> None:
        """Give a fit that names no rate the run's own, whatever has become of the defaults."""
        if fit.has_default_rates and len(run.setup.lr) == len(self._settings.lr):
            self.learn.opt.lr = run.setup.lr
            self._settings = replace(self._settings, lr=run.setup.lr)
            if fit.scheduler is not None:
                fit.scheduler.begin_at(run.setup.lr)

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
        connect(self.learn, trains=True)  # the weights say which normalisation they had

    def _take_over_results(self, start: Start) -> None:
        """Take the rows and the best model so far from the checkpoint, or else from the files."""
        if start.checkpoint and start.run:
            self.history.rows[:], best = start.run.rows, start.run.best
            best = best and best._replace(weights=start.checkpoint.best_weights)
        else:
            csv, columns = self.files.csv, self.history.columns
            self.history.rows[:] = on_main(lambda: rows_before(csv, columns, start.epoch))
            best = on_main(self._best_in_files)
        if best:
            self._saver.best, self.best_epoch, self.best_score = best, best.epoch, best.score

    def _best_in_files(self) -> Best | None:
        best = None
        for row in self.history.rows if self.files.best.exists() else ():
            value = self.watched.value(row)
            if value is not None and self.watched.improves(value, best.score if best else None):
                best = Best(row[0], value, None)
        try:
            return best and best._replace(weights=read_weights(self.files.best))
        except CheckpointError as error:
            raise CheckpointError(
                f"{error} Or move it away, to choose a new best model."
            ) from error

    def jump_to_epoch(self, epoch: int) -> None:
        # fastai calls this after the other callbacks' jumps, which would disturb restored state.
        start, self._start = self._start, None
        if start is None or start.checkpoint is None:
            return
        if start.run and start.run.within_epoch:
            self._start = start  # for `on_epoch_begin`
        self._load_weights(start.checkpoint.raw_weights, start.path)
        if (optimizer := start.checkpoint.optimizer) is None:
            return
        if start.run is None:  # fastai's own file, whose rates aren't this fit's
            rates = self.learn.opt._lr
            learner_state.restore_optimizer(self.learn, optimizer, None)
            self.learn.opt.lr = rates
        else:
            learner_state.restore_optimizer(self.learn, optimizer, start.run.gradients)
            self._restore(current_fit(), start.run)

    def _restore(self, fit: Fit, run: RunState) -> None:
        fit.restore(run.iteration, run.smoother)
        if fit.scheduler is not None:  # the restored rates are no other callback's change
            fit.scheduler.begin_at(self._settings.lr)
        resume_seed(fit, run.seed)
        if fit.average and run.average:
            fit.average.load_state_dict(run.average)
        self._saver.progress.restore_before_epoch(run)
        if leads_group():
            self.files.prune(self.keep)  # a kill may have come before it

    def on_epoch_begin(self, **state: Any) -> None:
        if current_kind(state) is not Kind.FIT:
            return
        self._moments.start_epoch()
        start, self._start = self._start, None
        if start and start.checkpoint and start.run and start.run.within_epoch:
            # The other callbacks' `on_epoch_begin` may have changed them a second time.
            self._load_weights(start.checkpoint.raw_weights, start.path)
            optimizer = start.checkpoint.optimizer or {}
            learner_state.restore_optimizer(self.learn, optimizer, start.run.gradients)
            self._resume_epoch(current_fit(), start.run, start.run.within_epoch)

    def _resume_epoch(self, fit: Fit, run: RunState, within: WithinEpoch) -> None:
        if not isinstance(loader := self.learn.data.train_dl, PlannedLoader):
            raise CheckpointError(
                f"{self.files.within_epoch} was saved within an epoch, and the batches of this "
                "train_dl can't be skipped. Delete that file, to train the epoch from its start."
            )
        self._saver.progress.restore_within_epoch(run, within)
        fit.resume_epoch(batch := within.batch_among(len(loader), fit.batches_per_step))
        fit.on_end(RestOfEpoch(self.learn.data, batch).withdraw)

    def on_epoch_end(self, epoch: int, stop_training: bool, **state: Any) -> None:
        if current_kind(state) is not Kind.FIT:
            return
        score = exchange(self.watched.value(self.history.rows[-1]))[0]
        is_best = self.watched.improves(score, self.best_score)
        self._saver.save_epoch(score if is_best else None, stopped=bool(stop_training))
        if is_best:
            self.best_epoch, self.best_score = epoch, score
        self._moments.finish_epoch()


@stateless
class CheckedStart(FitCallback):
    """For a caller that has compared the data with the run's, so that `Checkpointer` needn't.

    Args:
        on_accepted: Runs on rank 0 once the checkpoint is accepted, so a refusal changes no file.
    """

    _order = Order.LOG

    def __init__(self, on_accepted: Callable[[], None] | None = None) -> None:
        self.on_accepted = on_accepted

    def _join(self, fit: Fit) -> None:
        fit.is_data_checked = True

    def on_train_begin(self, **kwargs: Any) -> None:
        if self.on_accepted is not None and current_kind(kwargs) is Kind.FIT:
            on_main(self.on_accepted)
