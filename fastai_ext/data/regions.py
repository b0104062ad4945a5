"""Split a single large image into a region to train on and one to validate on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastai_ext.data.pair import Pair
from fastai_ext.imaging.decoding import RawMask

__all__ = ["SMALLEST_TO_SPLIT", "split_by_region"]

SMALLEST_TO_SPLIT = 512  # pixels along the longer side


@dataclass(frozen=True)
class _Strip:
    """Rows or columns `start` to `stop` of a pair."""

    pair: Pair
    axis: int
    start: int
    stop: int

    @property
    def where(self) -> str:
        return f"{('rows', 'columns')[self.axis]} {self.start}-{self.stop - 1}"

    def cache_key(self) -> Sequence[object]:
        return [*self.pair.cache_key(), self.axis, self.start, self.stop]

    def _cut(self, pixels: np.ndarray) -> np.ndarray:
        span = slice(self.start, self.stop)
        return np.ascontiguousarray(pixels[:, span] if self.axis else pixels[span])


class _ImageStrip(_Strip):
    def read(self) -> np.ndarray:
        return self._cut(self.pair.read_image())


class _MaskStrip(_Strip):
    @property
    def name(self) -> str:
        return f"{self.pair.mask_source.name} ({self.where})"

    def read(self) -> RawMask:
        mask = self.pair.mask_source.read()
        return mask._replace(values=self._cut(mask.values))


def split_by_region(pair: Pair, shape: tuple[int, int], fraction: float) -> tuple[Pair, Pair]:
    """Cut across the longer side, and return the first part and the last `fraction`."""
    axis = int(shape[1] > shape[0])
    cut = min(max(round(shape[axis] * (1 - fraction)), 1), shape[axis] - 1)

    def strip(start: int, stop: int) -> Pair:
        mask, image = _MaskStrip(pair, axis, start, stop), _ImageStrip(pair, axis, start, stop)
        return Pair(f"{pair.name} {mask.where}", pair.image, mask, image, pair.annotation)

    return strip(0, cut), strip(cut, shape[axis])
