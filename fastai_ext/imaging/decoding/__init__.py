"""Decode images and masks, in whatever form they were saved."""

from fastai_ext.imaging.decoding.files import (
    ARRAY_SUFFIXES,
    IMAGE_SUFFIXES,
    PixelType,
    deep_pixel_type,
    is_tiff,
    read_image,
    read_mask,
    read_rgb,
)
from fastai_ext.imaging.decoding.pillow import rgb_pixels
from fastai_ext.imaging.decoding.pixels import (
    CHANNELS,
    GREY,
    WHITES,
    RawMask,
    as_pixels,
    pack,
    unpack,
)
from fastai_ext.imaging.decoding.unreadable import UNREADABLE_FORMATS

__all__ = [
    "ARRAY_SUFFIXES",
    "CHANNELS",
    "GREY",
    "IMAGE_SUFFIXES",
    "UNREADABLE_FORMATS",
    "WHITES",
    "PixelType",
    "RawMask",
    "as_pixels",
    "deep_pixel_type",
    "is_tiff",
    "pack",
    "read_image",
    "read_mask",
    "read_rgb",
    "rgb_pixels",
    "unpack",
]
