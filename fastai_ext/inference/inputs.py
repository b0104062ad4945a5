"""Take an image in any form, and say where it isn't what the model was trained on."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fastai_ext.base.files import PathLike
from fastai_ext.errors import InputError
from fastai_ext.imaging.decoding import CHANNELS, as_pixels, rgb_pixels
from fastai_ext.imaging.preprocessing import DARK, Preprocessing, as_tensor

__all__ = [
    "ImageLike",
    "ImageMismatch",
    "as_batch",
    "as_image",
    "check_all_channels",
    "scene_fault",
]

ImageLike = PathLike | Image.Image | np.ndarray | Tensor
_PASS_LEVELS = (
    "If the model learnt from such images, give Predictor preprocessing=data.preprocessing."
)
_SCENE = 4  # times the side of the training images, from which an image may be a mosaic of such


class ImageMismatch(InputError):
    """An image's bands, values or size aren't those that the model takes."""


def scene_fault(shape: Sequence[int], preprocessing: Preprocessing) -> str | None:
    """Say so if an image may be a whole scene for a model of tiles, which shrinking would ruin."""
    side, size = preprocessing.source_size, preprocessing.size
    if side is None or size is None or min(shape) < _SCENE * max(side, size):
        return None
    whole = "native" if size == side else round(min(shape) * size / side)
    return (
        f"The image's shorter side is {min(shape):,} pixels, and that of all the model's images "
        f"was {side}. If those are tiles of such scenes, set size={whole} and window={size}. If it "
        f"is the same kind of view in more pixels, set size={size}."
    )


def check_all_channels(pixels: np.ndarray) -> None:
    """Raise `ImageMismatch` if one file's `(H,W,C)` pixels are grey, as a single channel's are."""
    if np.array_equal(pixels[..., 1:], pixels[..., :-1], equal_nan=True):
        raise ImageMismatch(
            "The file is grey, and the model learnt from a file for each of several channels. It "
            "takes a case's files together, named CASE_0000, CASE_0001 and so on, or their bands "
            "joined in one image."
        )


def as_batch(images: Sequence[Tensor]) -> Tensor:
    """Stack images, and don't copy a single one, which may be huge."""
    return images[0].unsqueeze(0) if len(images) == 1 else torch.stack([*images])


def as_image(
    image: ImageLike, preprocessing: Preprocessing, *, channel_files: bool = False
) -> Tensor:
    """Return a `(C,H,W)` tensor on the CPU, of uint8 or of float32 in the units of `read_image`.

    With `channel_files`, a grey file is only one of the image's channels, and is refused.

    Raises:
        ImageMismatch: The model takes other bands, or it has no levels and the values need them.
    """
    bands, is_file = preprocessing.bands, not isinstance(image, np.ndarray | Tensor)
    if isinstance(image, Image.Image):
        image = rgb_pixels(ImageOps.exif_transpose(image))
    elif not isinstance(image, np.ndarray | Tensor):
        image = preprocessing.read(Path(image))
    if channel_files and is_file:
        check_all_channels(np.asarray(image))
    kind = " RGB" if bands == CHANNELS else ""
    expected = f"({bands},H,W){kind}"
    if isinstance(image, np.ndarray):
        expected = f"(H,W,{bands}){kind}"
        if preprocessing.levels is not None and image.ndim in (2, 3) and image.dtype.kind in "iuf":
            is_as_read = image.dtype == np.float32 and image.shape[2:] == (bands,)
            image = image if is_as_read else as_pixels(image)
        if image.ndim != 3:
            raise ImageMismatch(f"An array must be {expected}, not {image.shape}.")
        image = as_tensor(np.require(image, requirements=["C", "W"]))
    if image.ndim != 3:
        raise ImageMismatch(f"A tensor must be {expected}, not {tuple(image.shape)}.")
    if preprocessing.rgb_only and bands == CHANNELS and len(image) == 4:
        image = image[:CHANNELS]
    if bands == 1 and is_file and len(image) == CHANNELS and (image == image[0]).all():
        image = image[:1]  # a grey file is read as RGB
    if len(image) != bands:
        raise ImageMismatch(
            f"The image has {len(image)} bands, and the model takes {bands}. It must be "
            f"{expected}, with the bands that the model was trained on."
        )
    if image.dtype != torch.uint8 and not image.is_floating_point():
        raise ImageMismatch(f"Pixels must be uint8, or floats in 0-1; these are {image.dtype}.")
    image = image.detach().cpu() if image.dtype == torch.uint8 else image.detach().float().cpu()
    if image.dtype == torch.uint8 and preprocessing.byte_white != 1:  # for an ONNX file's sake
        image = image * (preprocessing.byte_white / 255)
    if preprocessing.levels is not None:
        _compare_with_levels(image, preprocessing)
    elif image.is_floating_point():
        # The first release had no levels, so its models are sure to need none.
        _check_unit_range(image, is_file=is_file, warn=not preprocessing.rgb_only)
    return image


def _check_unit_range(image: Tensor, *, is_file: bool, warn: bool) -> None:
    pixels = image.numpy()
    low, high = np.fmin.reduce(pixels, None), np.fmax.reduce(pixels, None)  # these skip NaN
    if high > 1.001:
        raise ImageMismatch(
            f"Pixels must be uint8, or floats in 0-1; these are {image.dtype} up to {high}. "
            + _PASS_LEVELS
        )
    if warn and (is_file or low < -0.001 or 0 < high < DARK):
        warnings.warn(
            "An image is deeper than a byte, and the predictor has no levels for it, so it is "
            f"taken as 0-1, with integers divided by 65535. {_PASS_LEVELS}",
            stacklevel=5,
        )


def _compare_with_levels(image: Tensor, preprocessing: Preprocessing) -> None:
    step = max(min(image.shape[1:]) // 64, 1)
    sample = image[:, ::step, ::step]
    seen = preprocessing.stretch(sample)[sample.isfinite()]
    is_flat = len(seen) and (seen.max() < 0.01 or ((seen == 0) | (seen == 1)).float().mean() > 0.9)
    if is_flat and sample.nan_to_num().diff().any():  # a blank tile is no mismatch
        warnings.warn(
            "An image's values lie outside the levels that the model was trained on, so the "
            "model sees it flat. Give it images of the same depth and units.",
            stacklevel=5,
        )
