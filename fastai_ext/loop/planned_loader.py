"""A loader whose every batch follows from the seed, the epoch and the batch's index."""

import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from fastai.basic_data import DeviceDataLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from fastai_ext.base.distributed import group_rank, group_size
from fastai_ext.base.rng import derive_seed, seeded
from fastai_ext.data.loading.workers import LastingLoader, in_shared_memory, stop_workers
from fastai_ext.errors import ResourceError

__all__ = ["Pass", "PlannedLoader", "RestOfEpoch", "can_be_planned"]

_WORKER_OPTIONS = (
    *("num_workers", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
_WORKER_GRACE_SECONDS = 10


@dataclass
class Pass:
    """What decides the batches of the next pass over a loader. The fit keeps it up to date."""

    seed: int
    epoch: int = 0
    shards_validation: bool = False


class _Proxy:
    """Reads and sets the attributes of `_target`, except for its own private ones."""

    def __getattr__(self, name: str) -> Any:
        if "_target" not in vars(self):  # while being unpickled
            raise AttributeError(name)
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self._target, name, value)


class _Plan(NamedTuple):
    indices: list[int]
    seed: int
    step_seed: int  # the same on all ranks


class _BatchMaker(_Proxy):
    """A data set of whole batches, each fetched and collated under its own seed."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._target, self._collate = dataset, collate

    def __getitem__(self, plan: _Plan) -> Any:
        with seeded(plan.seed, shared=plan.step_seed):
            if getattr(type(self._target), "__getitems__", None):
                samples = self._target.__getitems__(plan.indices)
            else:
                samples = [self._target[index] for index in plan.indices]
            try:
                return in_shared_memory(self._collate(samples))
            except ResourceError as error:
                return error  # raised, it would arrive wrapped in the worker's traceback


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    """Outlast a SIGTERM to the whole job for a while: the step before the save needs batches."""
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGTERM, lambda number, frame: signal.alarm(_WORKER_GRACE_SECONDS))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if own_start is not None:
        own_start(worker)


class PlannedLoader(_Proxy):
    """This rank's batches of a `DeviceDataLoader`, as one process would have formed them.

    Training shards whole batches, and drops those of a last step that some ranks would miss.
    Validation shards all of them, so every sample counts once, in its usual batch.
    """

    def __init__(self, loader: DeviceDataLoader, next_pass: Pass, *, train: bool) -> None:
        self._target, self._pass, self._train = loader, next_pass, train
        self._plans: list[_Plan] = []
        self._built_from: tuple = ()
        self._loader: Any = None
        self._passes: WeakSet[Any] = WeakSet()

    def _batches(self) -> Any:
        source = self._target.dl
        if isinstance(source.sampler, DistributedSampler) and not self._train:
            return BatchSampler(range(len(source.dataset)), source.batch_size, False)  # no repeats
        return source.batch_sampler

    def _shard(self, n_batches: int) -> range:
        """Return the indices of this rank's batches."""
        if self._train and isinstance(self._target.dl.sampler, DistributedSampler):
            return range(n_batches)  # the user has sharded them already
        if not (self._train or self._pass.shards_validation):
            return range(n_batches)
        dropped = n_batches % group_size() if self._train else 0
        return range(group_rank(), n_batches - dropped, group_size())

    def __len__(self) -> int:
        return len(self._shard(len(self._batches())))

    def _plan(self, first: int) -> list[_Plan]:
        source, epoch = self._target.dl, self._pass.epoch
        seed = derive_seed(self._pass.seed, epoch, "train" if self._train else "valid")
        for sampler in (source.sampler, source.batch_sampler):
            if hasattr(type(sampler), "set_epoch"):
                sampler.set_epoch(epoch)
            if isinstance(getattr(sampler, "generator", None), torch.Generator):
                sampler.generator.manual_seed(seed)
        with seeded(seed):
            batches = [list(batch) for batch in self._batches()]
        plans = []
        for step, index in enumerate(self._shard(len(batches))[first:], first):
            number = step * group_size() + group_rank() if self._train else index
            step_seed = derive_seed(seed, "step", step if self._train else number)
            plans.append(_Plan(batches[index], derive_seed(seed, number), step_seed))
        return plans

    def __iter__(self) -> Iterator[Any]:
        return self.batches_from(0)

    def batches_from(self, first: int) -> Iterator[Any]:
        """Begin a pass at its batch `first`. The samples of earlier ones aren't fetched."""
        source = self._target.dl
        self._plans[:] = self._plan(first)  # in place, for the loader that keeps its workers
        if not source.num_workers:  # as in `one_batch`, which must leave the workers be
            return self._processed(iter(self._build(source, {})))
        options = {name: getattr(source, name) for name in _WORKER_OPTIONS}
        if self._built_from != (source, source.collate_fn, options):
            self._built_from = (source, source.collate_fn, options)
            start = partial(_start_worker, source.worker_init_fn)
            self._loader = self._build(source, options | {"worker_init_fn": start})
        self._passes.add(batches := iter(self._loader))
        return self._processed(batches)

    def _build(self, source: DataLoader, options: dict[str, Any]) -> DataLoader:
        return (LastingLoader if isinstance(source, LastingLoader) else DataLoader)(
            _BatchMaker(source.dataset, source.collate_fn),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._plans,
            collate_fn=_unchanged,
            pin_memory=source.pin_memory or torch.device(self._target.device).type == "cuda",
            generator=torch.Generator().manual_seed(self._pass.seed + group_rank()),
            **options,
        )

    def _processed(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            if isinstance(batch, ResourceError):
                raise batch
            yield self._target.proc_batch(batch)

    def release(self) -> DeviceDataLoader:
        """End all workers, those of unfinished passes too, and return the user's own loader."""
        for batches in list(self._passes):
            stop_workers(batches)
        if isinstance(self._loader, LastingLoader):
            self._loader.stop_workers()
        return self._target


class RestOfEpoch:
    """Replaces `data.train_dl` for the moment in which the loop takes its length and iterator."""

    def __init__(self, data: Any, first: int) -> None:
        self.data, self.loader, self.first = data, data.train_dl, first
        data.train_dl = self

    def __len__(self) -> int:
        return len(self.loader) - self.first

    def __iter__(self) -> Iterator[Any]:
        self.withdraw()
        return self.loader.batches_from(self.first)

    def withdraw(self) -> None:
        """Put the planned loader back."""
        if self.data.train_dl is self:
            self.data.train_dl = self.loader


def can_be_planned(loader: Any) -> bool:
    """Return whether a user's loader forms its batches from indices, as torch's own does."""
    is_stock = type(loader).__iter__ is DeviceDataLoader.__iter__
    if not is_stock or type(loader.dl).__iter__ not in (
        DataLoader.__iter__,
        LastingLoader.__iter__,
    ):
        return False
    return loader.dl.batch_sampler is not None and not isinstance(
        loader.dl.dataset, IterableDataset
    )
