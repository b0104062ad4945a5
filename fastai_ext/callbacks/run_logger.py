"""Write a fit's CSV and its plain-text log."""

import filecmp
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any

from fastai.basic_train import Learner, LearnerCallback
from fastai.callbacks import CSVLogger

from fastai_ext.base.distributed import group_size, leads_group
from fastai_ext.base.files import write_csv
from fastai_ext.callbacks.checkpointer import Checkpointer
from fastai_ext.callbacks.rivals import refuse_other_writers
from fastai_ext.checkpoints.store import RunFiles, explained_write
from fastai_ext.checkpoints.table import holds_only
from fastai_ext.errors import CheckpointError, printable
from fastai_ext.loop.fit import Fit, Kind, current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.history import say
from fastai_ext.loop.order import Order

__all__ = ["RunLogger"]


class RunLogger(FitCallback, LearnerCallback):
    """Keep `<save>.csv` and `<save>.log` in `learn.path`.

    The CSV has a row for each epoch, at full precision, with `time` in seconds. It is replaced
    whole, so it is never torn. Only rank 0 writes.

    Args:
        learn: The Learner.
        save: The run's name.
    """

    _order = Order.LOG

    def __init__(self, learn: Learner, save: str = "bestmodel") -> None:
        super().__init__(learn)
        self.save, self._writes = save, False
        self.exclude += ["files", "_history", "_writes"]

    def _join(self, fit: Fit) -> None:
        if fit.kind is Kind.FIT:
            refuse_other_writers(fit, self, self.learn.path, self.save, CSVLogger)

    def on_train_begin(self, epoch: int, n_epochs: int, **kwargs: Any) -> None:
        if (fit := current_fit()).kind is not Kind.FIT or not leads_group():
            return
        fit.set(self, "_writes", True)
        self.files = RunFiles(self.learn.path, self.learn.model_dir, self.save)
        self._history, self._owns_csv = fit.history, False
        is_tidy = any(  # a Checkpointer has seen to the old files
            isinstance(other, Checkpointer) and other.save == self.save for other in fit.callbacks
        )
        if not is_tidy and (folder := self.files.set_aside([self.files.csv])):
            say(f"The earlier {self.files.csv.name} was moved to {folder}")
        fit.enter(self._logged_run(epoch, n_epochs))
        fit.enter(fit.writes)  # the last epoch's line comes before that of the end

    def _log(self, message: str) -> None:
        with explained_write(self.files.log):
            self.files.log.parent.mkdir(parents=True, exist_ok=True)
            with self.files.log.open("a", encoding="utf-8") as log:
                log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {printable(message)}\n")

    @contextmanager
    def _logged_run(self, epoch: int, n_epochs: int) -> Iterator[None]:
        where = f"{self.learn.data.device}, {group_size()} process(es)"
        self._log(f"Starting at epoch {epoch} of {n_epochs} on {where}")
        try:
            yield
        except BaseException as error:
            try:
                self._log(f"Stopped by {error!r}")
            except CheckpointError as log_error:  # must not hide what stopped the run
                error.add_note(str(log_error))
            raise
        self._log("Finished")

    def _keep_foreign_csv(self, rows: list[list[Any]]) -> None:
        """Move aside a CSV that holds anything but our rows, unless there is a copy of it."""
        path = self.files.csv
        if not path.exists():
            return
        copies = self.files.previous.glob("*/*.csv")
        if path.is_file() and (
            holds_only(path, self._history.columns, rows)
            or any(filecmp.cmp(path, copy, shallow=False) for copy in copies)
        ):
            return
        folder = self.files.set_aside([path])
        message = f"{path} is damaged or differs from the checkpoint. It is rebuilt; see {folder}."
        warnings.warn(printable(message), stacklevel=2)

    def _write_csv(self, rows: list[list[Any]]) -> None:
        with explained_write(self.files.csv):
            if not self._owns_csv:
                self._keep_foreign_csv(rows)
                self._owns_csv = True
            try:
                write_csv(self.files.csv, [self._history.columns, *rows])
            except PermissionError as error:  # as on Windows, while Excel shows it
                if not self.files.csv.exists():
                    raise
                message = (
                    f"{self.files.csv} can't be updated ({error.strerror}), so it lacks the last "
                    f"rows, which are in {self.files.log.name}. Close it: the next epoch writes "
                    "them all, and so does resuming."
                )
                warnings.warn(printable(message), stacklevel=2)

    def jump_to_epoch(self, epoch: int) -> None:
        if self._writes:  # the history has just been restored
            self._write_csv(self._history.rows)

    def on_epoch_end(self, epoch: int, **kwargs: Any) -> None:
        if not self._writes or current_kind(kwargs) is not Kind.FIT:
            return
        current_fit().writes.then(partial(self._write_epoch, epoch, list(self._history.rows)))

    def _write_epoch(self, epoch: int, rows: list[list[Any]]) -> None:
        self._write_csv(rows)
        named = zip(self._history.columns[1:], rows[-1][1:], strict=True)
        values = {name: value for name, value in named if value is not None}
        self._log(f"Epoch {epoch}: " + ", ".join(f"{name} {x:.6g}" for name, x in values.items()))
