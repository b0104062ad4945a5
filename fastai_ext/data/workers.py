"""DataLoader workers: keep them from one epoch to the next, and never wait for a lost batch."""

import weakref
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, get_worker_info

from fastai_ext.errors import ResourceError

__all__ = ["LastingLoader", "in_shared_memory", "shared_memory_error", "stop_workers"]

T = TypeVar("T")


def shared_memory_error(cause: str) -> ResourceError:
    """Return the error for a batch that /dev/shm has no room for."""
    return ResourceError(
        f"A data worker can't put its batch into shared memory ({cause}). Enlarge /dev/shm (docker "
        "run --shm-size=8g), or use fewer workers (num_workers, or data.workers in a config; 0 "
        "needs no shared memory), and run again to resume."
    )


def in_shared_memory(batch: T) -> T:
    """In a worker, move a batch to shared memory now.

    Left to torch, that happens in a thread whose failure the main process never hears of.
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


class LastingLoader(DataLoader):
    """A DataLoader whose workers last, until its collate or their number changes.

    With torch's `persistent_workers` alone, a second pass would also rewind one that is under way.
    """

    _idle: tuple[Any, tuple, weakref.finalize] | None = None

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
        setting = self.collate_fn, self.num_workers
        if self._idle is not None and self._idle[1] == setting:
            (iterator, _, stop), self._idle = self._idle, None
            iterator._reset(self)
        else:
            self.stop_workers()
            iterator = self._get_iterator()
            stop = weakref.finalize(self, stop_workers, iterator)
        try:
            yield from iterator
        except BaseException:  # also when the pass is abandoned
            stop()
            raise
        self.stop_workers()  # those of another pass that has ended meanwhile
        self._idle = iterator, setting, stop

    def stop_workers(self) -> None:
        """End the workers that wait for the next pass."""
        if (idle := self._idle) is not None:
            self._idle = None
            idle[2]()
