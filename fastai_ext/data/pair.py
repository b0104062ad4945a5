"""An image with its mask."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from fastai_ext.data.masks import MaskFile, MaskSource, file_key
from fastai_ext.imaging.decoding import read_image

__all__ = ["ImageSource", "Pair"]


class ImageSource(Protocol):
    """An image that isn't one whole image file. It must be hashable and picklable."""

    def read(self) -> np.ndarray:
        """Return the pixels as `read_image` would, or raise a `DataError`."""

    def cache_key(self) -> Sequence[object]:
        """Return plain values that change whenever `read` would return something else."""


class Pair(NamedTuple):
    """An image, its mask, and their name: the image's path in its folder, less the extension."""

    name: str
    image: Path
    mask: Path | MaskSource
    image_source: ImageSource | None = None  # then `image` is only the file that errors name
    annotation: Path | None = None  # the file whose shapes `mask` holds in memory

    def read_image(self) -> np.ndarray:
        """Return the image's `(H,W,C)` pixels."""
        return read_image(self.image) if self.image_source is None else self.image_source.read()

    def cache_key(self) -> list[object]:
        """Identify the present content of the image and the mask."""
        image = file_key(self.image) if self.image_source is None else self.image_source.cache_key()
        return [*image, *self.mask_source.cache_key()]

    @property
    def mask_source(self) -> MaskSource:
        """The mask as something that can be read, whether or not it is a file."""
        return MaskFile(self.mask) if isinstance(self.mask, Path) else self.mask

    @property
    def files(self) -> list[Path]:
        """The image, and the mask if it is a file."""
        return [part for part in (self.image, self.mask) if isinstance(part, Path)]
