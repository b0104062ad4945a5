"""Tell early how long a fit will take."""

from time import perf_counter
from typing import Any

from fastai.basic_train import Learner, LearnerCallback

from fastai_ext.base.distributed import leads_group
from fastai_ext.base.durations import duration
from fastai_ext.loop.history import say

__all__ = ["TimeLeft"]

_TIMED_SECONDS = 5


class TimeLeft(LearnerCallback):
    """Print once, within the first epoch, how long the remaining batches will take to train."""

    def __init__(self, learn: Learner) -> None:
        super().__init__(learn)
        self._start, self._timed, self._is_told = 0.0, -1, not leads_group()

    def on_batch_end(
        self, train: bool, epoch: int, n_epochs: int, num_batch: int, **kwargs: Any
    ) -> None:
        if self._is_told or not train:
            return
        self._timed += 1
        if not self._timed:  # the first batch also starts workers and builds kernels
            self._start = perf_counter()
            return
        seconds, batches = perf_counter() - self._start, len(self.learn.data.train_dl)
        if seconds >= _TIMED_SECONDS or num_batch + 1 == batches:
            left = (n_epochs - epoch) * batches - num_batch - 1
            estimate = duration(left * seconds / self._timed)
            say(f"Time left: about {estimate} for {left:,} batches, plus validation.")
            self._is_told = True
