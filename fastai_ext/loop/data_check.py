"""Read a few of a Learner's samples, to tell whether a run goes on with its own data."""

import os
import warnings
from collections.abc import Collection, Iterator
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict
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
from fastai_ext.checkpoints.state import RunState
from fastai_ext.errors import CheckpointError
from fastai_ext.loop.loader import can_be_planned
from fastai_ext.metrics.counts import to_tensor

__all__ = ["check_data", "summarise"]

_SAMPLES = 16
_MOST_VALUES = 1 << 25  # so that large images don't delay the start
_POINTS = 16
# In standard deviations: another decoder or CPU rounds a little differently.
_TOLERANCES = np.repeat([0.02, 0.1, 0.02], [1, _POINTS, _POINTS])

_Sample = list[list[float]]  # a sketch of each of its tensors


class _Split(TypedDict):
    length: int
    keys: list[int]  # that find the samples again
    samples: list[_Sample]  # empty if they differ each time that they are read


class DataSummary(TypedDict):
    """What a checkpoint keeps of its data: the classes' names, and a few samples of each split."""

    classes: list[str] | None
    splits: dict[str, _Split]


def _sketch(values: torch.Tensor) -> list[float]:
    """Return an image's spread, a few of its values and a few means, or a checksum of labels."""
    flat = values.detach().cpu().flatten().float().nan_to_num(0, 0, 0).numpy()
    if not values.is_floating_point() and values.dtype != torch.uint8:  # labels aren't rounded
        return [float(crc32(flat.tobytes()))]
    flat = flat if len(flat) >= _POINTS else np.resize(flat, _POINTS)
    parts = np.array_split(flat, _POINTS)
    # An irrational step, so that the points don't line up in one column of an image.
    points = [part[int(len(part) * (n * 0.618034 % 1))] for n, part in enumerate(parts, 1)]
    means = [part.mean(dtype=float) for part in parts]
    return [float(value) for value in (flat.std(), *points, *means)]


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

    def _read(self, index: int) -> tuple[_Sample, int]:
        with seeded(0):  # a random augmentation then repeats itself
            parts = list(_tensors([source[index] for source in self.sources]))
        return [_sketch(part) for part in parts], sum(map(Tensor.numel, parts))

    def __iter__(self) -> Iterator[list[_Sample]]:
        found: list[_Sample] = []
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


def _summarise_split(loader: Any, earlier: _Split | None) -> _Split | None:
    dataset: Any = getattr(getattr(loader, "dl", None), "dataset", None)
    before = earlier["keys"] if earlier else []
    if isinstance(inputs := getattr(dataset, "x", None), ItemList):  # which has no transforms
        are_files = len(inputs) and isinstance(inputs.items[0], Path | str)
        indices, keys = (
            _by_name(inputs.items, before) if are_files else _by_place(len(inputs), before)
        )
        [samples] = _Sketches([inputs, dataset.y], indices, twice=not are_files)
        return _Split(length=len(inputs), keys=keys, samples=samples)
    if not can_be_planned(loader):
        return None
    source = loader.dl
    samplers = source.sampler, source.batch_sampler
    if not all(type(sampler).__module__.startswith("torch.") for sampler in samplers):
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
    return _Split(length=len(every), keys=keys, samples=samples)


def summarise(data: DataBunch, earlier: DataSummary | None) -> DataSummary:
    """Describe the data by a few samples: where it can, by those that `earlier` has."""
    splits, before = {}, earlier["splits"] if earlier else {}
    loaders = {"training": data.train_dl, "validation": None if data.empty_val else data.valid_dl}
    for name, loader in loaders.items():
        own = getattr(loader, "__dict__", {}).get("_target", loader)  # within a planned loader
        if own is not None and (split := _summarise_split(own, before.get(name))):
            splits[name] = split
    classes = getattr(data, "classes", None)
    names = list(map(str, classes)) if isinstance(classes, list | tuple) else None
    return DataSummary(classes=names, splits=splits)


def _are_alike(one: _Sample, other: _Sample) -> bool:
    return list(map(len, one)) == list(map(len, other)) and all(
        a == b if len(a) == 1 else np.allclose(a, b, rtol=1e-4, atol=_TOLERANCES * a[0])
        for a, b in zip(one, other, strict=True)
    )


def _compare(before: DataSummary, now: DataSummary) -> tuple[str | None, set[str]]:
    """Return how `now` is other data, if it is, and the splits whose samples differ at all."""
    findings, changed = [], set()
    if before["classes"] and now["classes"] and before["classes"] != now["classes"]:
        findings.append("its classes differ")
    for name in sorted(before["splits"].keys() & now["splits"].keys()):
        old, new = before["splits"][name], now["splits"][name]
        kept = [
            not new["samples"] or any(_are_alike(sample, other) for other in new["samples"])
            for sample in old["samples"]
        ]
        if old["length"] != new["length"] or not all(kept):
            changed.add(name)
        could_be_kept = len(kept) * min(new["length"] / max(old["length"], 1), 1)
        if sum(kept) < could_be_kept / 4:
            findings.append(f"most of its {name} samples or their labels differ")
    return next(iter(findings), None), changed


def check_data(
    path: Path, run: RunState, now: DataSummary | None, *, resume: bool, epochs: int
) -> bool:
    """Refuse other data than the run's, unless `start_epoch` insists, and warn of a change.

    Returns:
        Whether the validation data has changed.
    """
    if run.data is None or now is None:
        return False
    (finding, changed), more = _compare(run.data, now), ""
    if not finding and run.next_epoch >= epochs and changed:
        finding, more = "some samples differ, and no epoch is left", "ask for more epochs, or "
    if resume and finding:
        raise CheckpointError(
            f"{path} is of a run on other data: {finding}. Start a run under another name, with "
            f"load={path.stem!r} to begin from its weights. If the split is random, seed it. To "
            f"go on with this data, {more}swap resume for start_epoch={run.next_epoch}."
        )
    if changed:
        warnings.warn(
            f"The data has changed since {path.name} was saved, so the earlier epochs' scores are "
            "of other samples. To train on it from the start, choose another name.",
            stacklevel=2,
        )
    return "validation" in changed
