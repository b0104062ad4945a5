"""Explain a fit that the machine ended: too little memory, or a dead worker or rank."""

import multiprocessing
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastai.basic_train import Learner
from fastai.callback import Callback
from fastai.core import first_el

from fastai_ext.base.devices import explained_out_of_memory
from fastai_ext.base.distributed import explained_loss_of_rank
from fastai_ext.data.loading.workers import shared_memory_error
from fastai_ext.errors import InputError, ResourceError, cause_of
from fastai_ext.loop.order import Order

__all__ = ["BatchSizes", "explained_failures"]

_GUARD = (
    "On this system each data worker imports the script, so put its work under `if __name__ == "
    '"__main__":`.'
)


def _size_of(batch: Any) -> str:
    return "x".join(map(str, getattr(first_el(batch), "shape", ())[2:]))


class BatchSizes(Callback):
    """Remembers the sizes of the batch that is being worked on, and not its tensors."""

    _order = Order.FIRST
    despite = ""  # set where a lower batch size is known not to help

    def __init__(self, learn: Learner) -> None:
        self.learn, self.train, self.masks = learn, True, ""
        # `segmentation_bunch` knows its crop before the first batch has been made.
        pairs = getattr(learn.data.train_ds, "__dict__", {}).get("pairs")
        self.images = "x".join(map(str, getattr(pairs, "shape", ())))

    def on_batch_begin(self, last_input: Any, last_target: Any, train: bool, **kwargs: Any) -> None:
        self.train, self.images, self.masks = train, _size_of(last_input), _size_of(last_target)

    def advice(self) -> str:
        """Say what ran out of memory, and what to lower."""
        data = self.learn.data
        if self.train:
            crop = f" and a crop of {self.images}" if self.images else ""
            work = f"in training, with the batch size {data.train_dl.batch_size}{crop}"
            remedy = "Lower the batch size and raise accumulate, or lower the crop"
        else:
            images = f" and images of {self.images}" if self.images else ""
            masks = f" for masks of {self.masks}" if self.masks not in ("", self.images) else ""
            work = f"in validation, with the batch size {data.valid_dl.batch_size}{images}{masks}"
            remedy = "Lower the batch size or the images' size"
        if self.despite:
            size = "crop, freeze layers" if self.train else "images' size, validate in windows"
            return (
                f"{work}, {self.despite}. Lower the {size}, or choose a smaller model; on a GPU, "
                "precision bf16 helps too. Or free the memory, and run it again to resume."
            )
        return (
            f"{work}. {remedy}; on a GPU, precision bf16 helps too. A run that has saved anything "
            "keeps its batch size: free the memory, and run it again to resume."
        )


@contextmanager
def explained_failures(learn: Learner) -> Iterator[BatchSizes]:
    """Turn torch's errors into `ResourceError`s. Pass the yielded callback to the fit."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise InputError(f"A new process has begun a fit while it imports the script. {_GUARD}")
    sizes = BatchSizes(learn)
    try:
        with explained_loss_of_rank(), explained_out_of_memory(sizes.advice):
            yield sizes
    except RuntimeError as error:
        if not isinstance(error, ResourceError) and "</torch_" in str(error):
            raise shared_memory_error(cause_of(error)) from error  # torch's collate names its file
        # torch raises this from a signal handler, so it can come from any line of the fit.
        if not (death := re.match(r"DataLoader worker \(pid[^.]*", str(error))):
            raise
        forks = multiprocessing.get_start_method() == "fork"
        guard = "" if forks else f"{_GUARD} Otherwise: "
        raise ResourceError(
            f"{death[0]}. {guard}The system most often kills a worker for lack of memory, and a "
            "bus error means that /dev/shm is full. Use fewer workers (num_workers, or "
            "data.workers in a config) or a smaller cache_mb, and run again to resume."
        ) from error
