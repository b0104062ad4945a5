"""Decide when a fit is saved within an epoch, alike on all ranks."""

import time
import warnings

from fastai.basic_train import Learner

from fastai_ext.base.distributed import exchange
from fastai_ext.checkpoints.policy import Interval
from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Fit, Request
from fastai_ext.loop.planned_loader import PlannedLoader
from fastai_ext.training.interruption import Termination
from fastai_ext.training.progress import Snapshot
from fastai_ext.training.saver import Saver

__all__ = ["SaveMoments"]


class SaveMoments:
    """Saves after a step, when the `interval` is over or SIGTERM has come."""

    def __init__(
        self,
        fit: Fit,
        learn: Learner,
        interval: Interval | None,
        termination: Termination,
        saver: Saver,
    ) -> None:
        self.fit, self.learn, self.interval = fit, learn, interval
        self.termination, self.saver = termination, saver
        self._saved_at = time.monotonic()
        self._before_validation: Snapshot | None = None
        self._can_save = self._cut_validation = self._ends = False
        fit.on(Event.EPOCH_STARTING, self._end_if_agreed)
        fit.on(Event.STEP_TAKEN, self._request)
        fit.on(Event.BATCH_FINISHED, self._finish_batch)
        fit.on(Event.EPOCH_FINISHING, self._save_if_cut_short)

    def start_epoch(self) -> None:
        """Look at the epoch's loader, once the callbacks have had their chance to replace it."""
        self._can_save = isinstance(self.learn.data.train_dl, PlannedLoader)
        self.termination.can_wait = self._can_save
        if self.interval and not self._can_save:
            warnings.warn(
                "checkpoint_every can't skip the batches of this train_dl, so only whole epochs "
                "are saved. Use torch's DataLoader, with a batch size, on a data set that has "
                "indices, and replace it only in on_epoch_end.",
                stacklevel=2,
            )

    def finish_epoch(self) -> None:
        """Note the epoch's own save. After a SIGTERM, the fit ends once the epoch is logged."""
        self._saved_at = time.monotonic()
        self._ends = any(exchange(self.termination.is_requested))

    def _end_if_agreed(self) -> None:
        if self._ends:
            self.termination.end()

    def _is_between_steps(self) -> bool:
        return self._can_save and self.fit.has_stepped and not self.fit.keeps_gradients

    def _request(self) -> None:
        if not self._is_between_steps():
            return
        step, seconds = len(self.fit.rate_factors), time.monotonic() - self._saved_at
        if self.termination.is_requested:
            self.fit.requests |= {Request.SAVE, Request.END}
        elif self.interval and self.interval.is_over(step, seconds):
            self.fit.requests.add(Request.SAVE)

    def _finish_batch(self) -> None:
        fit, data = self.fit, self.learn.data
        if not fit.batch.train:
            # The ranks don't meet in validation, so each leaves it by itself.
            if self.termination.is_requested and self._before_validation:
                self._cut_validation = True
                fit.stop_epoch()
            return
        if not self._can_save:
            return
        requests, fit.requests = fit.requests, set()
        if not fit.is_distributed:  # or `RankSync` has shared them
            requests = set().union(*exchange(requests))
        is_last = fit.position.batch + 1 == len(data.train_dl)
        if fit.is_stopping or (is_last and (data.empty_val or fit.skips_validation)):
            return  # the epoch's own save is next
        if is_last and self.interval and self._is_between_steps():
            self._before_validation = self.saver.progress.snapshot()
        if Request.SAVE in requests:
            self._save(self._before_validation or self.saver.progress.snapshot())
        if Request.END in requests:
            self.termination.end()

    def _save(self, snapshot: Snapshot) -> None:
        self.saver.save_within_epoch(snapshot)
        self.fit.history.set_clock(snapshot.seconds)  # `time` is without the saves
        self._saved_at = time.monotonic()

    def _save_if_cut_short(self) -> None:
        snapshot, self._before_validation = self._before_validation, None
        if snapshot and any(exchange(self._cut_validation)):
            if self.fit.average:
                self.fit.average.restore()
            self._save(snapshot)
            self.termination.end()
