"""Save a fit after every epoch, and continue it exactly."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastai.basic_train import Learner, LearnerCallback
from fastai.callback import Callback
from fastai.torch_core import get_model

from fastai_ext.callbacks.history import History, Mode, Monitor
from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.running import RunningFit, is_saved_fit, refuse_to_fp16
from fastai_ext.distributed import exchange, get_rank, get_world_size, is_main_process, on_main
from fastai_ext.errors import CheckpointError, InputError, MissingFileError, NonFiniteError, some
from fastai_ext.files import PathLike
from fastai_ext.models.weights import load_weights, read_weights
from fastai_ext.rng import derive_seed, get_rng_state, seed_everything, set_rng_state
from fastai_ext.training import learner_state
from fastai_ext.training.callback_state import CallbackStates
from fastai_ext.training.format import serialise
from fastai_ext.training.interruption import explained_interruption
from fastai_ext.training.retention import Keep, kept_epochs
from fastai_ext.training.setup import check_same_setup, describe_setup
from fastai_ext.training.start import Start, find_start, old_rows, tidy_files
from fastai_ext.training.store import RunFiles

__all__ = ["Checkpointer", "Preparation"]


class Checkpointer(LearnerCallback):
    """Write `<save>_<epoch>.pth` after each epoch, and keep the best by `monitor` as `<save>.pth`.

    The arguments are those of `fit_and_log`. A checkpoint holds the whole run, the history and the
    best weights included, so the other files can always be made to agree with it.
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
        self._best_weights: dict[str, Any] | None = None
        self._start: Start | None = None
        self.exclude += ["files", "history", "_fit", "_watched", "_states", "_start"]
        self.exclude += ["_best_weights"]

    def prepare(self) -> None:
        """Check `monitor`, and take the weights of `load` if that file is there."""
        self._fit = RunningFit.current()
        self.history = History.of(self._fit)
        self._watched = Monitor(self.monitor, self.mode, self.history, self.learn)
        if (path := self._load_path()) and on_main(path.is_file):  # a resumed run doesn't need it
            self._load_weights(on_main(lambda: read_weights(path)), path)

    def on_train_begin(self, n_epochs: int, **kwargs: Any) -> dict[str, int] | None:
        if not is_saved_fit(kwargs):
            return None
        self._fit = fit = RunningFit.current()
        with fit.ending_on_error():
            refuse_to_fp16(self)
            if not 0 <= self.start_epoch <= n_epochs:
                raise InputError(
                    f"start_epoch={self.start_epoch} must be from 0 to epochs={n_epochs}."
                )
            self.files = RunFiles(self.learn.path, self.learn.model_dir, self.save)
            if getattr(fit.find(Preparation), "checkpointer", None) is not self:
                self.prepare()
            self._setup = describe_setup(self.learn, fit, self._watched, n_epochs)
            self.best_epoch = self.best_score = self._best_weights = None
            self._start = start = self._begin()
            self._states = CallbackStates(self.learn, fit.handler.callbacks)
            self._saved_epochs = start.epoch
            fit.enter(explained_interruption(self._advice))

        if start.epoch >= n_epochs or (self.resume and start.run and start.run["stopped"]):
            print(f"The run {self.save!r} is finished, after {start.epoch} epoch(s).")
            if start.epoch < n_epochs:
                print(f"A callback ended it. To go on, swap resume for start_epoch={start.epoch}.")
            kwargs["pbar"].main_bar.gen = ()
        elif start.epoch:
            print(f"Continuing {self.save!r} at epoch {start.epoch}.")
        return {"epoch": start.epoch} if start.epoch else None

    def _begin(self) -> Start:
        """Everything that can be refused is, before any file is touched."""
        if is_main_process():
            self._fit.enter(self.files.claimed())
        load = self._load_path()
        start = on_main(
            lambda: find_start(
                self.files, resume=self.resume, start_epoch=self.start_epoch, can_load=bool(load)
            )
        )
        if start.run and self.mode == "auto":
            self._keep_direction(start.run["setup"]["monitor"])
        check_same_setup(self.learn, start, self._setup, may_lengthen=not self.resume)
        if start.checkpoint is not None:
            self._load_weights(start.checkpoint, start.path)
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

    def _keep_direction(self, before: str) -> None:
        """Go on as the run began, which chose its best model so, if "auto" has changed its mind."""
        watched, other = self._watched, "min" if self._watched.mode == "max" else "max"
        if before == f"{watched.name} ({other})":
            warnings.warn(
                f"The run began with mode={other!r} for {watched.name}, and goes on so. For "
                f"{watched.mode!r}, start a run under another name, with load.",
                stacklevel=2,
            )
            watched.mode, self._setup["monitor"] = other, before  # type: ignore[assignment]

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
                if self._watched.improves(value := self._watched.value(row), self.best_score):
                    self.best_epoch, self.best_score = row[0], value
        if self.best_epoch is not None and is_main_process():
            self._best_weights = read_weights(self.files.best)

    def jump_to_epoch(self, epoch: int) -> None:
        # fastai calls this after the other callbacks' jumps, which would disturb restored state.
        start, self._start = self._start, None
        if start is None or start.checkpoint is None:
            return
        with self._fit.ending_on_error():
            self._load_weights(start.checkpoint, start.path)
            if start.run:
                self._restore(start.checkpoint, start.run)
            elif "opt" in start.checkpoint:
                rates = self.learn.opt._lr
                learner_state.restore_optimizer(self.learn, start.checkpoint["opt"], None)
                self.learn.opt.lr = rates

    def _restore(self, checkpoint: dict[str, Any], run: dict[str, Any]) -> None:
        learner_state.restore_optimizer(self.learn, checkpoint["opt"], run["gradients"])
        self.history.rows[:] = run["rows"]
        if best := run["best"]:
            self.best_epoch, self.best_score = best["epoch"], best["score"]
            self._best_weights = best["weights"] or checkpoint["model"]
        handler = self._fit.handler
        vars(handler.smoothener).update(run["smoother"])
        handler.state_dict["iteration"] = run["iteration"]
        same_ranks = len(run["ranks"]) == get_world_size()
        own = run["ranks"][get_rank() if same_ranks else 0]
        self._states.load_state_dict(own["callbacks"])
        if same_ranks:
            set_rng_state(own["rng"], self.learn.data.device)
        else:
            seed_everything(derive_seed(run["iteration"], get_rank()))
        if is_main_process():
            self.files.prune(self.keep)  # a kill may have come before it

    def on_epoch_end(self, epoch: int, **state: Any) -> None:
        if not is_saved_fit(state):
            return
        if broken := learner_state.non_finite_weights(self.learn):
            raise NonFiniteError(
                f"After epoch {epoch}, batch {state['num_batch'] - 1}, there is a NaN or an "
                f"infinity in {some(broken, 3)}. That epoch was not saved. Lower lr or set clip."
            )
        rng = get_rng_state(self.learn.data.device)
        ranks = exchange({"rng": rng, "callbacks": self._states.state_dict()})
        score = exchange(self._watched.value(self.history.rows[-1]))[0]
        if self._watched.improves(score, self.best_score):
            self.best_epoch, self.best_score = epoch, score
        on_main(lambda: self._write(epoch, ranks, state))

    def _write(self, epoch: int, ranks: list[dict[str, Any]], state: dict[str, Any]) -> None:
        weights, is_best = learner_state.weights(self.learn), self.best_epoch == epoch
        best = {
            "epoch": self.best_epoch,
            "score": self.best_score,
            "weights": None if is_best else self._best_weights,
        }
        run = {
            "name": self.files.name,
            "epoch": epoch,
            "iteration": state["iteration"],
            "stopped": bool(state["stop_training"]),
            "setup": self._setup,
            "rows": self.history.rows,
            "best": None if self.best_epoch is None else best,
            "smoother": vars(self._fit.handler.smoothener),
            "gradients": learner_state.gradient_state(self.learn),
            "ranks": ranks,
        }
        content = serialise(weights, learner_state.optimizer_state(self.learn), run)
        self.files.add_checkpoint(epoch, content)  # the commit point
        self._saved_epochs = epoch + 1
        if is_best:
            self._best_weights = weights
            self.files.write(self.files.best, content)
        self.files.prune(self.keep)

    def _advice(self) -> str:
        return (
            f"{self._saved_epochs} epoch(s) of {self.save!r} are saved. To resume, run the same "
            "command again, with resume=True if it calls fit_and_log."
        )

    def on_train_end(self, exception: Any, **kwargs: Any) -> None:
        self._best_weights = None


class Preparation(Callback):
    """Prepare a Checkpointer before other callbacks open files or copy the model."""

    _order = Order.PREPARATION

    def __init__(self, checkpointer: Checkpointer) -> None:
        self.checkpointer = checkpointer

    def on_train_begin(self, **kwargs: Any) -> None:
        if is_saved_fit(kwargs):
            self.checkpointer.prepare()
