"""Read images and masks that numpy saved. Pickled objects are never loaded."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from fastai_ext.imaging.decoding.pixels import RawMask, as_mask, as_pixels, check_array, refusal

__all__ = ["deep_dtype", "read_image", "read_mask"]

_MOST_BANDS_FIRST = 16  # a longer first axis is more likely to count slices


def _bands_last(path: Path) -> np.ndarray:
    try:  # mapped, so that the shape is known before any memory is taken
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError, SyntaxError, TokenError) as error:
        raise refusal(path, f"is not an array of numbers ({error})") from error
    array = stored
    while array.ndim > 3 and 1 in (array.shape[0], array.shape[-1]):
        array = array[0] if len(array) == 1 else array[..., 0]
    if array.ndim < 2:
        raise refusal(path, f"has the shape {stored.shape}", "Save it as (H,W) or (H,W,C).")
    array = np.atleast_3d(array)
    first, last = array.shape[0], array.shape[-1]
    if array.ndim == 3 and last > 4 and first < last and first <= _MOST_BANDS_FIRST:
        array = array.transpose(1, 2, 0)
    elif array.ndim > 3 or (last > 4 and last >= min(array.shape[:2])):
        remedy = "Save each slice as a file of its own. If they are bands, save them as a TIFF."
        raise refusal(path, f"is a stack of slices, of shape {stored.shape}", remedy)
    check_array(path, array.shape, array.dtype)
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def read_image(path: Path) -> np.ndarray:
    """Return an array of `(H,W)`, `(H,W,C)` or `(C,H,W)` as `(H,W,C)` pixels."""
    return as_pixels(_bands_last(path))


def deep_dtype(path: Path) -> np.dtype:
    """Return the type of the samples in a file that is deeper than a byte."""
    return _bands_last(path).dtype


def read_mask(path: Path) -> RawMask:
    """Return an array of labels or of colours as a mask."""
    return as_mask(path, _bands_last(path))
