"""Decode photos and masks, in whatever form they were saved."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from fastai_ext.errors import DataError, Fault

__all__ = [
    "ARRAY_SUFFIXES",
    "CHANNELS",
    "GREY",
    "IMAGE_SUFFIXES",
    "MAX_PIXELS",
    "UNREADABLE_FORMATS",
    "WHITES",
    "RawMask",
    "pack",
    "read_image",
    "read_mask",
    "rgb_pixels",
    "unpack",
]

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".jp2"}
)
ARRAY_SUFFIXES = frozenset({".npy"})
# Files that are images to their owners, by their ending. They are refused by name, never skipped.
UNREADABLE_FORMATS = {
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "DICOM"),
    **dict.fromkeys((".nii", ".nii.gz"), "NIfTI"),
    **dict.fromkeys((".heic", ".heif"), "HEIC"),
}
CHANNELS = 3  # of every decoded image: red, green and blue
MAX_PIXELS = 2**29  # 23,170 squared; Pillow's own limit would refuse ordinary aerial tiles
GREY = 0x010101  # times a grey level, it is that level as a packed colour
WHITES = frozenset({255, 65535})  # in masks of 8 and of 16 bits
_END_OF_JPEG = b"\xff\xd9"
_END_OF_PNG = b"IEND\xaeB`\x82"
_LOSSY = {"JPEG", "MPO", "AVIF"}
_DEEP_GREY = {"I", "I;16", "I;16L", "I;16B", "I;16N", "F"}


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


def _refusal(
    path: Path, finding: str, remedy: str = "Replace the file, or remove the pair."
) -> DataError:
    return DataError([Fault(str(path), finding, remedy)])


class _PillowLimitLifted:
    """Lift Pillow's global limit on pixels while any thread decodes; `MAX_PIXELS` applies."""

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
        with _pillow_limit_lifted, Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                finding = (
                    f"is {image.width}x{image.height}, over the limit of {MAX_PIXELS:,} pixels"
                )
                raise _refusal(path, finding, "Cut it into tiles.")
            yield image
    except DataError:
        raise
    except UnidentifiedImageError as error:
        finding = "is not an image that Pillow can read" if path.stat().st_size else "is empty"
        raise _refusal(path, finding) from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise _refusal(path, f"can't be decoded ({error})") from error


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
        raise _refusal(path, "can't be decoded")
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


def _plain_png(path: Path, image: ImageFile) -> np.ndarray | None:
    """Decode the commonest kind of mask with OpenCV: 8-bit grey, whole, and with no metadata."""
    if image.format != "PNG" or image.info or _stored_layouts(image) != ["L"]:
        return None
    content = path.read_bytes()
    if not content.endswith(_END_OF_PNG) or b"eXIf" in content:  # it may follow the pixels
        return None
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)


def read_image(path: Path) -> np.ndarray:
    """Return an upright `(H,W,3)` RGB photo: uint8, or float32 in 0-1 where the file is deeper."""
    with _opened(path) as image:
        if (pixels := _plain_jpeg(path, image)) is not None:
            return pixels
        if _has_deep_colour(image):
            return _deep_colour(path).astype(np.float32) / 65535
        _turn_upright(image)
        return rgb_pixels(image, path)


def rgb_pixels(image: Image.Image, path: Path) -> np.ndarray:
    """Return a Pillow image as `read_image` would. `path` names it in an error."""
    if image.mode in _DEEP_GREY:
        grey = np.asarray(image).astype(np.float32) / (1 if image.mode == "F" else 65535)
        if not (grey.min() >= 0 and grey.max() <= 1):
            remedy = "Save it with 16-bit integers, or with floats from 0 to 1."
            raise _refusal(path, "has values of no known range", remedy)
        return np.dstack([grey] * CHANNELS)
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
        if (pixels := _plain_png(path, image)) is not None:
            return RawMask(pixels, "grey")
        if _has_deep_colour(image):
            return _from_channels(path, _deep_colour(path, with_alpha=image.mode == "RGBA"))
        lossy = _is_lossy(path, image)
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
        return _from_channels(path, pixels)._replace(lossy=lossy)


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


def _from_channels(path: Path, pixels: np.ndarray) -> RawMask:
    if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
        pixels = _without_alpha(pixels[..., :-1], pixels[..., -1])
    if pixels.ndim == 3:
        if not (pixels == pixels[..., :1]).all():
            return RawMask(pack(pixels if pixels.dtype == np.uint8 else pixels >> 8), "colour")
        pixels = pixels[..., 0]
    if pixels.dtype.kind == "f" and not np.array_equal(pixels, np.rint(pixels)):
        raise _refusal(path, "holds fractions, and not class ids", "Save it with integers.")
    return RawMask(pixels if pixels.dtype == np.uint8 else pixels.astype(np.int32), "grey")
