"""Save a fit after every epoch, or within one, and continue it exactly."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastai.basic_train import Learner, LearnerCallback
from fastai.callbacks import SaveModelCallback
from fastai.torch_core import get_model

from fastai_ext.base.distributed import exchange, leads_group, on_main
from fastai_ext.base.files import PathLike
from fastai_ext.callbacks.rivals import refuse_other_writers, refuse_to_fp16
from fastai_ext.callbacks.schedule import ScheduleLR
from fastai_ext.checkpoints.format import Checkpoint, read_origin, serialise
from fastai_ext.checkpoints.policy import Keep, checkpoint_interval, kept_epochs
from fastai_ext.checkpoints.state import Best, PartStates, RunState, Setup, WithinEpoch
from fastai_ext.checkpoints.store import RunFiles
from fastai_ext.checkpoints.table import rows_before
from fastai_ext.compat.connections import connect
from fastai_ext.errors import CheckpointError, InputError, MissingFileError
from fastai_ext.loop.data_check import check_data, summarise
from fastai_ext.loop.fit import Fit, Kind, Position, current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.history import Mode, Monitor, say
from fastai_ext.loop.loader import PlannedLoader, seed_batches
from fastai_ext.loop.optimizer import restore_optimizer
from fastai_ext.loop.order import Order
from fastai_ext.loop.parts import register_callbacks
from fastai_ext.loop.resume import asks_for_more, check_can_continue, continue_rates, describe_setup
from fastai_ext.loop.saver import Saver
from fastai_ext.models.weights import load_weights, read_weights

__all__ = ["CheckedStart", "Checkpointer"]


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
    _has_default_rates = False  # so a run that goes on keeps its own
    _is_prepared = False
    _saver: Any = None  # during a fit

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
        self.exclude += ["files", "history", "watched", "rate_factors", "_is_prepared", "_saver"]

    def _join(self, fit: Fit) -> None:
        if fit.kind is Kind.FIT:
            folder = self.learn.path / self.learn.model_dir
            refuse_other_writers(fit, self, folder, self.save, SaveModelCallback)
            register_callbacks(fit)  # while they hold only what they were made with

    def prepare(self) -> None:
        """Check the arguments against the fit, and take the weights of `load` if it is there."""
        fit = current_fit()
        refuse_to_fp16(self)
        if not 0 <= self.start_epoch <= fit.epochs:
            raise InputError(
                f"start_epoch={self.start_epoch} must be from 0 to epochs={fit.epochs}."
            )
        self.history, self.rate_factors = fit.history, fit.rates.factors
        self.watched = Monitor(self.monitor, self.mode, self.history, self.learn)
        if (path := self._load_path()) and on_main(path.is_file):  # a resumed run can do without
            self._load_weights(on_main(lambda: read_weights(path)), path)
        fit.set(self, "_is_prepared", True)

    def on_train_begin(self, **kwargs: Any) -> dict[str, int] | None:
        if (fit := current_fit()).kind is not Kind.FIT:
            return None
        if not self._is_prepared:
            self.prepare()

        # Find where to start, and refuse what is wrong, without changing a file.
        self.files = files = RunFiles(self.learn.path, self.learn.model_dir, self.save)
        if leads_group():
            fit.enter(files.claimed())
        load, interval = self._load_path(), checkpoint_interval(self.checkpoint_every)
        find = partial(files.find_start, resume=self.resume, start_epoch=self.start_epoch)
        epoch, start = on_main(lambda: find(can_load=bool(load)))
        run = start.run if start else None
        within = run.within_epoch if run else None
        if run and fit.batches_per_epoch:
            fit.batches_per_epoch = run.setup.batches
        if interval or within:
            seed_batches(fit)
        setup, data = describe_setup(fit, self.watched), None
        if (checked := fit.find(CheckedStart)) is None:
            data = on_main(lambda: summarise(self.learn.data, run.data if run else None))
        if start and run:
            is_other = check_data(start.path, run, data, resume=self.resume, epochs=fit.epochs)
            setup = self._accept(fit, start.path, run, setup)
            if is_other or (checked and checked.has_other_validation):
                self._drop_earlier_scores(start, run, for_good=checked is not None)
        self._take_weights(start, load)
        best = self._take_results(epoch, start)

        if folder := on_main(lambda: files.make_way(epoch, start, load)):
            say(f"Earlier files of {files.name!r} were moved to {folder}")
        saver = Saver(fit, files, setup, data, self.keep, interval)
        saver.best, saver.saved = best, Position(epoch, within.batch if within else 0)
        fit.set(self, "_saver", saver)
        self._plan_epochs(fit, start, run)
        return {"epoch": epoch} if epoch else None

    def _accept(self, fit: Fit, path: Path, run: RunState, now: Setup) -> Setup:
        """Refuse other settings than the run's. Those that were left open become the run's."""
        before = run.setup
        if self._has_default_rates and len(before.lr) == len(now.lr):
            now = replace(now, lr=before.lr)
        if self.mode == "auto" and before.monitor == now.monitor and before.mode != now.mode:
            warnings.warn(
                f"The run began with mode={before.mode!r} for {now.monitor}, and goes on so. For "
                f"{now.mode!r}, start a run under another name, with load.",
                stacklevel=2,
            )
            self.watched.mode, now = before.mode, replace(now, mode=before.mode)
        lengthened = not self.resume or asks_for_more(fit, run)
        check_can_continue(path, run, self.learn, now, lengthened=lengthened)
        return now

    def _drop_earlier_scores(self, start: Checkpoint, run: RunState, *, for_good: bool) -> None:
        """Have the next scored epoch replace the best one, which stays until then."""
        run.shared["history"]["scores_from"] = run.next_epoch
        if for_good:  # the caller says so only once, and the fit may end before it saves
            content = partial(serialise, start.weights, start.optimizer or {}, run)
            on_main(lambda: self.files.write(start.path, content()))
        say(f"The validation data has changed, so only scores from epoch {run.next_epoch} count.")

    def _load_path(self) -> Path | None:
        if (load := self.load) is None:
            return None
        named = self.learn.path / self.learn.model_dir / f"{load}.pth"
        return Path(load) if Path(load).is_file() and not named.exists() else named

    def _load_weights(self, state: Mapping[str, Any], path: Path) -> None:
        try:
            load_weights(get_model(self.learn.model), state)
        except CheckpointError as error:
            raise CheckpointError(f"Can't start from {path}. {error}") from None
        connect(self.learn, trains=True)  # the weights say which normalisation they had

    def _take_weights(self, start: Checkpoint | None, load: Path | None) -> None:
        if start:
            self._load_weights(start.raw_weights, start.path)
        elif load:  # `prepare` has read it
            if not on_main(load.is_file):
                raise MissingFileError(
                    f"There are no weights at {load}. Check the name given to load."
                )
            self.learn.opt.opt.state.clear()  # its momentum belongs to other weights

    def _take_results(self, epoch: int, start: Checkpoint | None) -> Best | None:
        """Take the rows and the best model so far from the checkpoint, or else from the files."""
        history = self.history
        if start and start.run:
            history.rows[:], best = start.run.rows, start.run.best
            best = best and best._replace(weights=start.best_weights)
        else:
            history.rows[:] = on_main(lambda: rows_before(self.files.csv, history.columns, epoch))
            best = on_main(self._best_in_files)
        self.best_epoch, self.best_score = best[:2] if best else (None, None)
        return best

    def _best_in_files(self) -> Best | None:
        if not self.files.best.exists():
            return None
        origin, rows = read_origin(self.files.best), self.history.rows
        # An earlier row may have a better score, on other validation data.
        its_own = [row for row in rows if origin == (self.files.name, row[0])]
        if (row := self.watched.best_row(its_own or rows)) is None:
            return None
        try:
            return Best(row[0], row[self.watched.index], read_weights(self.files.best))
        except CheckpointError as error:
            raise CheckpointError(
                f"{error} Or move it away, to choose a new best model."
            ) from error

    def _plan_epochs(self, fit: Fit, start: Checkpoint | None, run: RunState | None) -> None:
        """Say which epochs are left, and have the state restored before the first of them."""
        epoch, batch = self._saver.saved
        lengthens = bool(self.resume and run and asks_for_more(fit, run))
        if run and lengthens:
            say(f"Lengthening {self.save!r} from {run.epochs} to {fit.epochs} epochs.")
        if epoch >= fit.epochs or (self.resume and run and run.stopped and not lengthens):
            say(f"The run {self.save!r} is finished, after {epoch} epoch(s).")
            if epoch < fit.epochs:
                more = "ask for more epochs, or " if run and run.epochs else ""
                say(f"A callback ended it. To go on, {more}swap resume for start_epoch={epoch}.")
            fit.skip_all_epochs()
        elif epoch or batch:
            say(f"Continuing {self.save!r} at epoch {epoch}{f', batch {batch}' if batch else ''}.")
        if run is None:
            epochs = (row[0] for row in self.history.rows)
            fit.rates.assume(epochs, self._saver.setup.steps, fit.epochs)
        if start:  # after the callbacks' `jump_to_epoch`, which would disturb restored state
            restore = partial(self._resume_run, fit, start, lengthens=lengthens)
            fit.at("train_ready", Order.CHECKPOINT, restore, once=True)

    def _restore(self, fit: Fit, start: Checkpoint, ranks: list[PartStates]) -> None:
        self._load_weights(start.raw_weights, start.path)
        if start.optimizer is not None:
            restore_optimizer(
                self.learn, start.optimizer, start.run.gradients if start.run else None
            )
        if start.run:
            if scheduler := fit.find(ScheduleLR):  # the restored rates are no callback's change
                scheduler.begin_at(self._saver.setup.lr)
            self._saver.restore_own(ranks)

    def _resume_run(self, fit: Fit, start: Checkpoint, *, lengthens: bool) -> None:
        if (run := start.run) is None:
            self._restore(fit, start, [])
            return
        self._saver.restore_shared(run)
        continue_rates(fit, run, self._saver.setup, lengthens=lengthens)
        # A resumed epoch calls `on_epoch_begin` again, for its effects on the model and the data.
        # So the parts first get the state with which they began it, and then the later one.
        within = run.within_epoch
        self._restore(fit, start, within.at_start if within else run.ranks)
        if within:
            resume = partial(self._resume_epoch, fit, start, run.ranks, within)
            fit.at("epoch_begin", Order.CHECKPOINT, resume, once=True)
        if leads_group():
            self.files.prune(self.keep)  # a kill may have come before it

    def _resume_epoch(
        self, fit: Fit, start: Checkpoint, ranks: list[PartStates], within: WithinEpoch
    ) -> None:
        if not isinstance(loader := self.learn.data.train_dl, PlannedLoader):
            raise CheckpointError(
                f"{start.path} was saved within an epoch, and the batches of this train_dl can't "
                "be skipped. Delete that file, to train the epoch from its start."
            )
        self._restore(fit, start, ranks)
        batch = within.batch_among(len(loader), fit.batches_per_step)
        fit.state["num_batch"] = batch
        loader.skip_to(batch)

    def on_epoch_end(self, epoch: int, stop_training: bool, **state: Any) -> None:
        if current_kind(state) is not Kind.FIT:
            return
        score = exchange(self.watched.value(self.history.rows[-1]))[0]
        to_beat = self.best_score if self.watched.counts(self.best_epoch) else None
        is_best = self.watched.improves(score, to_beat)
        self._saver.save_epoch(score if is_best else None, stopped=bool(stop_training))
        if is_best:
            self.best_epoch, self.best_score = epoch, score


class CheckedStart(FitCallback):
    """For a caller that has compared the data with the run's, so that `Checkpointer` needn't.

    Args:
        on_accepted: Runs on rank 0 once the checkpoint is accepted, so a refusal changes no file.
        has_other_validation: The validation data has changed, so earlier scores no longer count.
    """

    _order = Order.LOG

    def __init__(
        self, on_accepted: Callable[[], None] | None = None, *, has_other_validation: bool = False
    ) -> None:
        self.on_accepted, self.has_other_validation = on_accepted, has_other_validation

    def on_train_begin(self, **kwargs: Any) -> None:
        if self.on_accepted is not None and current_kind(kwargs) is Kind.FIT:
            on_main(self.on_accepted)
