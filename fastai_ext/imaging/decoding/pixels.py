"""What the decoders share: pixels in common units, a mask's stored values, and refusals."""

from math import prod
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from fastai_ext.base.limits import LABEL_VALUES, MOST_BANDS, MOST_PIXELS, MOST_SAMPLES
from fastai_ext.errors import DataError, Fault

__all__ = [
    "CHANNELS",
    "GREY",
    "UNREADABLE_FORMATS",
    "WHITES",
    "RawMask",
    "as_mask",
    "as_pixels",
    "check_array",
    "first_bytes",
    "pack",
    "refusal",
    "unknown_format",
    "unpack",
]

CHANNELS = 3  # of a photo, and of a grey image once it is decoded
GREY = 0x010101  # times a grey level, it is that level as a packed colour
WHITES = frozenset({255, 65535})  # in masks of 8 and of 16 bits
_UNLABELLED = -1
# Formats that are images to their owners, by their ending. They are refused by name, never skipped.
UNREADABLE_FORMATS = {
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "DICOM"),
    **dict.fromkeys((".nii", ".nii.gz"), "NIfTI"),
    **dict.fromkeys((".heic", ".heif"), "HEIC"),
}
_MARKS = {(128, b"DICM"): "DICOM", (344, b"n+1\0"): "NIfTI", (4, b"ftyphei"): "HEIC"}
_REMEDIES = {
    "DICOM": "Save each slice as TIFF or .npy, with pydicom for example.",
    "NIfTI": "Save each slice as TIFF or .npy, with nibabel for example.",
    "HEIC": "Convert it to JPEG or PNG, with pillow-heif for example.",
}


class RawMask(NamedTuple):
    """A mask's pixels, before they are given a meaning.

    `values` is `(H,W)`: grey levels, palette indices, or colours packed by `pack`.
    `palette` holds the packed colour of each index.
    """

    values: np.ndarray
    kind: str  # "grey", "palette" or "colour"
    palette: np.ndarray | None = None
    lossy: bool = False
    bilevel: bool = False  # one bit a pixel


def pack(rgb: np.ndarray | tuple[int, ...]) -> np.ndarray:
    """Turn `(..., 3)` colours into one integer each."""
    channels = np.asarray(rgb).astype(np.int32)
    return channels[..., 0] << 16 | channels[..., 1] << 8 | channels[..., 2]


def unpack(colour: int) -> tuple[int, int, int]:
    """Undo `pack`."""
    return colour >> 16, colour >> 8 & 255, colour & 255


def refusal(
    path: Path, finding: str, remedy: str = "Replace the file, or remove the pair."
) -> DataError:
    """Return the error for one faulty file."""
    return DataError([Fault(str(path), finding, remedy)])


def first_bytes(path: Path, count: int) -> bytes:
    """Return the start of a file, by which its format is known, or raise a `DataError`."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(count)
    except OSError as error:
        raise refusal(path, f"can't be decoded ({error})") from error


def unknown_format(path: Path) -> DataError:
    """Return the error for a file that no decoder knows, with its format's name if possible."""
    start = first_bytes(path, 512)
    names = [name for (offset, mark), name in _MARKS.items() if start.startswith(mark, offset)]
    names += [name for end, name in UNREADABLE_FORMATS.items() if str(path).lower().endswith(end)]
    if names:
        return refusal(path, f"is a {names[0]} file, which isn't read", _REMEDIES[names[0]])
    return refusal(path, "is not an image that Pillow can read" if start else "is empty")


