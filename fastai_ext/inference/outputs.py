"""The files that are written for each predicted image, and where they go."""

import io
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from fastai_ext.base.files import Signature, claim
from fastai_ext.data.drafts import COCO_NAME
from fastai_ext.data.listing import PREDICTION_SIGNATURE
from fastai_ext.data.predicted import (
    comment_of,
    is_unchanged_mask,
    pixel_signature,
)
from fastai_ext.errors import DataError, InputError, printable, some
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.decoding.tiff import Place, encode_geotiff
from fastai_ext.imaging.georeference import find_place, has_unread_place
from fastai_ext.imaging.palette import Palette, overlay
from fastai_ext.inference.decision import shown_labels
from fastai_ext.inference.drafts import DRAFT, encode_labelme
from fastai_ext.inference.pixel_size import PixelSize, square_metres
from fastai_ext.inference.sources import Files, find_images
from fastai_ext.inference.tables import TABLE
from fastai_ext.inference.verdict import Verdict

__all__ = [
    "ImagePlan",
    "Output",
    "OutputPlan",
    "Prediction",
    "identity",
    "of_other_images",
    "plan_outputs",
]

_LONGEST_JPEG = 65_500
_LONGEST_FOLDER = 120  # bytes
_NO_DATA_TAG = 42113  # GDAL's
_EDITED = "was edited after it was predicted"


class Prediction(NamedTuple):
    """What is known of one predicted image.

    Args:
        source, photo: The image's file and pixels.
        note: The `image_note` of those pixels, which each of its files carries.
        card: The model's.
        mask: As `Predictor.predict` returns it.
        confidence: If asked for, the probability of its labels in 255ths.
        fine_confidence: The same in 0-1, if objects are asked for.
        verdict: If asked for, what the card's rule says.
        no_data: The mask's value where the image has no data, if it has such pixels.
    """

    source: Path
    photo: np.ndarray
    note: str
    card: ModelCard
    mask: np.ndarray
    confidence: np.ndarray = np.empty(0)
    fine_confidence: np.ndarray = np.empty(0)
    verdict: Verdict | None = None
    no_data: int | None = None

    def without(self, pixels: np.ndarray | None) -> "Prediction":
        """Return the prediction with these `(H,W)` pixels as no-data, and no confidence there."""
        if pixels is None or not pixels.any():
            return self
        is_byte = self.card.overlapping or len(self.card.classes) <= 255
        value = np.uint8(255) if is_byte else np.int32(65535)
        return self._replace(
            mask=np.where(pixels, [value], self.mask),  # NumPy 1 keeps only an array's dtype
            confidence=self.confidence * ~pixels if self.confidence.size else self.confidence,
            no_data=int(value),
        )

    def layer(self, label: int) -> "Prediction":
        """Return the prediction of one of classes that overlap, as an object on black."""
        card = replace(self.card, palette=[(0, 0, 0), self.card.palette[label]])
        confidence = self.confidence[label] if self.confidence.size else self.confidence
        return self._replace(card=card, mask=self.mask[label], confidence=confidence)

    @property
    def comment(self) -> str:
        """The comment in the mask's files."""
        return pixel_signature(self.mask) + self.note


class Output(NamedTuple):
    """A kind of file: its name's ending, how ours are known, and its contents at a path."""

    ending: str
    signature: Signature
    encode: Callable[[Prediction, Path], bytes]

    def of_layer(self, label: int) -> "Output":
        """Return this kind of file for one of classes that overlap."""
        return self._replace(encode=lambda found, path: self.encode(found.layer(label), path))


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
    blend = Image.fromarray(overlay(found.photo, shown_labels(found.mask), found.card.palette))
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
    DRAFT,
    lambda it, path: encode_labelme(it.mask, it.card.classes, it.source, path, note=it.note),
)
_KINDS = _MASK, _MAP, _MAP_BESIDE_IMAGE, _OVERLAY, _CONFIDENCE, _POLYGONS


def of_other_images(masks: Iterable[Path], note: str) -> Iterator[Path]:
    """Yield the predictions under these names, of every kind, that lack an image's `note`."""
    for path in (mask.with_suffix(kind.ending) for mask in masks for kind in _KINDS):
        if (comment := comment_of(path)) and note not in comment:
            yield path


class ImagePlan(NamedTuple):
    """What is written for one image.

    Args:
        name: Its mask's path, as it is unless classes overlap.
        masks: That path, or one in each class's folder.
        outputs: Those and its other files, by their paths.
        pixel_area: That of one pixel, in the plan's unit, if it is known.
    """

    name: Path
    masks: list[Path]
    outputs: dict[Path, Output]
    pixel_area: float | None


@dataclass(frozen=True)
class OutputPlan:
    """What `predict_files` will write. Its length is the number of images.

    Args:
        images: Each image's outputs.
        channel_files: Whether a single grey file is only one channel of an image.
        confidence: Whether any of them needs `Prediction.confidence`.
        areas, objects, verdicts: Each table, if there is to be one.
        coco: The file of all the images' polygons, if there is to be one.
        min_area: The least pixels of an object in its table.
        unit: That of lengths in the world, if any image's are known.
    """

    images: dict[Files, ImagePlan]
    channel_files: bool
    confidence: bool
    areas: Path | None
    objects: Path | None
    verdicts: Path | None
    coco: Path | None
    min_area: int
    unit: str | None

    def __len__(self) -> int:
        return len(self.images)


