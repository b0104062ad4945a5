"""Small pictures of photos, masks and errors."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from fastai_ext.base.files import NOT_OURS, Signature, atomic_write, claim
from fastai_ext.base.ops import resize
from fastai_ext.imaging.palette import Palette, as_picture, overlay, paint
from fastai_ext.imaging.preprocessing import Preprocessing, as_array, as_tensor, resize_pixels
from fastai_ext.inference.decision import shown_labels

__all__ = ["Example", "audit_panels", "panels", "thumbnail", "write_overlay_sheet"]

_ERROR_COLOUR = (255, 40, 40)
_CELL, _COLUMNS, _MARGIN = 320, 4, 4


class Example(NamedTuple):
    """A `(C,H,W)` image, with its true and predicted labels: `(H,W)`, or a layer for each class."""

    name: str
    image: torch.Tensor
    truth: Any
    prediction: Any


def _shrunk(
    image: torch.Tensor, masks: list[Any], longest: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    size, image = image.shape[1:], as_tensor(as_picture(as_array(image)))
    shorter = longest * min(size) // max(size)
    if shorter:
        small = Preprocessing(size=shorter).resize(image)
    else:  # at its own proportions, a thin image would be longer than `longest`
        line = (1, longest) if size[0] < size[1] else (longest, 1)
        small = as_tensor(resize_pixels(as_array(image), line))
    labels = [resize(torch.as_tensor(mask), small.shape[1:]).numpy() for mask in masks]
    return as_array(small), labels


def thumbnail(image: torch.Tensor) -> np.ndarray:
    """Return a small RGB picture of a `(C,H,W)` image."""
    return _shrunk(image, [], 200)[0]


def panels(example: Example, palette: Palette, longest: int = 400) -> dict[str, np.ndarray]:
    """Return four RGB pictures by title. Unlabelled pixels are black, and wrong ones red."""
    photo, (truth, prediction) = _shrunk(
        example.image, [example.truth, example.prediction], longest
    )
    errors = _dimmed(photo)
    n_labels = len(palette) if truth.ndim == 2 else 2
    is_wrong = (truth != prediction) & (truth >= 0) & (truth < n_labels)
    errors[is_wrong if truth.ndim == 2 else is_wrong.any(0)] = _ERROR_COLOUR
    masks = {"truth": truth, "prediction": prediction}
    painted = {title: paint(shown_labels(mask), palette) for title, mask in masks.items()}
    return {"photo": photo, **painted, "errors": errors}


def audit_panels(example: Example, disputed: np.ndarray, palette: Palette) -> dict[str, np.ndarray]:
    """Return the pictures of a suspect pair by title. The last shows only the `disputed` pixels."""
    masks = [example.truth, example.prediction, disputed.view(np.uint8)]
    photo, (truth, prediction, is_disputed) = _shrunk(example.image, masks, 400)
    predicted, grey = paint(prediction, palette), _dimmed(photo)
    change = np.where(is_disputed[..., None], predicted, grey)
    label = paint(truth, palette)
    return {"image": photo, "label": label, "prediction": predicted, "suspected change": change}


def _dimmed(photo: np.ndarray) -> np.ndarray:
    return np.dstack([(photo.mean(2) * 0.6).astype(np.uint8)] * 3)


def _check_margin(path: Path) -> str | None:
    with suppress(OSError, SyntaxError, Image.DecompressionBombError), Image.open(path) as image:
        if (image.mode, image.width, image.height % _CELL) == ("RGB", _CELL * _COLUMNS, 0):
            pixels = np.asarray(image)
            if pixels[::_CELL].min() == pixels[:, ::_CELL].min() == 255:
                return None
    return NOT_OURS


_SHEET = Signature(rb"\A\x89PNG", _check_margin)  # the releases' sheets have no other mark


def write_overlay_sheet(path: Path, pairs: Any, palette: Palette, *, count: int = 24) -> None:
    """Write a PNG of evenly chosen pairs, each with its mask blended over it.

    Raises:
        InputError: `path` holds something other than such a sheet.
    """
    claim({path: _SHEET})
    chosen = np.unique(np.linspace(0, len(pairs) - 1, count).astype(int))
    sheet = Image.new("RGB", (_CELL * _COLUMNS, _CELL * -(-len(chosen) // _COLUMNS)), "white")
    for place, index in enumerate(chosen):
        image, mask = pairs[index]
        photo, [labels] = _shrunk(image, [mask], _CELL - 2 * _MARGIN)
        corner = place % _COLUMNS * _CELL + _MARGIN, place // _COLUMNS * _CELL + _MARGIN
        sheet.paste(Image.fromarray(overlay(photo, labels, palette)), corner)
    with atomic_write(path) as file:
        sheet.save(file, "PNG")
