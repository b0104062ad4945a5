"""Where predictions go, and which of the files there are ours to replace."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastai_ext.data.formats.nnunet import channel_files
from fastai_ext.data.listing import is_prediction, list_images
from fastai_ext.data.predicted import SIGNED, has_signature, is_untouched, signature_of
from fastai_ext.errors import DataError, InputError, printable, some
from fastai_ext.imaging.decoding import read_mask
from fastai_ext.imaging.decoding.geotiff import read_place

__all__ = [
    "Files",
    "confidence_path",
    "identity",
    "map_path",
    "overlay_path",
    "plan_outputs",
    "polygons_path",
    "signature",
    "why_kept",
]

Files = tuple[Path, ...]  # one image: a file, or one for each of its bands
_EDITED = "was edited after it was predicted"


def overlay_path(mask_path: Path) -> Path:
    """Return where the picture of a mask over its image goes."""
    return mask_path.with_suffix(".overlay.jpg")


def confidence_path(mask_path: Path) -> Path:
    """Return where the map of a mask's confidence goes."""
    return mask_path.with_suffix(".confidence.png")


def polygons_path(mask_path: Path) -> Path:
    """Return where a mask's LabelMe file goes."""
    return mask_path.with_suffix(".json")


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
    return signature_of(np.ascontiguousarray(mask).data)


def _why_not_as_written(prediction: Path) -> str | None:
    with prediction.open("rb") as file:
        signed = SIGNED.search(file.read(4096))
    if signed is None:  # an overlay needs none, and 0.1.0 gave none to its masks
        return (
            None if prediction.suffix == ".jpg" else "has no checksum, so it may have been edited"
        )
    with suppress(DataError):  # then it isn't as we wrote it
        if signature(read_mask(prediction).values).encode() == signed[0]:
            return None
    return _EDITED


def why_kept(target: Path) -> str | None:
    """Say why the file that is at `target` may not be replaced, or return None if it may."""
    if target.suffix == ".json" and os.path.isfile(target):  # LabelMe moves the comment to the end
        text = target.read_bytes()
        if has_signature(text):
            return None if is_untouched(text) else _EDITED
    elif is_prediction(target):
        return _why_not_as_written(target)
    return "is no prediction"


def plan_outputs(
    sources: Sequence[Path],
    out: Path,
    bands: int,
    *,
    confidence: bool = False,
    polygons: bool = False,
) -> dict[Files, Path]:
    """Return the mask's path for each image. The options say what is written beside it.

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
    if polygons and (banded := [files[0] for files in plan if len(files) > 1]):
        raise InputError(
            f"LabelMe names one file for an image, and {some(banded, 1)} has one for each band. "
            "Leave out --polygons, or join the bands in a TIFF."
        )
    _check_replaceable(plan, [confidence_path] * confidence + [polygons_path] * polygons)
    return plan


def _is_output(image: Path, out: Path) -> bool:
    is_within = Path(os.path.realpath(image)).is_relative_to(os.path.realpath(out))
    return is_within and is_prediction(image)


def _check_replaceable(plan: dict[Files, Path], extras: Sequence[Callable[[Path], Path]]) -> None:
    """Refuse a folder that holds the user's files under our names, such as the true masks."""
    inputs = {identity(image) for files in plan for image in files} - {None}
    for (image, *_), mask in plan.items():
        targets = [mask, overlay_path(mask), *(path_of(mask) for path_of in extras)]
        with suppress(DataError):  # predicting it will name the fault
            if os.path.lexists(map_path(image, mask)) and read_place(image):
                targets.append(map_path(image, mask))
        for target in targets:
            if not os.path.lexists(target) or target.is_dir():  # a folder fails only its image
                continue
            if finding := "is an input" if identity(target) in inputs else why_kept(target):
                raise InputError(
                    printable(
                        f"{target} {finding}, and would be overwritten. Choose another --out."
                    )
                )
