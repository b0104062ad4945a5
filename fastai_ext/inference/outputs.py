"""The files that are written for each predicted image, and where they go."""

import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from fastai_ext.base.files import Signature, claim
from fastai_ext.data.listing import PREDICTION_SIGNATURE
from fastai_ext.data.predicted import (
    comment_of,
    is_unchanged_mask,
    is_untouched,
    pixel_signature,
)
from fastai_ext.errors import DataError, InputError, printable, some
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.decoding.tiff import encode_geotiff
from fastai_ext.imaging.georeference import find_place, has_unread_place
from fastai_ext.imaging.palette import Palette, overlay
from fastai_ext.inference.areas import AREAS
from fastai_ext.inference.polygons import encode_polygons
from fastai_ext.inference.sources import Files, find_images

__all__ = ["Output", "OutputPlan", "Prediction", "identity", "of_other_images", "plan_outputs"]

_LONGEST_JPEG = 65_500
_NO_DATA_TAG = 42113  # GDAL's
_EDITED = "was edited after it was predicted"


class Prediction(NamedTuple):
    """What is known of one predicted image.

    Args:
        source, photo: The image's file and pixels.
        note: The `image_note` of those pixels, which each of its files carries.
        card: The model's.
        mask: The class ids.
        confidence: If asked for, their probability in 255ths.
        no_data: The mask's value where the image has no data, if it has such pixels.
    """

    source: Path
    photo: np.ndarray
    note: str
    card: ModelCard
    mask: np.ndarray
    confidence: np.ndarray = np.empty(0)
    no_data: int | None = None

    def without(self, pixels: np.ndarray | None) -> "Prediction":
        """Return the prediction with these `(H,W)` pixels as no-data, and no confidence there."""
        if pixels is None or not pixels.any():
            return self
        value = np.uint8(255) if len(self.card.classes) <= 255 else np.int32(65535)
        return self._replace(
            mask=np.where(pixels, [value], self.mask),  # NumPy 1 keeps only an array's dtype
            confidence=self.confidence * ~pixels if self.confidence.size else self.confidence,
            no_data=int(value),
        )

    @property
    def comment(self) -> str:
        """The comment in the mask's files."""
        return pixel_signature(self.mask) + self.note


class Output(NamedTuple):
    """A kind of file: its name's ending, how ours are known, and its contents at a path."""

    ending: str
    signature: Signature
    encode: Callable[[Prediction, Path], bytes]


def _check_pixels(path: Path) -> str | None:
    if (comment := comment_of(path)) == PREDICTION_SIGNATURE:  # as 0.1.0 wrote it
        return "has no checksum, so it may have been edited"
    if not is_unchanged_mask(path, comment):
        return _EDITED
    return None if ", image " in comment else "doesn't say which image it was predicted from"


def _encode_mask(
    mask: np.ndarray, palette: Palette | None = None, note: str = "", no_data: int | None = None
) -> bytes:
    """Return a PNG of bytes, with their `palette` if there is one, or else of 16-bit grey."""
    image = Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.uint16))
    if palette is not None and mask.dtype == np.uint8:
        colours = np.zeros((256, 3), np.uint8)  # Pillow cuts the ids to fit a short palette
        colours[: len(palette)] = palette[:256]
        image.putpalette(colours[: max(len(palette), int(mask.max()) + 1)].tobytes())
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", pixel_signature(mask) + note)
    options = {} if no_data is None else {"transparency": no_data}
    image.save(buffer := io.BytesIO(), "PNG", pnginfo=text, **options)
    return buffer.getvalue()


def _encode_map(found: Prediction, path: Path) -> bytes:
    place = find_place(found.source)
    if found.no_data is not None:
        place = place._replace(tags=[*place.tags, (_NO_DATA_TAG, "s", 0, str(found.no_data), True)])
    return encode_geotiff(found.mask, place, found.card.palette, found.comment)


def _encode_overlay(found: Prediction, path: Path) -> bytes:
    blend = Image.fromarray(overlay(found.photo, found.mask, found.card.palette))
    blend.thumbnail((_LONGEST_JPEG, _LONGEST_JPEG))
    comment = PREDICTION_SIGNATURE + found.note
    blend.save(buffer := io.BytesIO(), "JPEG", quality=90, comment=comment)
    return buffer.getvalue()


