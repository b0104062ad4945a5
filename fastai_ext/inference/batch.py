"""Predict files and folders, and write their masks."""

import errno
import io
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from fastai_ext.base.files import atomic_write, remove_leftovers
from fastai_ext.base.progress import track
from fastai_ext.data.formats.nnunet import ChannelFiles
from fastai_ext.data.listing import PREDICTION_SIGNATURE
from fastai_ext.errors import DataError, Fault, cause_of, printable
from fastai_ext.imaging.decoding import read_image, read_rgb
from fastai_ext.imaging.decoding.geotiff import encode_geotiff, read_place
from fastai_ext.imaging.decoding.pixels import refusal
from fastai_ext.imaging.palette import Palette, overlay
from fastai_ext.inference.areas import AreaTable
from fastai_ext.inference.decision import Rows, label_dtype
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
from fastai_ext.inference.overlap import batches, started_ahead
from fastai_ext.inference.polygons import encode_polygons
from fastai_ext.inference.predictor import Predictor

__all__ = ["plan_outputs", "predict_files"]

_LONGEST_JPEG = 65_500
_GPU_BATCH = 16
_PIXELS_IN_A_BATCH = 1 << 22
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


class _Job:
    """One image, on its way from its files to its outputs."""

    def __init__(self, files: Files, target: Path) -> None:
        self.files, self.target = files, target
        self.photo = self.mask = self.levels = np.empty(0, np.uint8)
        self.faults: list[Fault] = []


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


@contextmanager
def _blamed_on(job: _Job) -> Iterator[None]:
    """Note a failure that is this image's alone, so that the others go on."""
    try:
        try:
            yield
        except ImageMismatch as error:
            finding = f"doesn't fit the model. {error}"
            raise refusal(job.files[0], finding, "Leave it out.") from error
        # Memory ran out, or the model's own code refuses this size.
        except (MemoryError, RuntimeError, AssertionError, cv2.error) as error:
            finding = f"can't be predicted. {cause_of(error)}"
            raise refusal(job.files[0], finding, "Leave it out, or change its size.") from error
    except DataError as error:
        job.faults += error.faults


def _read(job: _Job, rgb_only: bool) -> _Job:
    read, files = read_rgb if rgb_only else read_image, job.files
    with _blamed_on(job):
        job.photo = read(files[0]) if len(files) == 1 else ChannelFiles(files).read()
    return job


def _label(job: _Job, predictor: Predictor, parts: Iterable[Rows], confidence: bool) -> None:
    """Set the class ids, and each one's probability in 255ths, from one pass over the rows."""
    job.mask = np.empty(job.photo.shape[:2], label_dtype(predictor.classes))
    job.levels = np.empty(job.mask.shape if confidence else 0, np.uint8)
    for rows in parts:
        labels = rows.labels(predictor.classes, predictor.threshold)
        job.mask[rows.span] = labels.cpu().numpy()
        if confidence:
            chosen = rows.probabilities().gather(0, labels.long().unsqueeze(0))[0]
            job.levels[rows.span] = chosen.mul_(255).round_().byte().cpu().numpy()


def _predict(
    jobs: Sequence[_Job], predictor: Predictor, confidence: bool, options: dict[str, Any]
) -> Sequence[_Job]:
    if len(jobs) > 1:
        try:
            scored = predictor._scored_together([job.photo for job in jobs])
            for job, parts in zip(jobs, scored, strict=True):
                _label(job, predictor, parts, confidence)
        except (ImageMismatch, MemoryError, RuntimeError, AssertionError) as error:
            warnings.warn(f"A batch is predicted one by one. {cause_of(error)}", stacklevel=2)
        else:
            return jobs
    for job in (job for job in jobs if not job.faults):
        with _blamed_on(job):
            if confidence:
                with predictor._scored(job.photo, **options) as (_, parts):
                    _label(job, predictor, parts, confidence)
            else:
                job.mask = predictor.predict(job.photo, **options)
    return jobs


def _encoded(job: _Job, predictor: Predictor, extras: _Extras) -> dict[Path, bytes]:
    """Return the contents of one image's outputs."""
    source, target, mask, palette = job.files[0], job.target, job.mask, predictor.palette
    outputs = {target: _encode_mask(mask, palette)}
    if (place := read_place(source)) is not None:
        outputs[map_path(source, target)] = encode_geotiff(mask, place, palette, signature(mask))
    if extras.overlays:
        outputs[overlay_path(target)] = _encode_overlay(job.photo, mask, palette)
    if extras.confidence:
        outputs[confidence_path(target)] = _signed_png(Image.fromarray(job.levels), job.levels)
    if extras.polygons:
        path = polygons_path(target)
        outputs[path] = encode_polygons(mask, predictor.classes, source, path)
    return outputs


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
    batch_size: int | None = None,
    **options: Any,
) -> Iterator[Fault]:
    """Write the planned masks, and for a GeoTIFF a second one that keeps its place on the map.

    While the model works, threads read the next images and write the last ones.

    Args:
        predictor: The model, which sees each image once.
        plan: What `plan_outputs` returned.
        overlays, confidence, polygons: Also write these beside each mask.
        areas: Where to write a table of the classes' pixels in each image that was written.
        batch_size: The most images of one size that the model sees at once, where no option or
            window is in use. By default, 16 on a GPU and 1 on a CPU.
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

    size = batch_size or (_GPU_BATCH if predictor.device.type != "cpu" else 1)
    size = size if predictor._takes_batches(**options) else 1

    def room(job: _Job) -> int:
        if size == 1 or job.faults:
            return 1
        height, width = map(int, job.photo.shape[:2])
        largest = max(height * width, math.prod(predictor.preprocessing.shape_for(height, width)))
        return max(min(size, _PIXELS_IN_A_BATCH // largest), 1)

    def write(job: _Job) -> list[Fault]:
        if not job.faults:
            with _blamed_on(job):
                _write(job.files[0], _encoded(job, predictor, extras), written)
                if table is not None:
                    table.add(job.files[0], job.mask)
        return job.faults

    jobs, rgb_only = (_Job(*item) for item in plan.items()), predictor.preprocessing.rgb_only
    with ThreadPoolExecutor(min(size, 4)) as readers, ThreadPoolExecutor(1) as writer:
        reading = started_ahead(readers, lambda job: _read(job, rgb_only), jobs, size)
        groups = batches((it.result() for it in reading), lambda job: job.photo.shape, room)
        done = (job for group in groups for job in _predict(group, predictor, confidence, options))
        for writing in track(started_ahead(writer, write, done, size), len(plan), "Predicting"):
            yield from (Fault(*map(printable, fault)) for fault in writing.result())
    if table is not None:
        table.write()
