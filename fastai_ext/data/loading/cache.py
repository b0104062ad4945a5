"""Keep decoded pairs in memory that DataLoader workers share."""

import math
import shutil
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import InputError

__all__ = ["CachedPairs", "free_shared_memory"]

_ALIGNMENT = 8


class CachedPairs(Dataset[tuple[Tensor, Tensor]]):
    """A split whose first pairs are decoded only once, as many as fit in `budget` bytes.

    Each pair has its place from the start, so workers fill the cache without a lock. The tensors
    returned are views of the cache: copy one before you change it.
    """

    def __init__(self, split: CheckedSplit, budget: int) -> None:
        self.split, self._places, self.nbytes = split, [], 0
        bands, planes = split.bands, (len(split.class_pixels()),) if split.overlapping else ()
        for area, (image_dtype, mask_dtype) in zip(split.shapes, split.dtypes, strict=True):
            parts = [((*area, bands), image_dtype), ((*planes, *area), mask_dtype)]
            end, place = self.nbytes, []
            for shape, dtype in parts:
                size = math.prod(shape) * dtype.itemsize
                place.append((end, size, shape, dtype))
                end += -(-size // _ALIGNMENT) * _ALIGNMENT
            if end > budget:
                break
            self._places.append(place)
            self.nbytes = end
        # Containers often allow only 64 MB, and going past that ends in a bus error.
        if self.nbytes > (free := free_shared_memory()):
            raise InputError(
                f"The cache needs {self.nbytes >> 20} MB, but /dev/shm has {free / 2**20:.0f} MB "
                "free. Lower cache_mb, or enlarge the shared memory (docker run --shm-size)."
            )
        self._memory = torch.empty(self.nbytes, dtype=torch.uint8).share_memory_()
        # The stamp of the files that each place was filled from, or 0.
        self._filled = torch.zeros(len(self._places), dtype=torch.int64).share_memory_()

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if not 0 <= index < len(self._places):
            return self.split[index]
        pixels, mask = (
            self._memory.narrow(0, start, size).view(dtype).view(shape)
            for start, size, shape, dtype in self._places[index]
        )
        image = pixels.permute(2, 0, 1)
        if self._filled[index].item() != (stamp := self.split.stamp(index)):
            for cached, decoded in zip((image, mask), self.split[index], strict=True):
                cached.copy_(decoded)
            self._filled[index] = stamp
        return image, mask


def free_shared_memory() -> float:
    """Return the bytes of shared memory that are left, where the system limits them."""
    return shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else math.inf