_MARK = PREDICTION_SIGNATURE.encode()
_PIXELS = Signature(_MARK, _check_pixels)
_MASK = Output(
    ".png", _PIXELS, lambda it, _: _encode_mask(it.mask, it.card.palette, it.note, it.no_data)
)
_MAP = Output(".tif", _PIXELS, _encode_map)
_MAP_BESIDE_IMAGE = Output(".mask.tif", _PIXELS, _encode_map)
_OVERLAY = Output(".overlay.jpg", Signature(_MARK), _encode_overlay)
_CONFIDENCE = Output(
    ".confidence.png", _PIXELS, lambda it, _: _encode_mask(it.confidence, note=it.note)
)
_POLYGONS = Output(
    ".json",
    # LabelMe moves the comment to the end.
    Signature(_MARK, lambda path: None if is_untouched(path.read_bytes()) else _EDITED, reach=-1),
    lambda it, path: encode_polygons(it.mask, it.card.classes, it.source, path, note=it.note),
)
_KINDS = _MASK, _MAP, _MAP_BESIDE_IMAGE, _OVERLAY, _CONFIDENCE, _POLYGONS


def of_other_images(mask: Path, note: str) -> Iterator[Path]:
    """Yield the predictions under a mask's name, of every kind, that lack an image's `note`."""
    for path in (mask.with_suffix(kind.ending) for kind in _KINDS):
        if (comment := comment_of(path)) and note not in comment:
            yield path


@dataclass(frozen=True)
class OutputPlan:
    """What `predict_files` will write. Its length is the number of images.

    Args:
        images: Each image's outputs, by their paths. The mask is the first.
        channel_files: Whether a single grey file is only one channel of an image.
        confidence: Whether any of them needs `Prediction.confidence`.
        areas: The table of each image's pixels of each class, if there is to be one.
    """

    images: dict[Files, dict[Path, Output]]
    channel_files: bool
    confidence: bool
    areas: Path | None

    def __len__(self) -> int:
        return len(self.images)


def plan_outputs(
    sources: Sequence[Path],
    out: Path,
    bands: int,
    *,
    channel_files: bool = False,
    overlays: bool = False,
    confidence: bool = False,
    polygons: bool = False,
    areas: bool = False,
) -> OutputPlan:
    """Plan a mask in `out` for each image, and a GeoTIFF for one that has a place on the map.

    Args:
        sources: Images, and folders of them. Subfolders are kept.
        out: The folder to write to.
        bands: Those of the model, for images that have a file for each.
        channel_files: The model learnt from such files. Otherwise they are known by their names,
            where at least one image has them all.
        overlays, confidence, polygons: Also write these beside each mask.
        areas: Also write areas.csv.

    Raises:
        InputError: There are no images, or an output would replace a file of the user's.
    """
    if os.path.lexists(out) and not out.is_dir():
        raise InputError(printable(f"{out} is no folder. Write to another place."))
    if not (names := find_images(sources, out, bands, channel_files=channel_files)):
        raise InputError(f"There are no images in {some(sources)}. Check the path.")
    if polygons and (banded := [files[0] for files in names if len(files) > 1]):
        raise InputError(
            f"LabelMe names one file for an image, and {some(banded, 1)} has one for each band. "
            "Leave out the polygons, or join the bands in a TIFF."
        )
    kinds = [_MASK, *[_OVERLAY] * overlays, *[_CONFIDENCE] * confidence, *[_POLYGONS] * polygons]
    images, unread = {}, []
    for files, name in names.items():
        is_placed, is_unread = _placed(files[0])
        is_beside = os.path.realpath((out / name).parent) == os.path.realpath(files[0].parent)
        own = [*kinds, *[_MAP_BESIDE_IMAGE if is_beside else _MAP] * is_placed]
        images[files] = {(out / name).with_suffix(kind.ending): kind for kind in own}
        unread += [files[0]] * is_unread
    if unread:
        warnings.warn(
            f"The masks of {len(unread)} image(s) won't get their position or coordinate system, "
            f"which is in GML, .aux.xml or .tab: {some(unread, 3)}. To keep it, save them as "
            "GeoTIFFs, as gdal_translate does.",
            stacklevel=2,
        )
    taken = {  # a folder in an output's place fails only its image
        path: output.signature
        for outputs in images.values()
        for path, output in outputs.items()
        if os.path.lexists(path) and not path.is_dir()
    }
    inputs = {identity(image) for files in images for image in files} - {None}
    for path in (path for path in taken if identity(path) in inputs):
        remedy = "Write to another place."
        raise InputError(printable(f"{path} is an input, and would be overwritten. {remedy}"))
    table = out / "areas.csv" if areas else None
    claim(taken | ({table: AREAS} if table else {}), shared=True)
    return OutputPlan(images, channel_files, confidence, table)


def _placed(image: Path) -> tuple[bool, bool]:
    """Return whether an image has a place on the map that can be kept, and one that can't."""
    try:
        place = find_place(image)
        return bool(place.tags), has_unread_place(image, place)
    except DataError:  # predicting it will name the fault, and the other images go on
        return True, False


def identity(path: Path) -> tuple[int, int] | None:
    """Identify a file whatever links or letter case lead to it, or return None if there is none."""
    if not os.path.exists(path):
        return None
    status = path.stat()
    return status.st_dev, status.st_ino
