"""Read a few of a Learner's samples, to tell whether a run goes on with its own data."""

import os
import warnings
from collections.abc import Collection, Iterator
from numbers import Real
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import torch
from fastai.basic_data import DataBunch
from fastai.core import ItemBase
from fastai.data_block import ItemList
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from fastai_ext.base.rng import seeded
from fastai_ext.checkpoints.data_summary import DataSummary, SplitSummary, sketch
from fastai_ext.checkpoints.state import RunState
from fastai_ext.errors import CheckpointError
from fastai_ext.loop.planned_loader import can_be_planned
from fastai_ext.metrics.counts import to_tensor

__all__ = ["check_data", "summarise"]

_SAMPLES = 16
_MOST_VALUES = 1 << 25  # so that large images don't delay the start


def _tensors(sample: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(sample):
        if isinstance(leaf, ItemBase):
            yield from _tensors(leaf.data)
        elif isinstance(leaf, Tensor):
            yield leaf.to_dense()
        elif isinstance(leaf, np.ndarray | Real) and np.asarray(leaf).dtype.kind in "biuf":
            yield to_tensor(np.asarray(leaf))


class _Sketches(IterableDataset):
    """The sketches of the samples at `indices` of a data set, or of its inputs and labels."""

    def __init__(self, sources: list[Any], indices: list[int], *, twice: bool) -> None:
        self.sources, self.indices, self.twice = sources, indices, twice

    def _read(self, index: int) -> tuple[list[list[float]], int]:
        with seeded(0):  # a random augmentation then repeats itself
            parts = list(_tensors([source[index] for source in self.sources]))
        return [sketch(part) for part in parts], sum(map(Tensor.numel, parts))

    def __iter__(self) -> Iterator[list[list[list[float]]]]:
        found: list[list[list[float]]] = []
        total = 0
        for index in self.indices:
            sketches, size = self._read(index)
            if self.twice and sketches != self._read(index)[0]:  # it has a generator of its own
                found = []
                break
            found.append(sketches)
            if (total := total + size) > _MOST_VALUES:
                break
        yield found


def _by_name(items: Any, earlier: Collection[int]) -> tuple[list[int], list[int]]:
    """Choose files by their names' hashes, which neither new files nor another order disturb."""
    keys = [crc32(os.fsencode(os.path.basename(item))) for item in items]
    order = sorted(range(len(keys)), key=lambda index: (keys[index], str(items[index])))
    again = [index for index in order if keys[index] in earlier][:_SAMPLES]
    chosen = list(dict.fromkeys([*again, *order]))[:_SAMPLES]
    return chosen, [keys[index] for index in chosen]


def _by_place(length: int, earlier: Collection[int]) -> tuple[list[int], list[int]]:
    """Choose the first few samples, which most insertions leave in place, and a few others."""
    spread = np.linspace(0, length - 1, _SAMPLES // 2 + 1).astype(int).tolist()
    places = (*earlier, *range(_SAMPLES // 2), *spread, *range(_SAMPLES))
    chosen = [place for place in dict.fromkeys(places) if 0 <= place < length][:_SAMPLES]
    return chosen, chosen


def _summarise_split(loader: Any, earlier: SplitSummary | None) -> SplitSummary | None:
    dataset: Any = getattr(getattr(loader, "dl", None), "dataset", None)
    before = earlier.keys if earlier else []
    if isinstance(inputs := getattr(dataset, "x", None), ItemList):  # which has no transforms
        are_files = len(inputs) and isinstance(inputs.items[0], Path | str)
        indices, keys = (
            _by_name(inputs.items, before) if are_files else _by_place(len(inputs), before)
        )
        [samples] = _Sketches([inputs, dataset.y], indices, twice=not are_files)
        return SplitSummary(len(inputs), keys, samples)
    if not can_be_planned(loader):
        return None
    source = loader.dl
    if not all(
        type(it).__module__.startswith("torch.") for it in (source.sampler, source.batch_sampler)
    ):
        return None  # its indices may be anything
    every = sorted(map(int, getattr(source.sampler, "indices", ()))) or range(len(dataset))
    places, keys = _by_place(len(every), before)
    # Where the user's are: a data set may open a file on first use, which workers can't share.
    reader = DataLoader(
        _Sketches([dataset], [every[place] for place in places], twice=True),
        batch_size=None,
        collate_fn=list,
        num_workers=min(source.num_workers, 1),
        worker_init_fn=source.worker_init_fn,
        multiprocessing_context=source.multiprocessing_context,
        timeout=source.timeout,
        generator=torch.Generator(),
    )
    [samples] = reader
    return SplitSummary(len(every), keys, samples)


def summarise(data: DataBunch, earlier: DataSummary | None) -> DataSummary:
    """Describe the data by a few samples: where it can, by those that `earlier` has."""
    splits = {}
    loaders = {"training": data.train_dl, "validation": None if data.empty_val else data.valid_dl}
    for name, loader in loaders.items():
        own = getattr(loader, "__dict__", {}).get("_target", loader)  # within a planned loader
        if own is not None and (
            split := _summarise_split(own, earlier and earlier.splits.get(name))
        ):
            splits[name] = split
    classes = getattr(data, "classes", None)
    return DataSummary(
        list(map(str, classes)) if isinstance(classes, list | tuple) else None, splits
    )


def check_data(path: Path, run: RunState, now: DataSummary, *, resume: bool, epochs: int) -> None:
    """Refuse other data than the run's, unless `start_epoch` insists, and warn of a change."""
    if run.data is None:
        return
    finding, more = run.data.why_other(now), ""
    if not finding and run.next_epoch >= epochs and run.data.has_changed(now):
        finding, more = "some samples differ, and no epoch is left", "ask for more epochs, or "
    if resume and finding:
        raise CheckpointError(
            f"{path} is of a run on other data: {finding}. Start a run under another name, with "
            f"load={path.stem!r} to begin from its weights. If the split is random, seed it. To "
            f"go on with this data, {more}swap resume for start_epoch={run.next_epoch}."
        )
    if run.data.has_changed(now):
        warnings.warn(
            f"The data has changed since {path.name} was saved, so the earlier epochs' scores are "
            "of other samples. To train on it from the start, choose another name.",
            stacklevel=2,
        )
