"""Choose a file's decoder by its content."""

from pathlib import Path
from typing import Literal

import numpy as np

from fastai_ext.imaging.decoding import npy, pillow, tiff
from fastai_ext.imaging.decoding.pixels import RawMask, refusal

__all__ = [
    "ARRAY_SUFFIXES",
    "IMAGE_SUFFIXES",
    "PixelType",
    "deep_pixel_type",
    "is_tiff",
    "read_image",
    "read_mask",
    "read_rgb",
]

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".jp2"}
)
PixelType = Literal["uint8", "uint16", "int16", "float32"]
ARRAY_SUFFIXES = frozenset({".npy"})
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NPY_START = b"\x93NUM"


def _start(path: Path) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4)
    except OSError as error:
        raise refusal(path, f"can't be decoded ({error})") from error


def is_tiff(path: Path) -> bool:
    """Return whether a file is a TIFF, whatever its name."""
    return _start(path) in _TIFF_STARTS


def read_image(path: Path) -> np.ndarray:
    """Return an upright `(H,W,C)` image with all its bands, in the units of `as_pixels`.

    Raises:
        DataError: The file is damaged, too large, a stack of slices or of an unknown format.
    """
    if (start := _start(path)) in _TIFF_STARTS:
        return tiff.read_image(path)
    return npy.read_image(path) if start == _NPY_START else pillow.read_image(path)


def deep_pixel_type(path: Path) -> PixelType | None:
    """Return how an image that is deeper than a byte is stored, or None for wider integers."""
    start = _start(path)
    decoder = tiff if start in _TIFF_STARTS else npy if start == _NPY_START else pillow
    dtype = decoder.deep_dtype(path)
    if dtype.kind == "f":
        return "float32"
    return None if dtype.itemsize > 2 else "int16" if dtype.kind == "i" else "uint16"


def read_rgb(path: Path) -> np.ndarray:
    """Return an image as the first release read it: a TIFF as Pillow shows it, in three bands."""
    return pillow.read_image(path) if is_tiff(path) else read_image(path)


def read_mask(path: Path) -> RawMask:
    """Return an upright mask as it is stored.

    Raises:
        DataError: As `read_image`, or the file holds fractions, or a layer for each class.
    """
    if (start := _start(path)) in _TIFF_STARTS:
        return tiff.read_mask(path)
    return npy.read_mask(path) if start == _NPY_START else pillow.read_mask(path)
