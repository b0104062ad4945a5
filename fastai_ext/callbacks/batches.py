"""Make every batch a function of the seed, the epoch and its place, and deal batches to ranks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from fastai.basic_data import DeviceDataLoader
from fastai.basic_train import Learner, LearnerCallback
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.running import RunningFit
from fastai_ext.data.loading.workers import LastingLoader, in_shared_memory, stop_workers
from fastai_ext.distributed import get_rank, get_world_size, on_main
from fastai_ext.errors import InputError, ResourceError
from fastai_ext.rng import derive_seed, draw_seed, seed_everything, seeded

__all__ = ["SeededBatches"]

_WORKER_OPTIONS = (
    *("num_workers", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)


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


class _PlannedLoader(_Proxy):
    """This rank's batches of a `DeviceDataLoader`, as one process would have formed them.

    Training deals them out a round at a time, and drops a last round that is short. Validation
    deals out all of them, so every sample counts once, in the batch that it would be in anyway.
    """

    def __init__(self, loader: DeviceDataLoader, owner: "SeededBatches", train: bool) -> None:
        self._target, self._owner, self._train = loader, owner, train
        self._plans: list[_Plan] = []
        self._built_from: tuple = ()
        self._loader: Any = None
        self._passes: WeakSet[Any] = WeakSet()

    def _batches(self) -> Any:
        source = self._target.dl
        if isinstance(source.sampler, DistributedSampler) and not self._train:
            return BatchSampler(range(len(source.dataset)), source.batch_size, False)  # no repeats
        return source.batch_sampler

    def _places(self, n_batches: int) -> range:
        """Return which of the batches are this rank's."""
        if self._train and isinstance(self._target.dl.sampler, DistributedSampler):
            return range(n_batches)  # the user has dealt them already
        if not (self._train or self._owner.shares_validation):
            return range(n_batches)
        dropped = n_batches % get_world_size() if self._train else 0
        return range(get_rank(), n_batches - dropped, get_world_size())

    def __len__(self) -> int:
        return len(self._places(len(self._batches())))

    def _plan(self) -> list[_Plan]:
        source, epoch = self._target.dl, self._owner.epoch
        seed = derive_seed(self._owner.seed, epoch, "train" if self._train else "valid")
        for sampler in (source.sampler, source.batch_sampler):
            if hasattr(type(sampler), "set_epoch"):
                sampler.set_epoch(epoch)
            if isinstance(getattr(sampler, "generator", None), torch.Generator):
                sampler.generator.manual_seed(seed)
        with seeded(seed):
            batches = [list(batch) for batch in self._batches()]
        plans = []
        for step, place in enumerate(self._places(len(batches))):
            number = step * get_world_size() + get_rank() if self._train else place
            step_seed = derive_seed(seed, "step", step if self._train else number)
            plans.append(_Plan(batches[place], derive_seed(seed, number), step_seed))
        return plans

    def __iter__(self) -> Iterator[Any]:
        source = self._target.dl
        self._plans[:] = self._plan()  # in place, for the loader that keeps its workers
        if not source.num_workers:  # as in `one_batch`, which must leave the workers be
            return self._processed(iter(self._build(source, {})))
        options = {name: getattr(source, name) for name in _WORKER_OPTIONS}
        if self._built_from != (source, source.collate_fn, options):
            self._built_from = (source, source.collate_fn, options)
            self._loader = self._build(source, options)
        self._passes.add(batches := iter(self._loader))
        return self._processed(batches)

    def _build(self, source: DataLoader, options: dict[str, Any]) -> DataLoader:
        return (LastingLoader if isinstance(source, LastingLoader) else DataLoader)(
            _BatchMaker(source.dataset, source.collate_fn),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._plans,
            collate_fn=_unchanged,
            pin_memory=source.pin_memory or torch.device(self._target.device).type == "cuda",
            generator=torch.Generator().manual_seed(self._owner.seed + get_rank()),
            **options,
        )

    def _processed(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            if isinstance(batch, ResourceError):
                raise batch
            yield self._target.proc_batch(batch)

    def stop_workers(self) -> None:
        """End the workers of the passes that were cut short, and those that wait for the next."""
        for batches in list(self._passes):
            stop_workers(batches)
        if isinstance(self._loader, LastingLoader):
            self._loader.stop_workers()


def _can_be_planned(loader: Any) -> bool:
    is_stock = type(loader).__iter__ is DeviceDataLoader.__iter__
    if not is_stock or type(loader.dl).__iter__ not in (
        DataLoader.__iter__,
        LastingLoader.__iter__,
    ):
        return False
    return loader.dl.batch_sampler is not None and not isinstance(
        loader.dl.dataset, IterableDataset
    )


class SeededBatches(LearnerCallback):
    """For one fit, make the batches independent of workers, interruptions and ranks.

    A `seed` also seeds the global generators. Without one, it is drawn from torch's.
    """

    _order = Order.BATCHES

    def __init__(self, learn: Learner, seed: int | None = None) -> None:
        super().__init__(learn)
        self.requested, self.seed, self.epoch = None if seed is None else int(seed), 0, 0
        # Only in the fit's own pass: a callback's `get_preds` or `validate` gets every batch.
        self.shares_validation = False

    def on_train_begin(self, **kwargs: Any) -> None:
        self.seed = on_main(lambda: draw_seed() if self.requested is None else self.requested)
        if self.requested is not None or get_world_size() > 1:
            seed_everything(derive_seed(self.seed, get_rank()) if get_rank() else self.seed)
        RunningFit.current().enter(self._planned_loaders())
        if not len(self.learn.data.train_dl):
            raise InputError(
                f"The training set has fewer batches than the {get_world_size()} processes. "
                "Lower the batch size, or start fewer processes."
            )

    @contextmanager
    def _planned_loaders(self) -> Iterator[None]:
        self._planned: list[tuple[Any, str]] = []
        try:
            self._plan_loaders()
            yield
        finally:
            for data, name in self._planned:
                if isinstance(loader := getattr(data, name), _PlannedLoader):
                    setattr(data, name, loader._target)
                    loader.stop_workers()
            self._planned = []

    def _plan_loaders(self) -> None:
        data = self.learn.data
        for name in ("train_dl",) if data.empty_val else ("train_dl", "valid_dl"):
            loader = getattr(data, name)
            if isinstance(loader, _PlannedLoader):
                continue
            if _can_be_planned(loader):
                setattr(data, name, _PlannedLoader(loader, self, train=name == "train_dl"))
                self._planned.append((data, name))
            elif get_world_size() > 1:
                raise InputError(
                    f"{name} can't be shared among processes. Use torch's DataLoader, with a batch "
                    "size, on a data set that has indices."
                )

    def on_epoch_begin(self, epoch: int, **kwargs: Any) -> None:
        self.epoch = epoch
        self._plan_loaders()  # progressive resizing replaces them

    def state_dict(self) -> dict[str, int]:
        return {"seed": self.seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if self.requested not in (None, state["seed"]):
            message = f"The run goes on with its own seed {state['seed']}, not {self.requested}."
            warnings.warn(message, stacklevel=2)
        self.seed = state["seed"]
