"""An image with its mask, and where the pixels of each come from."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastai_ext.imaging.decoding import (
    RawMask,
    Survey,
    pillow,
    read_image,
    read_mask,
    read_rgb,
    survey,
)

__all__ = [
    "Decoded",
    "FileKey",
    "ImageSource",
    "MaskSource",
    "Pair",
    "Piece",
    "file_hash",
    "file_key",
    "pieces_of",
]


class MaskSource(Protocol):
    """One mask, decoded or drawn when it is needed. It must be hashable and picklable."""

    @property
    def name(self) -> str:
        """What an error calls this mask."""

    def read(self) -> RawMask:
        """Return the stored values, or raise a `DataError`."""

    def cache_key(self) -> Sequence[object]:
        """Return plain values that change whenever `read` would return something else."""


class Piece(NamedTuple):
    """One of the shapes or files that make a mask: its stored value, and its pixels in a window."""

    value: int
    top: int
    left: int
    pixels: np.ndarray
    is_outline: bool = False  # from a tool in which one shape is painted over another

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and columns of the mask that `pixels` are of."""
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


def pieces_of(source: MaskSource, shape: Sequence[int]) -> list[Piece]:
    """Return the pieces of a mask of this shape, if it is made of several that may overlap."""
    return source.pieces((shape[0], shape[1])) if hasattr(source, "pieces") else []


class FileKey(NamedTuple):
    """What identifies a file's content. The change time also shows an edit that kept the date."""

    path: str
    size: int = -1
    modified: int = 0
    changed: int = 0


def file_key(path: Path) -> FileKey:
    """Identify a file's present content."""
    try:
        stat = os.stat(path)
    except OSError:  # a broken link, which decoding will report
        return FileKey(str(path))
    return FileKey(os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def file_hash(path: Path) -> str | None:
    """Return a hash of a file's bytes, or None if it isn't there."""
    if not os.path.isfile(path):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


class ImageSource(Protocol):
    """An image that isn't one whole image file. It must be hashable and picklable."""

    def read(self) -> np.ndarray:
        """Return the pixels as `read_image` would, or raise a `DataError`."""

    def cache_key(self) -> Sequence[object]:
        """Return plain values that change whenever `read` would return something else."""


@dataclass(frozen=True)
class Decoded:
    """The source of an image or a mask that is one file, which `decode(path, *args)` reads."""

    path: Path
    decode: Callable[..., Any] = read_mask
    args: tuple[object, ...] = ()

    @property
    def name(self) -> str:
        return str(self.path)

    def read(self) -> Any:
        return self.decode(self.path, *self.args)

    def survey(self) -> Survey:
        return survey(self.path)

    def cache_key(self) -> Sequence[object]:
        how = [] if self.decode is read_mask else [self.decode.__name__, *self.args]
        return [*file_key(self.path), *how]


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

    def survey(self) -> Survey:
        """Return what the image's file says of its pixels. A source may have a `survey` too."""
        return getattr(self.image_source or Decoded(self.image), "survey", Survey)()

    def cache_key(self) -> list[object]:
        """Identify the present content of the image and the mask."""
        image = file_key(self.image) if self.image_source is None else self.image_source.cache_key()
        return [*image, *self.mask_source.cache_key()]

    def through_pillow(self, *, mask_too: bool) -> "Pair":
        """Return a pair whose TIFFs Pillow decodes, which inverts a mask that is white at zero."""
        pair, tiffs = self, (".tif", ".tiff")
        if self.image_source is None and self.image.suffix.lower() in tiffs:
            pair = pair._replace(image_source=Decoded(self.image, read_rgb))
        if mask_too and isinstance(self.mask, Path) and self.mask.suffix.lower() in tiffs:
            pair = pair._replace(mask=Decoded(self.mask, pillow.read_mask))
        return pair

    @property
    def mask_source(self) -> MaskSource:
        """The mask as something that can be read, whether or not it is a file."""
        return Decoded(self.mask) if isinstance(self.mask, Path) else self.mask

    @property
    def files(self) -> list[Path]:
        """The image, and the mask if it is a file."""
        return [part for part in (self.image, self.mask) if isinstance(part, Path)]
