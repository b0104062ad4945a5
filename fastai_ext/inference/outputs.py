"""The files that are written for each predicted image, and where they go."""

import io
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from fastai_ext.base.files import (
    Signature,
    claim,
    encode_csv,
    remove_leftovers,
    write_bytes,
    write_text,
)
from fastai_ext.data.formats.nnunet import channel_files
from fastai_ext.data.listing import PREDICTION_SIGNATURE, is_prediction, list_images
from fastai_ext.data.predicted import SIGNED, checksum_path, is_untouched, signature_of
from fastai_ext.errors import DataError, InputError, printable, some
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.decoding import read_mask
from fastai_ext.imaging.decoding.tiff import encode_geotiff, read_place
from fastai_ext.imaging.palette import Palette, overlay
from fastai_ext.inference.polygons import encode_polygons

__all__ = ["Files", "Output", "OutputPlan", "Prediction", "identity", "plan_outputs", "write_areas"]

Files = tuple[Path, ...]  # one image: a file, or one for each of its bands
_LONGEST_JPEG = 65_500
_EDITED = "was edited after it was predicted"
_UNSIGNED = "has no checksum, so it may have been edited"


class Prediction(NamedTuple):
    """An image's file and pixels, its class ids, and if asked for, their probability in 255ths."""

    source: Path
    photo: np.ndarray
    card: ModelCard
    mask: np.ndarray
    confidence: np.ndarray = np.empty(0)


class Output(NamedTuple):
    """A kind of file: its name's ending, how ours are known, and its contents at a path."""

    ending: str
    signature: Signature
    encode: Callable[[Prediction, Path], bytes]


def _pixel_signature(pixels: np.ndarray) -> str:
    """Return the comment for a mask's file. An editor may keep it, so it describes the pixels."""
    return signature_of(np.ascontiguousarray(pixels).data)


def _check_pixels(path: Path) -> str | None:
    with path.open("rb") as file:
        if (signed := SIGNED.search(file.read(4096))) is None:  # 0.1.0 wrote none
            return _UNSIGNED
    with suppress(DataError):  # then it isn't as we wrote it
        if _pixel_signature(read_mask(path).values).encode() == signed[0]:
            return None
    return _EDITED


def _encode_mask(mask: np.ndarray, palette: Palette | None = None) -> bytes:
    """Return a PNG of bytes, with their `palette` if there is one, or else of 16-bit grey."""
    image = Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.uint16))
    if palette is not None and mask.dtype == np.uint8:
        colours = np.zeros((256, 3), np.uint8)  # Pillow cuts the ids to fit a short palette
        colours[: len(palette)] = palette[:256]
        image.putpalette(colours[: max(len(palette), int(mask.max()) + 1)].tobytes())
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", _pixel_signature(mask))
    image.save(buffer := io.BytesIO(), "PNG", pnginfo=text)
    return buffer.getvalue()


def _encode_map(found: Prediction, path: Path) -> bytes:
    place, comment = read_place(found.source), _pixel_signature(found.mask)
    return encode_geotiff(found.mask, place, found.card.palette, comment)


def _encode_overlay(found: Prediction, path: Path) -> bytes:
    blend = Image.fromarray(overlay(found.photo, found.mask, found.card.palette))
    blend.thumbnail((_LONGEST_JPEG, _LONGEST_JPEG))
    blend.save(buffer := io.BytesIO(), "JPEG", quality=90, comment=PREDICTION_SIGNATURE)
    return buffer.getvalue()


_MARK = PREDICTION_SIGNATURE.encode()
_PIXELS = Signature(_MARK, _check_pixels)
_MASK = Output(".png", _PIXELS, lambda it, _: _encode_mask(it.mask, it.card.palette))
_MAP = Output(".tif", _PIXELS, _encode_map)
_OVERLAY = Output(".overlay.jpg", Signature(_MARK), _encode_overlay)
_CONFIDENCE = Output(".confidence.png", _PIXELS, lambda it, _: _encode_mask(it.confidence))
_POLYGONS = Output(
    ".json",
    # LabelMe moves the comment to the end.
    Signature(_MARK, lambda path: None if is_untouched(path.read_bytes()) else _EDITED, reach=-1),
    lambda it, path: encode_polygons(it.mask, it.card.classes, it.source, path),
)


