"""Where predictions go, and which of the files there are ours to replace."""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastai_ext.data.listing import PREDICTION_SIGNATURE, is_prediction, list_images
from fastai_ext.data.sources.nnunet import channel_files
from fastai_ext.errors import DataError, InputError, printable, some
from fastai_ext.images import read_mask
from fastai_ext.images.geotiff import read_place

__all__ = ["Files", "identity", "map_path", "overlay_path", "plan_outputs", "signature"]

Files = tuple[Path, ...]  # one image: a file, or one for each of its bands
_SIGNED = re.compile(rf"{PREDICTION_SIGNATURE}, crc32 \w{{8}}".encode())


def overlay_path(mask_path: Path) -> Path:
    """Return where the picture of a mask over its image goes."""
    return mask_path.with_suffix(".overlay.jpg")


def map_path(image: Path, mask_path: Path) -> Path:
    """Return where a GeoTIFF's mask goes, which is never the image itself."""
    is_beside = os.path.realpath(mask_path.parent) == os.path.realpath(image.parent)
    return mask_path.with_suffix(".mask.tif" if is_beside else ".tif")


def identity(path: Path) -> tuple[int, int] | None:
    """Identify a file whatever links or letter case lead to it, or return None if there is none."""
    if not os.path.exists(path):
        return None
    status = path.stat()
    return status.st_dev, status.st_ino


def signature(mask: np.ndarray) -> str:
    """Return the comment for a mask's file. An editor may keep it, so it describes the pixels."""
    return f"{PREDICTION_SIGNATURE}, crc32 {zlib.crc32(np.ascontiguousarray(mask).data):08x}"


def _is_edited(prediction: Path) -> bool:
    with prediction.open("rb") as file:
        signed = _SIGNED.search(file.read(4096))
    if signed is None:  # an overlay, or a mask from an earlier release
        return False
    try:
        return signature(read_mask(prediction).values).encode() != signed[0]
    except DataError:  # so it isn't as we wrote it
        return True


def plan_outputs(sources: Sequence[Path], out: Path, bands: int) -> dict[Files, Path]:
    """Return the mask's path for each image.

    Raises:
        InputError: There are no images, or an output would replace a file of the user's.
    """
    if os.path.lexists(out) and not out.is_dir():
        raise InputError(printable(f"{out} is no folder. Choose another --out."))
    plan: dict[Files, Path] = {}
    for source in sources:
        if not os.path.exists(source):
            raise InputError(printable(f"There is no {source}. Check the path."))
        if not source.is_dir():
            plan[source,] = out / f"{source.stem}.png"
            continue
        images = [image for image in list_images(source) if not _is_output(image, out)]
        named = channel_files(images, bands) or {image: (image,) for image in images}
        for name, files in named.items():
            plan[files] = out / name.relative_to(source).with_suffix(".png")
    if not plan:
        raise InputError(f"There are no images in {some(sources)}. Check the path.")
    _check_replaceable(plan)
    return plan


def _is_output(image: Path, out: Path) -> bool:
    is_within = Path(os.path.realpath(image)).is_relative_to(os.path.realpath(out))
    return is_within and is_prediction(image)


def _check_replaceable(plan: dict[Files, Path]) -> None:
    """Refuse a folder that holds the user's files under our names, such as the true masks."""
    inputs = {identity(image) for files in plan for image in files} - {None}
    for (image, *_), mask in plan.items():
        targets = [mask, overlay_path(mask)]
        with suppress(DataError):  # predicting it will name the fault
            if os.path.lexists(map_path(image, mask)) and read_place(image):
                targets.append(map_path(image, mask))
        for target in targets:
            if not os.path.lexists(target) or target.is_dir():  # a folder fails only its image
                continue
            if identity(target) in inputs:
                finding = "is an input"
            elif not is_prediction(target):
                finding = "is no prediction"
            elif _is_edited(target):
                finding = "was edited after it was predicted"
            else:
                continue
            raise InputError(
                printable(f"{target} {finding}, and would be overwritten. Choose another --out.")
            )
