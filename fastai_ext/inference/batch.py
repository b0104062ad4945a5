"""Predict files and folders, and write their masks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from fastai_ext.data.listing import PREDICTION_SIGNATURE, is_prediction, list_images
from fastai_ext.data.sources.nnunet import ChannelFiles, channel_files
from fastai_ext.errors import DataError, Fault, InputError
from fastai_ext.files import atomic_write
from fastai_ext.images import read_image, read_rgb
from fastai_ext.images.geotiff import encode_geotiff, read_place
from fastai_ext.inference.inputs import ImageMismatch
from fastai_ext.inference.predictor import Predictor
from fastai_ext.palette import Palette, overlay
from fastai_ext.progress import track

__all__ = ["plan_outputs", "predict_files"]


Files = tuple[Path, ...]  # one image: a file, or one for each of its bands


def _overlay_path(mask_path: Path) -> Path:
    return mask_path.with_suffix(".overlay.jpg")


def _map_path(image: Path, mask_path: Path) -> Path:
    """Return where a GeoTIFF's mask goes, which is never the image itself."""
    is_beside = mask_path.parent.resolve() == image.parent.resolve()
    return mask_path.with_suffix(".mask.tif" if is_beside else ".tif")


def plan_outputs(sources: Sequence[Path], out: Path, bands: int) -> dict[Files, Path]:
    """Return the mask's path for each image, unless one would replace a file of the user's."""
    plan: dict[Files, Path] = {}
    for source in sources:
        if not source.exists():
            raise InputError(f"There is no {source}. Check the path.")
        if not source.is_dir():
            plan[source,] = out / f"{source.stem}.png"
            continue
        images = [
            image
            for image in list_images(source)
            if not (image.resolve().is_relative_to(out.resolve()) and is_prediction(image))
        ]
        named = channel_files(images, bands) or {image: (image,) for image in images}
        for name, files in named.items():
            plan[files] = out / name.relative_to(source).with_suffix(".png")
    if not plan:
        raise InputError(f"There are no images in {', '.join(map(str, sources))}. Check the path.")
    inputs = {_identity(image) for files in plan for image in files if image.exists()}
    source_of: dict[Path, Path] = {}
    for (image, *_), mask in plan.items():
        targets = [mask, _overlay_path(mask)]
        with suppress(DataError):  # predicting it will name the fault
            if _map_path(image, mask).exists() and read_place(image):
                targets.append(_map_path(image, mask))
        for target in targets:
            if target.exists() and _identity(target) in inputs:
                raise InputError(
                    f"{target} is an input, and would be overwritten. Choose another --out."
                )
            if target.exists() and not is_prediction(target):
                raise InputError(
                    f"{target} is no prediction, and would be overwritten. Choose another --out."
                )
        if source_of.setdefault(mask, image) != image:
            raise InputError(
                f"{source_of[mask]} and {image} would both be written to {mask}. Rename one, or "
                "predict them into different folders."
            )
    return plan


def _identity(path: Path) -> tuple[int, int]:
    """Identify a file whatever links or letter case lead to it."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _write_mask(path: Path, mask: np.ndarray, palette: Palette) -> None:
    """Write a palette PNG whose indices are the ids, or 16-bit grey for more than 256 classes."""
    image = Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.uint16))
    if mask.dtype == np.uint8:
        image.putpalette(np.array(palette, np.uint8).tobytes())
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", PREDICTION_SIGNATURE)
    with atomic_write(path) as file:
        image.save(file, "PNG", pnginfo=text)


def predict_files(
    predictor: Predictor, plan: dict[Files, Path], *, overlays: bool = False, **options: Any
) -> Iterator[Fault]:
    """Write the planned masks, and for a GeoTIFF a second one that keeps its place on the map.

    Yield a fault for each image that can't be read or doesn't fit the model, and carry on.
    """
    read = read_rgb if predictor.preprocessing.rgb_only else read_image
    for files, target in track(plan.items(), len(plan), "Predicting"):
        source = files[0]
        try:
            photo = read(source) if len(files) == 1 else ChannelFiles(files).read()
            place = read_place(source)
            mask = predictor.predict(photo, **options)
        except DataError as error:
            yield from error.faults
            continue
        except ImageMismatch as error:
            yield Fault(str(source), f"doesn't fit the model. {error}", "Leave it out.")
            continue
        _write_mask(target, mask, predictor.palette)
        if place is not None:
            with atomic_write(_map_path(source, target)) as file:
                file.write(encode_geotiff(mask, place, predictor.palette, PREDICTION_SIGNATURE))
        if overlays:
            with atomic_write(_overlay_path(target)) as file:
                blend = Image.fromarray(overlay(photo, mask, predictor.palette))
                blend.save(file, "JPEG", quality=90, comment=PREDICTION_SIGNATURE)
