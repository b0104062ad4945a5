"""Class weights, from the data or from a file."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastai_ext.errors import InputError, some
from fastai_ext.files import PathLike
from fastai_ext.tables import read_lines, split_rows

__all__ = ["class_weights", "read_class_weights"]


def class_weights(pixels: Sequence[int] | np.ndarray, *, power: float = -0.4) -> Tensor:
    """Weigh each class by its frequency to the `power`, so that the average pixel weighs 1.

    `pixels` counts each class. One that is absent weighs as much as the rarest that is present.
    """
    counts = np.asarray(pixels, float)
    if not counts.any():
        raise InputError("No pixel has a class, so there are no weights. Check ignore_index.")
    weights = np.maximum(counts, counts[counts > 0].min()) ** power
    return torch.tensor(weights * counts.sum() / (weights @ counts), dtype=torch.float32)


def _number(cell: str) -> float | None:
    is_number = re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", cell)
    return float(cell.replace(",", ".")) if is_number else None


def read_class_weights(path: PathLike, classes: Sequence[str]) -> Tensor:
    """Read a weight for each of `classes`: rows of `name, weight`, or numbers in their order."""
    lines = read_lines(Path(path))
    named: dict[str, float] = {}
    for (_, line), (number, cells) in zip(lines, split_rows(lines), strict=True):
        cells = [cell for cell in (line.rsplit(maxsplit=1) if len(cells) == 1 else cells) if cell]
        for name in set(cells[:2]) & set(classes):
            weights = [it for cell in cells if cell != name and (it := _number(cell)) is not None]
            if len(weights) != 1 or name in named:
                raise InputError(f"{path}, line {number}: give {name!r} one weight, once.")
            named[name] = weights[0]
    if named:
        if missing := [name for name in classes if name not in named]:
            raise InputError(f"{path} has no weight for {some(missing)}. Add a row for each.")
        weights = [named[name] for name in classes]
    else:
        # One number a line may have a decimal comma.
        cells = [line.strip() for _, line in lines]
        cells = re.split(r"[\s,;]+", cells[0].strip("[]")) if len(cells) == 1 else cells
        weights = [it for cell in cells if (it := _number(cell)) is not None]
    if len(weights) != len(classes) or not all(0 <= it < math.inf for it in weights):
        raise InputError(
            f"{path} must give {len(classes)} weights of 0 or more, but gives [{some(weights)}]. "
            "Write one number a line, or rows of name and weight."
        )
    return torch.tensor(weights)
