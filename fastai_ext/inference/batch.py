"""Predict files and folders, and write their masks."""

import errno
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from fastai_ext.data.listing import PREDICTION_SIGNATURE
from fastai_ext.data.sources.nnunet import ChannelFiles
from fastai_ext.errors import DataError, Fault, cause_of, printable
from fastai_ext.files import atomic_write, remove_leftovers
from fastai_ext.images import read_image, read_rgb
from fastai_ext.images.geotiff import encode_geotiff, read_place
from fastai_ext.images.pixels import refusal
from fastai_ext.inference.areas import AreaTable
from fastai_ext.inference.decision import label_dtype
from fastai_ext.inference.inputs import ImageMismatch
from fastai_ext.inference.outputs import (
    Files,
    confidence_path,
    identity,
    map_path,
    overlay_path,
    plan_outputs,
    polygons_path,
    signature,
    why_kept,
)
from fastai_ext.inference.polygons import encode_polygons
from fastai_ext.inference.predictor import Predictor
from fastai_ext.palette import Palette, overlay
from fastai_ext.progress import track

__all__ = ["plan_outputs", "predict_files"]

_LONGEST_JPEG = 65_500
# A write that fails for its name alone. A full disk would fail every image, and ends the command.
_BAD_NAME = {
    *(errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL),
    *(errno.EEXIST, errno.EISDIR, errno.ENOTDIR),
}
_RENAME = "Rename it, or predict it into another folder."


class _Extras(NamedTuple):
    """What is written beside each mask."""

    overlays: bool
    confidence: bool
    polygons: bool


def _signed_png(image: Image.Image, pixels: np.ndarray) -> bytes:
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", signature(pixels))
    image.save(buffer := io.BytesIO(), "PNG", pnginfo=text)
    return buffer.getvalue()


def _encode_mask(mask: np.ndarray, palette: Palette) -> bytes:
    """Return a palette PNG whose indices are the ids, or 16-bit grey for more than 256 classes."""
    image = Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.uint16))
    if mask.dtype == np.uint8:
        colours = np.zeros((256, 3), np.uint8)  # Pillow cuts the ids to fit a short palette
        colours[: len(palette)] = palette[:256]
        image.putpalette(colours[: max(len(palette), int(mask.max()) + 1)].tobytes())
    return _signed_png(image, mask)


def _encode_overlay(photo: np.ndarray, mask: np.ndarray, palette: Palette) -> bytes:
    blend = Image.fromarray(overlay(photo, mask, palette))
    blend.thumbnail((_LONGEST_JPEG, _LONGEST_JPEG))
    blend.save(buffer := io.BytesIO(), "JPEG", quality=90, comment=PREDICTION_SIGNATURE)
    return buffer.getvalue()


def _mask_and_confidence(
    predictor: Predictor, photo: np.ndarray, options: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the class ids, and each one's probability in 255ths, from one pass over the rows."""
    with predictor._scored(photo, **options) as (shape, parts):
        mask, levels = np.empty(shape, label_dtype(predictor.classes)), np.empty(shape, np.uint8)
        for rows in parts:
            labels = rows.labels(predictor.classes, predictor.threshold)
            chosen = rows.probabilities().gather(0, labels.long().unsqueeze(0))[0]
            mask[rows.span] = labels.cpu().numpy()
            levels[rows.span] = chosen.mul_(255).round_().byte().cpu().numpy()
    return mask, levels


def _predicted(
    predictor: Predictor, files: Files, target: Path, extras: _Extras, options: dict[str, Any]
) -> tuple[np.ndarray, dict[Path, bytes]]:
    """Return one image's mask and the contents of its outputs, or raise a `DataError`."""
    source, palette = files[0], predictor.palette
    read = read_rgb if predictor.preprocessing.rgb_only else read_image
    try:
        photo = read(source) if len(files) == 1 else ChannelFiles(files).read()
        place = read_place(source)
        if extras.confidence:
            mask, levels = _mask_and_confidence(predictor, photo, options)
        else:
            mask = predictor.predict(photo, **options)
        outputs = {target: _encode_mask(mask, palette)}
        if place is not None:
            outputs[map_path(source, target)] = encode_geotiff(
                mask, place, palette, signature(mask)
            )
        if extras.overlays:
            outputs[overlay_path(target)] = _encode_overlay(photo, mask, palette)
        if extras.confidence:
            outputs[confidence_path(target)] = _signed_png(Image.fromarray(levels), levels)
        if extras.polygons:
            path = polygons_path(target)
            outputs[path] = encode_polygons(mask, predictor.classes, source, path)
    except ImageMismatch as error:
        raise refusal(source, f"doesn't fit the model. {error}", "Leave it out.") from error
    # Memory ran out, or the model's own code refuses this size.
    except (MemoryError, RuntimeError, AssertionError, cv2.error) as error:
        finding = f"can't be predicted. {cause_of(error)}"
        raise refusal(source, finding, "Leave it out, or change its size.") from error
    return mask, outputs


def _write(source: Path, outputs: dict[Path, bytes], written: dict[object, Path]) -> None:
    """Write one image's outputs, and note in `written` whose they are, or raise a `DataError`."""
    for path in outputs:
        earlier = written.get(identity(path), source)
        if identity(earlier) != identity(source):
            raise refusal(source, f"and {earlier} would both be written to {path}.", _RENAME)
        if os.path.isfile(path) and (finding := why_kept(path)):  # since the plan was made
            raise refusal(source, f"would overwrite {path}, which {finding}.", _RENAME)
    for path, content in outputs.items():
        try:
            with atomic_write(path) as file:
                file.write(content)
        except OSError as error:
            if error.errno not in _BAD_NAME:
                raise
            finding = f"can't be written to {path} ({error.strerror})."
            raise refusal(source, finding, _RENAME) from error
        written[identity(path)] = source


def predict_files(
    predictor: Predictor,
    plan: dict[Files, Path],
    *,
    overlays: bool = False,
    confidence: bool = False,
    polygons: bool = False,
    areas: Path | None = None,
    **options: Any,
) -> Iterator[Fault]:
    """Write the planned masks, and for a GeoTIFF a second one that keeps its place on the map.

    Args:
        predictor: The model, which sees each image once.
        plan: What `plan_outputs` returned.
        overlays, confidence, polygons: Also write these beside each mask.
        areas: Where to write a table of the classes' pixels in each image that was written.
        options: Those of `Predictor.predict`.

    Yields:
        A fault for each image that can't be read, predicted or written under its name. The other
        images go on.
    """
    table = None if areas is None else AreaTable(areas, predictor.classes)
    endings = ".png", ".overlay.jpg", ".tif", ".mask.tif", ".confidence.png", ".json"
    remove_leftovers(*(mask.with_suffix(ending) for mask in plan.values() for ending in endings))
    extras = _Extras(overlays, confidence, polygons)
    written: dict[object, Path] = {}

    def predict(files: Files, target: Path) -> None:
        mask, outputs = _predicted(predictor, files, target, extras, options)
        _write(files[0], outputs, written)
        if table is not None:
            table.add(files[0], mask)

    for files, target in track(plan.items(), len(plan), "Predicting"):
        try:
            predict(files, target)
        except DataError as error:
            yield from (Fault(*map(printable, fault)) for fault in error.faults)
    if table is not None:
        table.write()
