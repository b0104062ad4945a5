"""Compose one mask from several files: one for each object, or one for each class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastai_ext.data.pair import Piece, file_key
from fastai_ext.errors import DataError, Fault, some
from fastai_ext.imaging.decoding import RawMask, read_image, read_mask

__all__ = ["SMALLER_WINS", "UNLABELLED", "ClassLayers", "ObjectLayers", "levels"]

UNLABELLED = 65535  # the id of a layer that marks pixels to ignore
SMALLER_WINS = "Where the masks of two classes overlap, the smaller one wins."
_SOFT_REMEDY = "Set threshold=128 for soft edges and JPEGs, or threshold=1 for the ids of objects."


def levels(mask: RawMask) -> np.ndarray:
    """Return a mask's `(H,W)` grey levels, or each colour's brightest channel."""
    if mask.kind == "grey":
        return mask.values
    colours = mask.values if mask.palette is None else mask.palette
    brightest = np.maximum.reduce([colours >> shift & 255 for shift in (0, 8, 16)]).astype(np.uint8)
    return brightest if mask.palette is None else brightest[mask.values]


def _read_all(files: Sequence[Path]) -> Iterator[RawMask]:
    shape = None
    for path in files:
        mask = read_mask(path)
        if mask.values.shape != (shape := shape or mask.values.shape):
            finding = f"has another size than {files[0].name}"
            raise DataError([Fault(str(path), finding, "Save each mask at its image's size.")])
        yield mask


def _blank(image: Path) -> RawMask:
    return RawMask(np.zeros(read_image(image).shape[:2], np.uint8), "grey")


@dataclass(frozen=True)
class _Layers:
    image: Path
    files: tuple[Path, ...]

    @property
    def name(self) -> str:
        return some(self.files, 1) or f"the empty mask of {self.image}"


class ObjectLayers(_Layers):
    """An image's files of one object each. Where they overlap, the higher value wins."""

    def read(self) -> RawMask:
        masks = _read_all(self.files)
        united = next(masks, None) or _blank(self.image)
        for mask in masks:
            lossy, bilevel = united.lossy or mask.lossy, united.bilevel and mask.bilevel
            if mask.kind != united.kind or np.any(mask.palette != united.palette):
                united, mask = RawMask(levels(united), "grey"), RawMask(levels(mask), "grey")
            values = np.maximum(united.values, mask.values)
            if mask.palette is not None:  # black need not be the first index
                values = np.where(levels(united) == 0, mask.values, values)
                values = np.where(levels(mask) == 0, united.values, values)
            united = united._replace(values=values, lossy=lossy, bilevel=bilevel)
        return united

    def cache_key(self) -> Sequence[object]:
        return ["objects", *map(file_key, self.files)]


@dataclass(frozen=True)
class ClassLayers(_Layers):
    """An image's black-and-white files, each with the id of its class.

    Where they overlap, the one with fewer pixels wins, so that a part isn't hidden by its whole.
    Pixels to ignore win over all.
    """

    ids: tuple[int, ...]
    threshold: int | None = None

    def read(self) -> RawMask:
        if not self.files:
            return _blank(self.image)
        layers = []
        for path, label, mask in zip(self.files, self.ids, _read_all(self.files), strict=True):
            layers.append((label, np.flatnonzero(self._inside(path, mask))))
        layers.sort(
            key=lambda layer: (layer[0] == UNLABELLED, layer[0] > 0, -len(layer[1]), layer[0])
        )
        values = np.zeros(mask.values.shape, np.uint8 if max(self.ids) < 256 else np.int32)
        for label, places in layers:
            values.put(places, label)
        return RawMask(values, "grey")

    def pieces(self, shape: tuple[int, int]) -> list[Piece]:
        """Return each file's pixels, if there are several classes."""
        if len(set(self.ids)) < 2:
            return []
        layers = zip(self.files, self.ids, _read_all(self.files), strict=True)
        return [Piece(label, 0, 0, self._inside(path, mask)) for path, label, mask in layers]

    def _inside(self, path: Path, mask: RawMask) -> np.ndarray:
        grey = levels(mask)
        top = grey.max()
        if self.threshold is not None:
            is_ones = top == 1 and not mask.lossy  # a threshold would erase a mask of 0 and 1
            return grey >= (1 if is_ones else self.threshold)
        inside = grey > 0
        if mask.lossy or (grey[inside] != top).any():
            finding = "is one class's mask, but isn't plain black and white"
            raise DataError([Fault(str(path), finding, _SOFT_REMEDY)])
        return inside

    def cache_key(self) -> Sequence[object]:
        return ["classes", self.ids, self.threshold, *map(file_key, self.files)]