def _check_areas(path: Path) -> str | None:
    if not (checksums := checksum_path(path)).is_file():
        return _UNSIGNED
    return None if signature_of(path.read_bytes()).encode() in checksums.read_bytes() else _EDITED


_AREAS = Signature(rb"\A(\xef\xbb\xbf)?image,width,height,", _check_areas)


def write_areas(path: Path, classes: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write each image's path, width, height and pixels of each class, as a table."""
    if finding := _AREAS.objection(path):  # since the plan was made
        raise InputError(printable(f"{path} {finding}. Move it, and predict again."))
    content = encode_csv([["image", "width", "height", *classes], *rows], bom=True)
    earlier = signature_of(path.read_bytes()) if path.exists() else ""
    # Both signatures hold until the next time, so a kill between the two files loses nothing.
    write_text(checksum_path(path), f"{signature_of(content)}\n{earlier}\n")
    write_bytes(path, content)


@dataclass(frozen=True)
class OutputPlan:
    """What `predict_files` will write. Its length is the number of images.

    Args:
        images: Each image's outputs, by their paths.
        confidence: Whether any of them needs `Prediction.confidence`.
        areas: The table of each image's pixels of each class, if there is to be one.
    """

    images: dict[Files, dict[Path, Output]]
    confidence: bool
    areas: Path | None

    def __len__(self) -> int:
        return len(self.images)


def plan_outputs(
    sources: Sequence[Path],
    out: Path,
    bands: int,
    *,
    overlays: bool = False,
    confidence: bool = False,
    polygons: bool = False,
    areas: bool = False,
) -> OutputPlan:
    """Plan a mask in `out` for each image, and for a GeoTIFF a second with its place on the map.

    Args:
        sources: Images, and folders of them. Subfolders are kept.
        out: The folder to write to.
        bands: Those of the model, for images that have a file for each.
        overlays, confidence, polygons: Also write these beside each mask.
        areas: Also write areas.csv.

    Raises:
        InputError: There are no images, or an output would replace a file of the user's.
    """
    if os.path.lexists(out) and not out.is_dir():
        raise InputError(printable(f"{out} is no folder. Write to another place."))
    if not (names := _find_images(sources, out, bands)):
        raise InputError(f"There are no images in {some(sources)}. Check the path.")
    if polygons and (banded := [files[0] for files in names if len(files) > 1]):
        raise InputError(
            f"LabelMe names one file for an image, and {some(banded, 1)} has one for each band. "
            "Leave out the polygons, or join the bands in a TIFF."
        )
    kinds = [_MASK, *[_OVERLAY] * overlays, *[_CONFIDENCE] * confidence, *[_POLYGONS] * polygons]
    images = {files: _outputs(files[0], out / name, kinds) for files, name in names.items()}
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
    claim(taken)
    if table:
        claim({table: _AREAS})
        remove_leftovers(checksum_path(table))
    return OutputPlan(images, confidence, table)


def _find_images(sources: Sequence[Path], out: Path, bands: int) -> dict[Files, Path]:
    """Return each image's name within its source. Earlier outputs are no images."""

    def is_output(image: Path) -> bool:
        is_within = Path(os.path.realpath(image)).is_relative_to(os.path.realpath(out))
        return is_within and is_prediction(image)

    names: dict[Files, Path] = {}
    for source in sources:
        if not os.path.exists(source):
            raise InputError(printable(f"There is no {source}. Check the path."))
        if source.is_dir():
            images = [image for image in list_images(source) if not is_output(image)]
            named = channel_files(images, bands) or {image: (image,) for image in images}
            names |= {files: name.relative_to(source) for name, files in named.items()}
        else:
            names[source,] = Path(source.name)
    return names


def _outputs(image: Path, name: Path, kinds: list[Output]) -> dict[Path, Output]:
    with suppress(DataError):  # predicting it will name the fault
        if read_place(image).tags:
            is_beside = os.path.realpath(name.parent) == os.path.realpath(image.parent)
            kinds = [*kinds, _MAP._replace(ending=".mask.tif") if is_beside else _MAP]
    return {name.with_suffix(kind.ending): kind for kind in kinds}


def identity(path: Path) -> tuple[int, int] | None:
    """Identify a file whatever links or letter case lead to it, or return None if there is none."""
    if not os.path.exists(path):
        return None
    status = path.stat()
    return status.st_dev, status.st_ino
