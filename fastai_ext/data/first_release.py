"""Decode a run's TIFFs as the first release did, since its model learnt from those pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastai_ext.data.masks import MaskFile, file_key
from fastai_ext.data.pair import Pair
from fastai_ext.imaging.decoding import RawMask, pillow, read_rgb

__all__ = ["as_first_released"]


@dataclass(frozen=True)
class _Image:
    path: Path

    def read(self) -> np.ndarray:
        return read_rgb(self.path)

    def cache_key(self) -> Sequence[object]:
        return [*file_key(self.path), "first release"]


class _Mask(MaskFile):
    def read(self) -> RawMask:
        return pillow.read_mask(self.path)

    def cache_key(self) -> Sequence[object]:
        return [*file_key(self.path), "first release"]


def _is_named_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def as_first_released(pair: Pair, *, mask_too: bool) -> Pair:
    """Return a pair whose TIFFs go through Pillow, which inverts a mask that is white at zero."""
    if pair.image_source is None and _is_named_tiff(pair.image):
        pair = pair._replace(image_source=_Image(pair.image))
    if mask_too and isinstance(pair.mask, Path) and _is_named_tiff(pair.mask):
        pair = pair._replace(mask=_Mask(pair.mask))
    return pair
