"""Read TIFFs of any depth, layout and compression, and write masks with a place on the map."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from math import prod
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fastai_ext.errors import DataError
from fastai_ext.imaging.decoding import pillow
from fastai_ext.imaging.decoding.pixels import (
    CHANNELS,
    RawMask,
    as_mask,
    as_pixels,
    check_array,
    first_bytes,
    pack,
    refusal,
    unknown_format,
)
from fastai_ext.imaging.palette import Palette

__all__ = [
    "STARTS",
    "LastBand",
    "Survey",
    "deep_dtype",
    "encode_geotiff",
    "read_image",
    "read_mask",
    "read_place",
    "survey",
]

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 2, 3, 5, 6, 8
_PREMULTIPLIED_ALPHA = (1,)
_ALPHAS = (_PREMULTIPLIED_ALPHA, (2,))  # as extra samples
_OLD_JPEG, _JPEG = 6, 7
_ORIENTATION, _NO_DATA = 274, 42113
_SHORT = 3
_PLACE_TAGS = (33922, 34264, 34735)  # tie points, a matrix, a coordinate system
_GEO_TAGS = (
    33550,
    *_PLACE_TAGS,
    34736,
    34737,
    50844,
)  # with the scale, details and a sensor's RPCs
_MOST_UNMARKED_BANDS = 32
_ONE_SLICE = (
    "Save each slice as a file of its own. If the pages are bands, mark them as channels: "
    'tifffile.imwrite(path, bands, metadata={"axes": "CYX"}).'
)
_ONE_PAGE = "Save a mask as one page of class ids, and each slice as a file of its own."
_OPAQUE = (255, 32767, 65535)  # what GDAL writes in an alpha band, by its type
_SOFT_EDGE = 0.25  # the most of a cut-out's visible pixels that are partly transparent

# How a band looks that may be alpha or data. It is "" for an image that has no such band.
LastBand = Literal["", "constant", "opaque", "cut-out", "varied", "unclear"]


class Survey(NamedTuple):
    """What a file says of its pixels, besides their values."""

    no_data: np.ndarray | None = None  # `(H,W)` booleans, if any pixel has no data
    last_band: LastBand = ""
    stored_bands: int = 0  # with that band
    is_inverted: bool = False  # whether it is deeper than a byte, and white at zero


class _Stored(NamedTuple):
    """A file's upright `(H,W,C)` samples, and what its tags say of them."""

    samples: np.ndarray
    photometric: int
    bits: int
    has_alpha: bool  # as the last band, going by this file alone
    is_in_doubt: bool  # whether the tags leave that open
    colours: np.ndarray | None  # a palette's `(256,3)` bytes
    no_data: float | None
    lossy: bool


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a `TiffFile`, and turn any failure to decode it into a `DataError`."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            yield file
    except DataError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the parser or in a codec
        raise refusal(path, f"can't be decoded ({type(error).__name__}: {error})") from error


def _orientation_of(page: Any) -> int:
    """Return a page's orientation, as EXIF numbers it."""
    return int(page.tags.valueof(_ORIENTATION, 1))


