"""DataLoader workers: keep them from one epoch to the next, and never wait for a lost batch."""

import os
import weakref
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, TypeVar

import cv2
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, get_worker_info

from fastai_ext.errors import ResourceError

__all__ = [
    "LastingLoader",
    "in_shared_memory",
    "shared_memory_error",
    "single_thread_in_worker",
    "stop_workers",
]

T = TypeVar("T")


def single_thread_in_worker() -> None:
    """Turn OpenCV's threads off in a DataLoader worker: the workers are the parallelism."""
    if get_worker_info() is not None and cv2.getNumThreads() > 1:
        cv2.setNumThreads(0)  # 1 would wait for the threads that the fork left behind


def shared_memory_error(cause: str) -> ResourceError:
    """Return the error for a batch that /dev/shm has no room for."""
    return ResourceError(
        f"A data worker can't put its batch into shared memory ({cause}). Enlarge /dev/shm (docker "
        "run --shm-size=8g), or use fewer workers (num_workers, or data.workers in a config; 0 "
        "needs no shared memory), and run again to resume."
    )


def in_shared_memory(batch: T) -> T:
    """In a worker, move a batch to shared memory now.

    torch would do it later, in a thread whose failure never reaches the main process.
    """
    if get_worker_info() is None:
        return batch
    tensors = [leaf for leaf in tree_leaves(batch) if type(leaf) is Tensor and not leaf.is_sparse]
    try:
        for tensor in tensors:
            tensor.share_memory_()
    except RuntimeError as error:
        raise shared_memory_error(str(error)) from None
    return batch


def stop_workers(iterator: Any) -> None:
    """End an iterator's workers now. Left to the garbage collector, each would stall it for 5 s."""
    if isinstance(iterator, Generator):  # a pass of a `LastingLoader`
        iterator.close()
    elif hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


class _Idle(NamedTuple):
    """Workers that wait for the next pass, and the `setting` in which they were started."""

    iterator: Any
    setting: tuple
    stop: weakref.finalize


def _stop_own_workers(iterator: Any, owner: int) -> None:
    if os.getpid() == owner:
        stop_workers(iterator)
    else:  # a forked process has collected its copy, and the workers aren't its own
        iterator._shutdown = True


class LastingLoader(DataLoader):
    """A DataLoader whose workers last for as long as new ones would give the same batches.

    The data set's `fingerprint()` must change whenever its samples would, or else be None.
    With torch's `persistent_workers` alone, a second pass would also rewind one that is under way.
    """

    _idle: _Idle | None = None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # As an option, it would make fastai's `dl.new(num_workers=0)` fail.
        vars(self)["persistent_workers"] = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": None}

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not (self.num_workers and self.persistent_workers):
            return self._get_iterator()
        return self._lasting_pass()

    def _lasting_pass(self) -> Iterator[Any]:
        fingerprint = self.dataset.fingerprint()  # type: ignore[attr-defined]
        setting = fingerprint, self.collate_fn, self.num_workers
        idle, self._idle = self._idle, None
        # Ctrl-C also reaches the workers that wait, and ends them without a word.
        is_alive = idle and all(worker.is_alive() for worker in idle.iterator._workers)
        if idle and is_alive and idle.setting == setting:
            iterator, _, stop = idle
            # A new iterator draws a seed, so `torch.manual_seed` repeats a pass only if this does.
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)
            iterator._reset(self)
        else:
            if idle:
                idle.stop()
            iterator = self._get_iterator()
            stop = weakref.finalize(self, _stop_own_workers, iterator, os.getpid())
        try:
            yield from iterator
        except BaseException:  # also when the pass is abandoned
            stop()
            raise
        self.stop_workers()  # those of another pass that has ended meanwhile
        self._idle = _Idle(iterator, setting, stop)
        if fingerprint is None:
            self.stop_workers()

    def stop_workers(self) -> None:
        """End the workers that wait for the next pass."""
        if (idle := self._idle) is not None:
            self._idle = None
            idle.stop()
