"""Say which samples of a data set a batch holds, by their files where they have any."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from fastai.data_block import LabelList
from torch.utils.data import Subset

from fastai_ext.loop.loader import PlannedLoader

__all__ = ["sample_name"]


def _files(dataset: Any, index: int, part: str) -> list[str]:
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, int(dataset.indices[index])
    if isinstance(dataset, LabelList):
        masks = _files_among([dataset.y.items], index) if part == "target" else []
        return masks or _files_among([dataset.x.items], index)
    lists = [
        value
        for value in getattr(dataset, "__dict__", {}).values()
        if isinstance(value, list | tuple | np.ndarray) and np.iterable(value)
    ]
    return _files_among([value for value in lists if len(value) == len(dataset)], index)


def _files_among(lists: list[Any], index: int) -> list[str]:
    entries = [values[index] for values in lists]
    found = [it for entry in entries for it in (entry if isinstance(entry, tuple) else [entry])]
    return [
        str(it)
        for it in found
        if isinstance(it, Path) or (isinstance(it, str) and os.path.splitext(it)[1])
    ]


def sample_name(loader: Any, batch: int, row: int, part: str) -> str:
    """Name the sample in a `row` of this pass's `batch`. `part` is "input" or "target"."""
    indices = loader.indices_of(batch) if isinstance(loader, PlannedLoader) else []
    if row >= len(indices):  # a stream, or a collate that adds rows
        return f"the batch's sample {row}"
    index, dataset = indices[row], loader.dl.dataset
    files = _files(dataset, int(index), part) if isinstance(index, int | np.integer) else []
    return f"sample {index}" + (f" ({', '.join(files)})" if files else "")
