"""Class weights, from the data or from a file."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.files import PathLike
from fastai_ext.base.tables import Row, plain, read_rows
from fastai_ext.errors import InputError, some

__all__ = ["class_weights", "plane_weights", "read_class_weights"]


def class_weights(pixels: Sequence[int] | np.ndarray, *, power: float = -0.4) -> Tensor:
    """Weigh each class by its frequency to the `power`, so that the average pixel weighs 1.

    Args:
        pixels: The count of each class, as from `class_pixels`. A class that is absent weighs as
            much as the rarest that is present.
        power: 0 weighs all classes alike, and -1 by their inverse frequency.

    Returns:
        A float32 tensor with one weight for each class.

    Raises:
        InputError: Every count is 0.
    """
    counts = np.asarray(pixels, float)
    if not counts.any():
        raise InputError("No pixel has a class, so there are no weights. Check ignore_index.")
    weights = np.maximum(counts, counts[counts > 0].min()) ** power
    return torch.tensor(weights * counts.sum() / (weights @ counts), dtype=torch.float32)


def plane_weights(pixels: np.ndarray, area: int, *, power: float = -0.4) -> Tensor:
    """Return the weights of classes that overlap: each one's, against 1 for the rest of `area`."""
    pairs = (class_weights([area - count, count], power=power) for count in pixels.tolist())
    return torch.stack([inside / outside for outside, inside in pairs])


def read_class_weights(path: PathLike, classes: Sequence[str]) -> Tensor:
    """Read a weight for each class from a text file.

    Args:
        path: Rows of a class's name and its weight, or only the weights, in the classes' order.
        classes: The names of the classes.

    Returns:
        A float32 tensor with one weight for each of `classes`.

    Raises:
        InputError: A weight is missing, negative or given twice, or the file can't be read.
    """
    rows = read_rows(Path(path))
    if named := _named_weights(path, rows, classes):
        if missing := [name for name in classes if name not in named]:
            raise InputError(f"{path} has no weight for {some(missing)}. Add a row for each.")
        weights = [named[name] for name in classes]
    else:
        # One number a line may have a decimal comma.
        cells = [row.text.strip().strip('"') for row in rows]
        weights = _numbers(re.split(r"[\s,;]+", cells[0].strip("[]")) if len(cells) == 1 else cells)
    if len(weights) != len(classes) or not all(0 <= weight < math.inf for weight in weights):
        raise InputError(
            f"{path} must give {len(classes)} weights of 0 or more, but gives [{some(weights)}]. "
            "Write one number a line, or rows of name and weight."
        )
    return torch.tensor(weights)


def _named_weights(path: PathLike, rows: list[Row], classes: Sequence[str]) -> dict[str, float]:
    """Return the weight on each row that starts with a class's name, in any letter case."""
    exact, folded = set(classes), {name.casefold(): name for name in classes}
    named: dict[str, float] = {}
    header: list[str] = []
    for number, line, cells in rows:
        cells = line.rsplit(maxsplit=1) if len(cells) == 1 else cells
        if "weight" in map(plain, cells) and not _numbers(cells):
            header = [plain(cell) for cell in cells]
            continue
        for cell in dict.fromkeys([cell for cell in cells if cell][:2]):
            # A header, such as "Label,Value" above a class "label", has no number.
            name = cell if cell in exact else folded.get(cell.casefold())
            if name is not None and (cell in exact or _numbers(cells)):
                weights = _numbers([other for other in cells if other != cell])
                if len(cells) == len(header) > 2:  # there may be ids or counts too
                    weights = _numbers([cells[header.index("weight")]])
                if len(weights) != 1 or name in named:
                    raise InputError(f"{path}, line {number}: give {name!r} one weight, once.")
                named[name] = weights[0]
    return named


def _numbers(cells: list[str]) -> list[float]:
    """Return the cells that are numbers, with a decimal point or comma."""
    pattern = r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?"
    return [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(pattern, cell)]