def plan_outputs(
    sources: Sequence[Path],
    out: Path,
    bands: int,
    *,
    channel_files: bool = False,
    layers: Sequence[str] = (),
    overlays: bool = False,
    confidence: bool = False,
    polygons: bool = False,
    coco: bool = False,
    areas: bool = False,
    objects: bool = False,
    verdicts: bool = False,
    min_area: int = 0,
    pixel_size: PixelSize | None = None,
) -> OutputPlan:
    """Plan a mask in `out` for each image, and a GeoTIFF for one that has a place on the map.

    Args:
        sources: Images, and folders of them. Subfolders are kept.
        out: The folder to write to.
        bands: Those of the model, for images that have a file for each.
        channel_files: The model learnt from such files. Otherwise they are known by their names,
            where at least one image has them all.
        layers: The model's classes, if they overlap. Each gets a folder of masks.
        overlays, confidence, polygons: Also write these beside each mask.
        coco: Also write the polygons of all the images as one COCO file.
        areas, objects, verdicts: Also write areas.csv, objects.csv and verdicts.csv.
        min_area: The least pixels of an object.
        pixel_size: For the objects' areas. By default, each GeoTIFF's own.

    Raises:
        InputError: There are no images, or an output would replace a file of the user's.
    """
    if os.path.lexists(out) and not out.is_dir():
        raise InputError(printable(f"{out} is no folder. Write to another place."))
    if not (names := find_images(sources, out, bands, channel_files=channel_files)):
        raise InputError(f"There are no images in {some(sources)}. Check the path.")
    if (polygons or coco) and (banded := [files[0] for files in names if len(files) > 1]):
        raise InputError(
            f"A draft names one file for an image, and {some(banded, 1)} has one for each band. "
            "Leave out the polygons, or join the bands in a TIFF."
        )
    folders, whole = _class_folders(layers), [*[_OVERLAY] * overlays, *[_POLYGONS] * polygons]
    images, unread, unmeasured = {}, [], []
    for files, name in names.items():
        place, is_unread = _place_of(files[0])
        is_placed = place is None or bool(place.tags)
        masks = [(out / folder / name).with_suffix(_MASK.ending) for folder in folders or [""]]
        outputs = {}
        for label, mask in enumerate(masks):
            is_beside = os.path.realpath(mask.parent) == os.path.realpath(files[0].parent)
            on_map = [_MAP_BESIDE_IMAGE if is_beside else _MAP] * is_placed
            for kind in (_MASK, *[_CONFIDENCE] * confidence, *on_map):
                outputs[mask.with_suffix(kind.ending)] = kind.of_layer(label) if layers else kind
        outputs |= {(out / name).with_suffix(kind.ending): kind for kind in whole}
        area = pixel_size.side**2 if pixel_size else place and square_metres(place)
        images[files] = ImagePlan((out / name).with_suffix(_MASK.ending), masks, outputs, area)
        unread += [files[0]] * is_unread
        unmeasured += [files[0]] * (objects and bool(place and place.tags) and not area)
    _warn_of_places(unread, unmeasured)
    taken = {  # a folder in an output's place fails only its image
        path: output.signature
        for image in images.values()
        for path, output in image.outputs.items()
        if os.path.lexists(path) and not path.is_dir()
    }
    inputs = {identity(image) for files in images for image in files} - {None}
    for path in (path for path in taken if identity(path) in inputs):
        remedy = "Write to another place."
        raise InputError(printable(f"{path} is an input, and would be overwritten. {remedy}"))
    asked = {"areas": areas, "objects": objects, "verdicts": verdicts}
    tables = {name: out / f"{name}.csv" if asked[name] else None for name in asked}
    if drafts := out / COCO_NAME if coco else None:
        taken[drafts] = DRAFT
    claim(taken | dict.fromkeys(filter(None, tables.values()), TABLE), shared=True)
    is_measured = any(image.pixel_area for image in images.values())
    unit = pixel_size.unit if pixel_size else "m" if is_measured else None
    return OutputPlan(
        images, channel_files, confidence, **tables, coco=drafts, min_area=min_area, unit=unit
    )


def _class_folders(classes: Sequence[str]) -> list[str]:
    """Name a folder after each class, so that every system shows it and keeps it apart."""
    folders: dict[str, str] = {}
    for label, name in enumerate(classes):
        name = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", str(name))
        name = name.encode(errors="replace")[:_LONGEST_FOLDER].decode(errors="ignore")
        while not name or name.casefold() in folders:
            name += f"_{label}"
        folders[name.casefold()] = name
    return [*folders.values()]


def _place_of(image: Path) -> tuple[Place | None, bool]:
    """Return an image's place on the map, and whether it has one that can't be kept."""
    try:
        place = find_place(image)
        return place, has_unread_place(image, place)
    except DataError:  # predicting it will name the fault, and the other images go on
        return None, False


def _warn_of_places(unread: list[Path], unmeasured: list[Path]) -> None:
    if unread:
        warnings.warn(
            f"The masks of {len(unread)} image(s) won't get their position or coordinate system, "
            f"which is in GML, .aux.xml or .tab: {some(unread, 3)}. To keep it, save them as "
            "GeoTIFFs, as gdal_translate does.",
            stacklevel=3,
        )
    if unmeasured:
        warnings.warn(
            f"The objects of {len(unmeasured)} image(s) get no area, since their map isn't known "
            f"to be in metres or feet: {some(unmeasured, 3)}. Give the pixel size, or reproject "
            "them.",
            stacklevel=3,
        )


def identity(path: Path) -> tuple[int, int] | None:
    """Identify a file whatever links or letter case lead to it, or return None if there is none."""
    if not os.path.exists(path):
        return None
    status = path.stat()
    return status.st_dev, status.st_ino
