"""Small pictures of photos, masks and errors."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from fastai_ext.files import atomic_write
from fastai_ext.ops import resize
from fastai_ext.palette import Palette, as_picture, overlay, paint
from fastai_ext.preprocessing import Preprocessing, as_array, as_tensor

__all__ = ["PANELS", "Example", "panels", "write_overlay_sheet"]

PANELS = ("photo", "truth", "prediction", "errors")
_ERROR_COLOUR = (255, 40, 40)


class Example(NamedTuple):
    """A `(C,H,W)` image, with its true and its predicted `(H,W)` labels."""

    name: str
    image: torch.Tensor
    truth: Any
    prediction: Any


def _shrunk(
    image: torch.Tensor, masks: list[Any], longest: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    size, image = image.shape[1:], as_tensor(as_picture(as_array(image)))
    small = Preprocessing(size=max(longest * min(size) // max(size), 1)).resize(image)
    labels = [resize(torch.as_tensor(mask), small.shape[1:]).numpy() for mask in masks]
    return as_array(small), labels


def panels(example: Example, palette: Palette, longest: int = 400) -> list[np.ndarray]:
    """Return the four `PANELS` as RGB. Unlabelled pixels are black, and wrong ones red."""
    photo, (truth, prediction) = _shrunk(
        example.image, [example.truth, example.prediction], longest
    )
    errors = np.dstack([(photo.mean(2) * 0.6).astype(np.uint8)] * 3)
    errors[(truth != prediction) & (truth >= 0) & (truth < len(palette))] = _ERROR_COLOUR
    return [photo, paint(truth, palette), paint(prediction, palette), errors]


def write_overlay_sheet(path: Path, pairs: Any, palette: Palette, *, count: int = 24) -> None:
    """Write a PNG of evenly chosen pairs, each with its mask blended over it."""
    cell, columns = 320, 4
    chosen = np.unique(np.linspace(0, len(pairs) - 1, count).astype(int))
    sheet = Image.new("RGB", (cell * columns, cell * -(-len(chosen) // columns)), "white")
    for place, index in enumerate(chosen):
        image, mask = pairs[index]
        photo, [labels] = _shrunk(image, [mask], cell - 8)
        corner = place % columns * cell + 4, place // columns * cell + 4
        sheet.paste(Image.fromarray(overlay(photo, labels, palette)), corner)
    with atomic_write(path) as file:
        sheet.save(file, "PNG")
