"""Keep large pairs decoded in a file, from which a crop reads only its own pixels."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastai_ext.base.progress import track
from fastai_ext.data.scan import cache_folder
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import ResourceError
from fastai_ext.imaging.preprocessing import as_array, as_tensor

__all__ = ["DecodedPairs"]

_ALIGNMENT = 8


class _Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class DecodedPairs(Dataset[tuple[Tensor, Tensor]]):
    """`pairs`, of which those at `indices` are decoded now, once, for this process and its workers.

    The system deletes the file when the process ends, however that ends. The tensors
    returned are views of it: copy one before you change it.
    """

    def __init__(self, pairs: CheckedSplit, indices: Sequence[int]) -> None:
        self.pairs, self.indices = pairs, list(indices)
        self._places: dict[int, list[_Place]] = {}
        folder = cache_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (it lives with self)
            weakref.finalize(self, self._file.close)
            for index in track(self.indices, len(self.indices), "Decoding large images"):
                stamp = np.array([pairs.stamp(index)], np.int64)
                image, mask = pairs[index]
                self._places[index] = list(
                    map(self._append, (stamp, as_array(image), mask.numpy()))
                )
            self._file.flush()
        except OSError as error:
            raise ResourceError(
                f"The large images can't be kept decoded in {folder} ({error.strerror}). Point "
                "XDG_CACHE_HOME at a disk with room for all their pixels, or set "
                "data.coverage=images and data.window=null."
            ) from error
        self._memory = mmap.mmap(self._file.fileno(), 0)

    def _append(self, pixels: np.ndarray) -> _Place:
        # Written and not mapped, since a full disk would then end the process with a bus error.
        place = _Place(self._file.tell(), pixels.shape, pixels.dtype)
        self._file.write(np.ascontiguousarray(pixels).data)
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        return place

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if index not in self._places:
            return self.pairs[index]
        stamp, pixels, mask = (
            np.ndarray(place.shape, place.dtype, self._memory, place.offset)
            for place in self._places[index]
        )
        if stamp[0] != (now := self.pairs.stamp(index)):
            self.pairs[index]  # it raises, unless the files were only touched
            stamp[0] = now
        return as_tensor(pixels), torch.from_numpy(mask)

    def __reduce__(self) -> tuple:
        """A spawned worker gets the open file. Any other copy decodes for itself."""
        if get_spawning_popen() is None:
            return DecodedPairs, (self.pairs, self.indices)
        if (duplicate := getattr(reduction, "DupFd", None)) is None:  # on Windows it has a name
            return _in_worker, (self.pairs, self._places, self._file.name)
        return _in_worker, (self.pairs, self._places, duplicate(self._file.fileno()))


def _in_worker(pairs: Any, places: dict[int, list[_Place]], file: Any) -> DecodedPairs:
    decoded = DecodedPairs.__new__(DecodedPairs)
    decoded.pairs, decoded.indices, decoded._places = pairs, list(places), places
    # Windows shares a file that is deleted on closing only with those who ask for the same.
    flags = os.O_RDWR | getattr(os, "O_TEMPORARY", 0)
    descriptor = os.open(file, flags) if isinstance(file, str) else file.detach()
    decoded._memory = mmap.mmap(descriptor, 0)
    os.close(descriptor)
    return decoded