def _upright(samples: np.ndarray, orientation: int) -> np.ndarray:
    """View `(H,W,...)` samples as their orientation tag asks."""
    turned = samples.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else samples
    rows, columns = (-1 if orientation in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return turned[::rows, ::columns]


def _main_image(path: Path, file: Any, remedy: str) -> tuple[Any, str]:
    """Return the full-size series and its axes. Overviews and thumbnails are passed over."""
    if not file.pages:  # a DICOM file may begin as a TIFF does
        raise unknown_format(path)
    wholes = [own for own in file.series if not (own.keyframe.is_reduced or own.keyframe.is_mask)]
    series, *others = wholes or file.series
    if series.is_multifile and len(file.pages) == 1:  # the other planes are images of their own
        return file.pages.first, file.pages.first.axes
    axes, shape = series.axes, series.shape
    if axes == "QYX" and shape[2] < min(*shape[:2], _MOST_UNMARKED_BANDS + 1):
        axes = "YXS"  # tifffile saves an (H,W,C) array as a page for each row
    slices = prod(length for axis, length in zip(axes, shape, strict=True) if axis not in "YXCS")
    width = series.keyframe.imagewidth
    slices += sum(len(other) for other in others if other.keyframe.imagewidth >= width)
    if slices > 1:
        raise refusal(path, f"is a stack of {slices} slices or pages", remedy)
    return series, axes


def _is_placed(page: Any) -> bool:
    return any(tag in page.tags for tag in _PLACE_TAGS)


def _declares_alpha(page: Any) -> bool:
    return page.samplesperpixel > 1 and page.extrasamples[-1:] in _ALPHAS


def _is_rgba(page: Any) -> bool:
    return (page.photometric, page.samplesperpixel, page.bitspersample) == (_RGB, 4, 8)


def _is_in_doubt(page: Any) -> bool:
    """tifffile and GDAL mark any fourth band as alpha, even infrared, and OpenCV marks none."""
    if _declares_alpha(page):
        return page.parent.is_shaped or _is_placed(page)
    return _is_rgba(page) and not page.extrasamples


def _is_alpha(page: Any, band: np.ndarray) -> bool:
    """Guess whether a page's last band is transparency. Earlier runs rely on this very guess."""
    if not _is_in_doubt(page):
        return _declares_alpha(page)
    is_mostly_opaque = 2 * np.count_nonzero(band == 255) >= np.count_nonzero(band)
    return _is_rgba(page) and bool(is_mostly_opaque)


def _look_of(stored: _Stored) -> LastBand:
    if not stored.is_in_doubt:
        return ""
    band = stored.samples[..., -1]
    low, high = band.min(), band.max()
    if low == high:
        return "opaque" if high in _OPAQUE else "constant"
    if high not in _OPAQUE:
        return "varied"
    if np.count_nonzero(band == high) < (1 - _SOFT_EDGE) * np.count_nonzero(band):
        return "varied"
    return "cut-out" if low == 0 else "unclear"


def _colours(page: Any) -> np.ndarray | None:
    if page.photometric != _PALETTE or page.bitspersample > 8:
        return None
    table, colours = page.colormap.T[:256], np.zeros((256, 3), np.uint8)
    colours[: len(table)] = table >> 8 if table.max() > 255 else table
    return colours


def _needs_conversion(page: Any) -> bool:
    """Return whether the samples are bytes of another colour space, which Pillow makes RGB."""
    return page.bitspersample == 8 and (
        page.photometric in (_CMYK, _LAB)
        or page.compression == _OLD_JPEG
        or (page.photometric == _YCBCR and page.compression != _JPEG)
        or (page.photometric == _RGB and page.extrasamples == _PREMULTIPLIED_ALPHA)
    )


def _read(path: Path, remedy_for_stacks: str) -> _Stored | None:
    with _opened(path) as file:
        image, axes = _main_image(path, file, remedy_for_stacks)
        if _needs_conversion(page := image.keyframe):
            return None
        places = axes.index("Y"), axes.index("X")
        height, width = (image.shape[place] for place in places)
        shape = height, width, image.size // (height * width)
        check_array(path, shape, image.dtype)
        if max(np.add(page.dataoffsets, page.databytecounts)) > file.filehandle.size:
            raise refusal(path, "is cut short")
        samples = np.moveaxis(image.asarray(maxworkers=1), places, (0, 1))
        samples = _upright(samples.reshape(shape), _orientation_of(page))
        no_data = page.tags.valueof(_NO_DATA)
        return _Stored(
            samples,
            page.photometric,
            page.bitspersample,
            samples.shape[2] == page.samplesperpixel and _is_alpha(page, samples[..., -1]),
            samples.shape[2] == page.samplesperpixel and _is_in_doubt(page),
            _colours(page) if samples.shape[2] == page.samplesperpixel else None,
            float(no_data.replace(",", ".")) if no_data else None,
            page.compression == _JPEG,
        )


def _drops_last_band(stored: _Stored, bands: int | None) -> bool:
    """Return whether the last band is alpha, given the number of bands that is wanted."""
    count = stored.samples.shape[2]
    if stored.is_in_doubt and bands == count:
        return False
    is_spare = bands == (CHANNELS if count == 2 else count - 1)
    return stored.has_alpha or (is_spare and _look_of(stored) not in ("", "varied"))


def read_image(path: Path, bands: int | None = None, is_early: bool = False) -> np.ndarray:
    """Return a TIFF's bands or channels as `(H,W,C)` pixels. See the package's `read_image`."""
    if (stored := _read(path, _ONE_SLICE)) is None:
        return pillow.read_image(path)
    samples = stored.samples[..., :-1] if _drops_last_band(stored, bands) else stored.samples
    if stored.colours is not None:
        return stored.colours.take(samples[..., 0], axis=0)
    is_inverted = stored.photometric == _WHITE_IS_ZERO
    if samples.dtype in (np.uint8, bool):
        if stored.bits < 8:
            samples = samples * np.uint8(255 // (2**stored.bits - 1))
        return as_pixels(~samples if is_inverted else samples)
    pixels = as_pixels(samples, no_data=stored.no_data)
    if is_inverted and not is_early:
        np.subtract((2 ** min(stored.bits, 16) - 1) / 65535, pixels, out=pixels)
    return pixels


def survey(path: Path) -> Survey:
    """Return what a TIFF says of its pixels. They are decoded only if its tags call for that."""
    with _opened(path) as file:
        page = _main_image(path, file, _ONE_SLICE)[0].keyframe
        is_placed, is_deep = _is_placed(page), page.bitspersample > 8
        may_lack_data = _NO_DATA in page.tags or (is_placed and page.dtype.kind == "f")
        needs_samples = may_lack_data or _is_in_doubt(page)
        stored_bands = page.samplesperpixel
        is_inverted = is_deep and page.photometric == _WHITE_IS_ZERO
        gaps = [  # GDAL's validity mask, which a JPEG-compressed file has in place of a value
            _upright(series.asarray() == 0, _orientation_of(page))
            for series in file.series
            if series.keyframe.is_mask and series.shape == (page.imagelength, page.imagewidth)
        ]
    last_band: LastBand = ""
    if needs_samples and (stored := _read(path, _ONE_SLICE)):
        last_band, bands = _look_of(stored), list(np.moveaxis(stored.samples, 2, 0))
        if stored.has_alpha or last_band in ("opaque", "cut-out"):
            alpha = bands.pop()
            gaps += [alpha == 0] if is_placed and last_band == "cut-out" else []
        if may_lack_data:
            gaps.append(reduce(np.logical_and, (_gaps(band, stored.no_data) for band in bands)))
    no_data = reduce(np.logical_or, gaps) if any(gap.any() for gap in gaps) else None
    return Survey(no_data, last_band, stored_bands, is_inverted)


def _gaps(band: np.ndarray, no_data: float | None) -> np.ndarray:
    with np.errstate(over="ignore"):  # the largest float64 is a usual filler
        return np.isnan(band) | (band == (np.nan if no_data is None else no_data))


def deep_dtype(path: Path) -> np.dtype:
    """Return the type of the samples in a file that is deeper than a byte."""
    with _opened(path) as file:
        return _main_image(path, file, _ONE_SLICE)[0].dtype


def read_mask(path: Path) -> RawMask:
    """Return a TIFF's stored values, however it asks for them to be displayed."""
    if (stored := _read(path, _ONE_PAGE)) is None:
        return pillow.read_mask(path)
    samples = stored.samples
    if stored.colours is not None:
        return RawMask(samples[..., 0].astype(np.uint8, order="C"), "palette", pack(stored.colours))
    has_alpha = stored.has_alpha or _look_of(stored) in ("opaque", "cut-out")
    has_spare = stored.photometric == _RGB and samples.shape[2] == 4 and not has_alpha
    if has_spare and (samples[..., 3] == samples[0, 0, 3]).all():  # it is only padding
        samples = samples[..., :3]
    return as_mask(path, samples, has_alpha=has_alpha)._replace(lossy=stored.lossy)


class Place(NamedTuple):
    """A GeoTIFF's position, as tifffile's `extratags`, and the orientation of its rows."""

    tags: list[tuple]
    orientation: int


def read_place(path: Path) -> Place:
    """Return where an image lies on the map. Only a GeoTIFF's place has tags.

    Raises:
        DataError: The file can't be read.
    """
    if first_bytes(path, 4) not in STARTS:
        return Place([], 1)
    with _opened(path) as file:
        page = file.pages.first
        found = [page.tags[code] for code in _GEO_TAGS if code in page.tags]
        tags = [
            (tag.code, tag.dtype, tag.count, own.encode() if isinstance(own, str) else own, True)
            for tag in found
            for own in [tag.value]
        ]
        return Place(tags, _orientation_of(page))


def encode_geotiff(mask: np.ndarray, place: Place, palette: Palette, description: str) -> bytes:
    """Return a GeoTIFF of upright `(H,W)` ids: with a palette, or 16-bit past 256 classes."""
    import tifffile

    colours = None
    if mask.dtype == np.uint8:
        colours = np.zeros((3, 256), np.uint16)
        colours[:, : len(palette)] = np.transpose(palette[:256]) * 257
    # The tags describe the rows as they are stored. Only the quarter turns don't undo themselves.
    stored = _upright(mask, {6: 8, 8: 6}.get(place.orientation, place.orientation))
    tifffile.imwrite(
        buffer := io.BytesIO(),
        stored.astype(np.uint16) if colours is None else stored,
        colormap=colours,
        compression="zlib",
        description=description,
        metadata=None,
        extratags=[*place.tags, (_ORIENTATION, _SHORT, 1, place.orientation, True)],
    )
    return buffer.getvalue()
