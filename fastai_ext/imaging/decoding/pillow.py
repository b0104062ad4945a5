"""Decode the everyday formats with Pillow, or with OpenCV where that is quicker or deeper."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from fastai_ext.errors import DataError
from fastai_ext.imaging.decoding.pixels import (
    RawMask,
    as_mask,
    as_pixels,
    check_array,
    pack,
    refusal,
    unknown_format,
)

__all__ = ["deep_dtype", "read_image", "read_mask", "rgb_pixels"]

_END_OF_JPEG = b"\xff\xd9"
_LOSSY = {"JPEG", "MPO", "AVIF"}
_DEEP_GREY = {"I", "I;16", "I;16L", "I;16B", "I;16N", "F"}
_SPREAD = {"L;2": 85, "L;4": 17}  # what Pillow multiplies grey levels of under a byte by


class _PillowLimitLifted:
    """Lift Pillow's global limit on pixels while any thread decodes; `MOST_PIXELS` applies."""

    def __init__(self) -> None:
        self._lock, self._users, self._saved = threading.Lock(), 0, Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._saved, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                Image.MAX_IMAGE_PIXELS = self._saved


_pillow_limit_lifted = _PillowLimitLifted()


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile]:
    """Open a file by its content, and turn any failure to decode it into a `DataError`."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF, and garbles one that is turned.
        with _pillow_limit_lifted, open(path, "rb") as file, Image.open(file) as image:
            check_array(path, (image.height, image.width, 1), np.dtype(np.uint8))
            yield image
    except DataError:
        raise
    except UnidentifiedImageError as error:
        raise unknown_format(path) from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise refusal(path, f"can't be decoded ({error})") from error


def _stored_layouts(image: ImageFile) -> list[str]:
    return [str(tile[3]) for tile in image.tile or ()]


def _has_deep_colour(image: ImageFile) -> bool:
    """Return whether Pillow would cut this file's 16-bit channels to 8."""
    is_deep = (";16" in layout and "BGR" not in layout for layout in _stored_layouts(image))
    return image.mode in ("RGB", "RGBA") and any(is_deep)


def _deep_colour(path: Path, *, with_alpha: bool = False) -> np.ndarray:
    flags = cv2.IMREAD_UNCHANGED if with_alpha else cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if pixels is None:
        raise refusal(path, "can't be decoded")
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA if with_alpha else cv2.COLOR_BGR2RGB)


def _is_upright(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def _turn_upright(image: Image.Image) -> None:
    if not _is_upright(image):
        ImageOps.exif_transpose(image, in_place=True)


def _plain_jpeg(path: Path, image: Image.Image) -> np.ndarray | None:
    """Decode the commonest kind of photo with OpenCV, which spares Pillow's three copies."""
    if (image.format, image.mode) != ("JPEG", "RGB") or not _is_upright(image):
        return None
    content = path.read_bytes()
    if not content.endswith(_END_OF_JPEG):  # only Pillow would notice that it was cut short
        return None
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    return cv2.imdecode(np.frombuffer(content, np.uint8), flags)


def read_image(path: Path) -> np.ndarray:
    """Return an upright `(H,W,3)` RGB photo, in the units of `as_pixels`."""
    with _opened(path) as image:
        if (pixels := _plain_jpeg(path, image)) is not None:
            return pixels
        if _has_deep_colour(image):
            return as_pixels(_deep_colour(path))
        _turn_upright(image)
        return rgb_pixels(image)


def deep_dtype(path: Path) -> np.dtype:
    """Return the type of the samples in a file that is deeper than a byte."""
    with _opened(path) as image:
        return np.dtype(np.float32 if image.mode == "F" else np.uint16)


def rgb_pixels(image: Image.Image) -> np.ndarray:
    """Return a Pillow image as `read_image` would."""
    if image.mode in _DEEP_GREY:
        return as_pixels(np.asarray(image))
    if image.mode in ("P", "PA"):  # a direct conversion warns of a palette's transparency
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _is_lossy(path: Path, image: Image.Image) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in path.read_bytes()  # the lossless form's chunk
    return image.format in _LOSSY or image.info.get("compression") in ("jpeg", "tiff_jpeg")


def read_mask(path: Path) -> RawMask:
    """Return an upright mask as it is stored."""
    with _opened(path) as image:
        if _has_deep_colour(image):
            has_alpha = image.mode == "RGBA"
            return as_mask(path, _deep_colour(path, with_alpha=has_alpha), has_alpha=has_alpha)
        lossy, spread = _is_lossy(path, image), _SPREAD.get("".join(_stored_layouts(image)))
        _turn_upright(image)
        if image.mode == "1":
            return RawMask(np.array(image.convert("L")), "grey", bilevel=True)
        if image.mode in ("P", "PA"):
            palette = np.zeros(256, np.int32)
            colours = np.reshape(image.getpalette() or [], (-1, 3))
            palette[: len(colours)] = pack(colours)
            return RawMask(
                np.array(image.getchannel(0) if image.mode == "PA" else image), "palette", palette
            )
        is_usual = image.mode in ("L", "LA", "RGB", "RGBA", *_DEEP_GREY)
        pixels = np.array(image if is_usual else image.convert("RGB"))
        if spread:
            pixels //= spread
        return as_mask(path, pixels, has_alpha=image.mode in ("LA", "RGBA"))._replace(lossy=lossy)
