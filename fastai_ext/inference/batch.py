"""Predict files and folders, and write their masks."""

import errno
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from fastai_ext.data.listing import PREDICTION_SIGNATURE, is_prediction
from fastai_ext.data.sources.nnunet import ChannelFiles
from fastai_ext.errors import DataError, Fault, cause_of, printable
from fastai_ext.files import atomic_write, remove_leftovers
from fastai_ext.images import read_image, read_rgb
from fastai_ext.images.geotiff import encode_geotiff, read_place
from fastai_ext.images.pixels import refusal
from fastai_ext.inference.inputs import ImageMismatch
from fastai_ext.inference.outputs import (
    Files,
    identity,
    map_path,
    overlay_path,
    plan_outputs,
    signature,
)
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


def _encode_mask(mask: np.ndarray, palette: Palette) -> bytes:
    """Return a palette PNG whose indices are the ids, or 16-bit grey for more than 256 classes."""
    image = Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.uint16))
    if mask.dtype == np.uint8:
        colours = np.zeros((256, 3), np.uint8)  # Pillow cuts the ids to fit a short palette
        colours[: len(palette)] = palette[:256]
        image.putpalette(colours[: max(len(palette), int(mask.max()) + 1)].tobytes())
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", signature(mask))
    image.save(buffer := io.BytesIO(), "PNG", pnginfo=text)
    return buffer.getvalue()


def _encode_overlay(photo: np.ndarray, mask: np.ndarray, palette: Palette) -> bytes:
    blend = Image.fromarray(overlay(photo, mask, palette))
    blend.thumbnail((_LONGEST_JPEG, _LONGEST_JPEG))
    blend.save(buffer := io.BytesIO(), "JPEG", quality=90, comment=PREDICTION_SIGNATURE)
    return buffer.getvalue()


def _predicted(
    predictor: Predictor, files: Files, target: Path, overlays: bool, options: dict[str, Any]
) -> dict[Path, bytes]:
    """Return the contents of one image's outputs, or raise a `DataError`."""
    source, palette = files[0], predictor.palette
    read = read_rgb if predictor.preprocessing.rgb_only else read_image
    try:
        photo = read(source) if len(files) == 1 else ChannelFiles(files).read()
        place = read_place(source)
        mask = predictor.predict(photo, **options)
        outputs = {target: _encode_mask(mask, palette)}
        if place is not None:
            outputs[map_path(source, target)] = encode_geotiff(
                mask, place, palette, signature(mask)
            )
        if overlays:
            outputs[overlay_path(target)] = _encode_overlay(photo, mask, palette)
    except ImageMismatch as error:
        raise refusal(source, f"doesn't fit the model. {error}", "Leave it out.") from error
    # Memory ran out, or the model's own code refuses this size.
    except (MemoryError, RuntimeError, AssertionError, cv2.error) as error:
        finding = f"can't be predicted. {cause_of(error)}"
        raise refusal(source, finding, "Leave it out, or change its size.") from error
    return outputs


def _write(source: Path, outputs: dict[Path, bytes], written: dict[object, Path]) -> None:
    """Write one image's outputs, and note in `written` whose they are, or raise a `DataError`."""
    for path in outputs:
        earlier = written.get(identity(path), source)
        if identity(earlier) != identity(source):
            raise refusal(source, f"and {earlier} would both be written to {path}.", _RENAME)
        if os.path.isfile(path) and not is_prediction(path):  # it came after the plan was made
            raise refusal(source, f"would overwrite {path}, which is no prediction.", _RENAME)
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
    predictor: Predictor, plan: dict[Files, Path], *, overlays: bool = False, **options: Any
) -> Iterator[Fault]:
    """Write the planned masks, and for a GeoTIFF a second one that keeps its place on the map.

    Yield a fault for each image that can't be read, predicted or written under its name, and
    carry on.
    """
    endings = ".png", ".overlay.jpg", ".tif", ".mask.tif"
    remove_leftovers(*(mask.with_suffix(ending) for mask in plan.values() for ending in endings))
    written: dict[object, Path] = {}
    for files, target in track(plan.items(), len(plan), "Predicting"):
        try:
            _write(files[0], _predicted(predictor, files, target, overlays, options), written)
        except DataError as error:
            yield from (Fault(*map(printable, fault)) for fault in error.faults)
