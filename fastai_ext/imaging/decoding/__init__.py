"""Decode images and masks, in whatever form they were saved. The content chooses the decoder."""

from pathlib import Path
from types import ModuleType
from typing import Literal

import numpy as np

from fastai_ext.imaging.decoding import npy, pillow, tiff
from fastai_ext.imaging.decoding.pillow import rgb_pixels
from fastai_ext.imaging.decoding.pixels import (
    CHANNELS,
    GREY,
    UNREADABLE_FORMATS,
    WHITES,
    RawMask,
    as_pixels,
    first_bytes,
    pack,
    unpack,
)
from fastai_ext.imaging.decoding.tiff import LastBand, Survey

__all__ = [
    "ARRAY_SUFFIXES",
    "CHANNELS",
    "GREY",
    "IMAGE_SUFFIXES",
    "UNREADABLE_FORMATS",
    "WHITES",
    "LastBand",
    "PixelType",
    "RawMask",
    "Survey",
    "as_pixels",
    "deep_pixel_type",
    "pack",
    "read_image",
    "read_mask",
    "read_no_data",
    "read_rgb",
    "rgb_pixels",
    "survey",
    "unpack",
]

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".jp2"}
)
ARRAY_SUFFIXES = frozenset({".npy"})
PixelType = Literal["uint8", "uint16", "int16", "float32"]


def _decoder(path: Path) -> ModuleType:
    """Return the module with this file's `read_image`, `read_mask` and `deep_dtype`."""
    start = first_bytes(path, 4)
    return tiff if start in tiff.STARTS else npy if start == b"\x93NUM" else pillow


def read_image(path: Path, bands: int | None = None, is_early: bool = False) -> np.ndarray:
    """Return an upright `(H,W,C)` image with all its bands, in the units of `as_pixels`.

    Args:
        path: The file.
        bands: How many its data set or its model has. That settles a TIFF's last band where it may
            be alpha or data. Without it, the file is judged alone.
        is_early: Leave a deep TIFF that is white at zero as it is stored, as 0.2 did.

    Raises:
        DataError: The file is damaged, too large, a stack of slices or of an unknown format.
    """
    decoder = _decoder(path)
    return tiff.read_image(path, bands, is_early) if decoder is tiff else decoder.read_image(path)


def survey(path: Path) -> Survey:
    """Return what an image's file says of its pixels. Only a TIFF says anything."""
    return tiff.survey(path) if _decoder(path) is tiff else Survey()


def read_no_data(path: Path) -> np.ndarray | None:
    """Return upright `(H,W)` booleans that are true where an image has no data, or None.

    A TIFF has none where every band holds its no-data value, or where its validity mask says so.
    A GeoTIFF also has none where it is transparent, or NaN in every band.

    Raises:
        DataError: As `read_image`.
    """
    return survey(path).no_data


def read_rgb(path: Path) -> np.ndarray:
    """Return an image as the first release read it: a TIFF as Pillow shows it, in three bands."""
    return (npy if _decoder(path) is npy else pillow).read_image(path)


def read_mask(path: Path) -> RawMask:
    """Return an upright mask as it is stored.

    Raises:
        DataError: As `read_image`, or the file holds fractions, or a layer for each class.
    """
    return _decoder(path).read_mask(path)


def deep_pixel_type(path: Path) -> PixelType | None:
    """Return how an image that is deeper than a byte is stored, or None for wider integers."""
    if (dtype := _decoder(path).deep_dtype(path)).kind == "f":
        return "float32"
    return None if dtype.itemsize > 2 else "int16" if dtype.kind == "i" else "uint16"
