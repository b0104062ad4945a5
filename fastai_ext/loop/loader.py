"""Make a fit's batches independent of workers, interruptions and the number of ranks.

Each batch follows from the seed, the epoch and its place in the epoch.
"""

import signal
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from fastai.basic_data import DeviceDataLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from fastai_ext.base.distributed import group_rank, group_size, on_main
from fastai_ext.base.rng import derive_seed, draw_seed, seed_everything, seeded
from fastai_ext.data.loading.workers import LastingLoader, in_shared_memory, stop_workers
from fastai_ext.errors import InputError, ResourceError
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.order import Order

__all__ = ["PlannedLoader", "can_be_planned", "seed_batches"]

_WORKER_OPTIONS = (
    *("num_workers", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
_WORKER_GRACE_SECONDS = 10
_AHEAD = 256  # batches that are planned before they are due: more than workers fetch early


@dataclass
class _Pass:
    """What decides the batches of the next pass over a loader. The fit keeps it up to date."""

    seed: int
    length: Callable[[], int | None]  # of a training epoch, if that isn't one pass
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

    def __init__(self, loader: DeviceDataLoader, next_pass: _Pass, *, train: bool) -> None:
        self._target, self._pass, self._train = loader, next_pass, train
        self._plans: list[_Plan] = []
        self._first = self._skipped = 0  # of the next pass, and of the last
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
        return (self._length() or len(self._shard(len(self._batches())))) - self._first

    def _length(self) -> int | None:
        return self._pass.length() if self._train else None

    def skip_to(self, batch: int) -> None:
        """Begin the next pass at `batch`, without fetching the samples of earlier ones."""
        self._first = batch

    def indices_of(self, batch: int) -> list[Any]:
        """Return the data set's indices for one of this rank's batches in the latest pass."""
        place = batch - self._skipped
        return self._plans[place].indices if 0 <= place < len(self._plans) else []

    def _plan(self, epoch: int, first: int) -> list[_Plan]:
        source = self._target.dl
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

    def _endless(self, start: int) -> Iterator[_Plan]:
        """Yield the plans of pass after pass, from the batch `start` of them all."""
        if batches := len(self._shard(len(self._batches()))):
            number, first = divmod(start, batches)
            yield from self._plan(number, first)
            for later in count(number + 1):
                yield from self._plan(later, 0)

    def __iter__(self) -> Iterator[Any]:
        source, first, self._first = self._target.dl, self._first, 0
        self._skipped, epoch = first, self._pass.epoch
        # In place, for the loader that keeps its workers.
        if length := self._length():
            self._later = self._endless(epoch * length + first)
            self._plans[:] = islice(self._later, _AHEAD)
        else:
            self._plans[:] = self._plan(epoch, first)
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
        for number in count(self._skipped):
            if length := self._length():  # which may change as the first epoch is timed
                if number >= length:
                    return
                self._plans.extend(islice(self._later, 1))
            if (batch := next(batches, None)) is None:
                return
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


def can_be_planned(loader: Any) -> bool:
    """Return whether a user's loader forms its batches from indices, as torch's own does."""
    return (
        type(loader).__iter__ is DeviceDataLoader.__iter__
        and type(loader.dl).__iter__ in (DataLoader.__iter__, LastingLoader.__iter__)
        and loader.dl.batch_sampler is not None
        and not isinstance(loader.dl.dataset, IterableDataset)
    )


def seed_batches(fit: Fit) -> None:
    """Replace the Learner's loaders with planned ones until the fit ends.

    `fit.requested_seed` also seeds the global generators. Without it, the seed is drawn from torch.
    """
    if "batches" in fit.shared_parts:
        return
    requested = fit.requested_seed
    seed = on_main(lambda: draw_seed() if requested is None else requested)
    if requested is not None or group_size() > 1:
        seed_everything(derive_seed(seed, group_rank()) if group_rank() else seed)
    fit.register("batches", _Batches(fit, seed), shared=True)
    if not len(fit.learn.data.train_dl):
        raise InputError(
            f"The training set has fewer batches than the {group_size()} processes. "
            "Lower the batch size, or start fewer processes."
        )


class _Batches:
    """Keeps planned loaders in a Learner's data, and tells them which pass they are making."""

    def __init__(self, fit: Fit, seed: int) -> None:
        self.fit, self.next_pass = fit, _Pass(seed, lambda: fit.batches_per_epoch)
        # Only in the fit's own pass: a callback's `get_preds` or `validate` gets every batch.
        shard = partial(setattr, self.next_pass, "shards_validation")
        fit.at("validation_begin", Order.FIRST, partial(shard, True))
        fit.at("epoch_end", Order.FIRST, partial(shard, False))
        fit.at("epoch_begin", Order.FIRST, self._plan)  # progressive resizing replaces the loaders
        self._plan()

    def _plan(self) -> None:
        data, self.next_pass.epoch = self.fit.learn.data, self.fit.position.epoch
        for name in ("train_dl",) if data.empty_val else ("train_dl", "valid_dl"):
            if can_be_planned(loader := getattr(data, name)):
                setattr(data, name, PlannedLoader(loader, self.next_pass, train=name == "train_dl"))
                self.fit.on_end(self._release, data, name)
            elif not isinstance(loader, PlannedLoader):
                self._check_can_do_without(name)

    def _check_can_do_without(self, name: str) -> None:
        remedy = "Use torch's DataLoader, with a batch size, on a data set that has indices."
        if group_size() > 1:
            raise InputError(f"{name} can't be shared among processes. {remedy}")
        if name == "train_dl" and self.fit.batches_per_epoch:
            raise InputError(f"{name} can't be fitted to a time. {remedy}")

    @staticmethod
    def _release(data: Any, name: str) -> None:
        if isinstance(loader := getattr(data, name), PlannedLoader):  # or the user's new one
            setattr(data, name, loader.release())

    def state_dict(self) -> dict[str, int]:
        return {"seed": self.next_pass.seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.next_pass.seed = seed = state["seed"]
        if (requested := self.fit.requested_seed) not in (None, seed):
            warnings.warn(
                f"The run goes on with its own seed {seed}, not {requested}.", stacklevel=2
            )