def check_array(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse `(H,W,C)` samples that are too many or no real numbers, before they are decoded."""
    height, width, bands = shape
    if height * width > MOST_PIXELS:
        finding = f"is {width}x{height}, over the limit of {MOST_PIXELS:,} pixels"
        raise refusal(path, finding, "Cut it into tiles.")
    if prod(shape) > MOST_SAMPLES:
        finding = f"has {bands} bands of {width}x{height}, over {MOST_SAMPLES:,} values"
        raise refusal(path, finding, "Cut it into tiles.")
    if bands > MOST_BANDS:
        finding = f"has {bands:,} bands, over the limit of {MOST_BANDS:,}"
        raise refusal(path, finding, "Save it with the bands that matter.")
    if not prod(shape):
        raise refusal(path, "has no pixels")
    if dtype.kind not in "biuf":
        raise refusal(path, f"holds {dtype} values", "Save it with integers or floats.")


def as_pixels(samples: np.ndarray, *, no_data: float | None = None) -> np.ndarray:
    """Bring stored samples into the units that the whole pack works in.

    Args:
        samples: `(H,W)` or `(H,W,C)` numbers. A single band is repeated, as grey RGB.
        no_data: The stored value that becomes NaN, in data deeper than a byte.

    Returns:
        Contiguous `(H,W,C)` pixels. Bytes stay uint8, and all else is float32: floats as they are
        stored, and integers divided by 65535.
    """
    pixels = samples = np.atleast_3d(samples)
    if samples.dtype == bool:
        pixels = samples * np.uint8(255)
    elif samples.dtype != np.uint8:
        with np.errstate(over="ignore"):  # the largest float64 is a usual filler
            pixels = samples.astype(np.float32, order="C")
            if no_data is not None:
                pixels[samples == no_data] = np.nan
        if samples.dtype.kind != "f":
            pixels /= 65535
    pixels = np.ascontiguousarray(pixels)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.shape[2] == 1 else pixels


def _without_alpha(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Drop the alpha channel, unless it holds the shape that the colours lack."""
    visible, is_flat = alpha > 0, (pixels == pixels[0, 0]).all()
    if alpha.min() == alpha.max():  # all transparent is an empty layer, or alpha never filled in
        return np.zeros_like(pixels) if is_flat and not visible.any() else pixels
    if not pixels[visible].any():  # black strokes
        return alpha
    if not is_flat:
        return pixels
    is_soft = visible.all() or alpha[visible].min() != alpha.max()
    return alpha if is_soft else pixels * visible[..., None]


def _as_ids(path: Path, values: np.ndarray) -> np.ndarray:
    """Return numbers of any type as uint8 or int32."""
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values)
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < np.float64(1e38), values, _UNLABELLED)  # also NaN
        if not np.array_equal(values, np.rint(values)):
            raise refusal(path, "holds fractions, and not class ids", "Save it with integers.")
    # The largest uint32 is a usual filler, and becomes -1.
    if (
        values.dtype != np.uint32
        and max(-int(values.min()) - 1, int(values.max())) >= LABEL_VALUES.stop
    ):
        raise refusal(path, "holds values beyond 32 bits", "Save it with class ids.")
    return values.astype(np.int32, order="C")


def as_mask(path: Path, samples: np.ndarray, *, has_alpha: bool = False) -> RawMask:
    """Return `(H,W)` or `(H,W,C)` samples as grey levels or as colours.

    Raises:
        DataError: They are fractions, or bands that differ and aren't a colour.
    """
    if has_alpha:
        samples = _without_alpha(samples[..., :-1], samples[..., -1])
    if samples.ndim == 3 and (samples[..., 1:] == samples[..., :1]).all():
        samples = samples[..., 0]
    if samples.ndim == 2 and samples.dtype == bool:
        return RawMask(np.ascontiguousarray(samples) * np.uint8(255), "grey", bilevel=True)
    if samples.ndim == 2:
        return RawMask(_as_ids(path, samples), "grey")
    is_one_hot = (
        samples.max() == 1 and (samples.sum(2) == 1).all() and not samples.all((0, 1)).any()
    )
    if samples.shape[2] != CHANNELS or is_one_hot:
        finding = f"has {samples.shape[2]} bands or pages, perhaps one for each class"
        raise refusal(path, finding, "Save it as one band of class ids.")
    colours = _as_ids(path, samples)
    return RawMask(pack(colours >> 8 if colours.max() > 255 else colours), "colour")
