"""Make a fit's batches independent of workers, interruptions and the number of ranks."""

import warnings
from functools import partial
from typing import Any

from fastai.basic_train import Learner

from fastai_ext.base.distributed import group_rank, group_size, on_main
from fastai_ext.base.rng import derive_seed, draw_seed, seed_everything
from fastai_ext.errors import InputError
from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.planned_loader import Pass, PlannedLoader, can_be_planned

__all__ = ["resume_seed", "seed_batches"]


def seed_batches(fit: Fit, learn: Learner) -> None:
    """Replace the Learner's loaders with planned ones until the fit ends.

    `fit.requested_seed` also seeds the global generators. Without it, the seed is drawn from torch.
    """
    if fit.seed is not None:
        return
    requested = fit.requested_seed
    fit.seed = seed = on_main(lambda: draw_seed() if requested is None else requested)
    if requested is not None or group_size() > 1:
        seed_everything(derive_seed(seed, group_rank()) if group_rank() else seed)
    _Loaders(fit, learn, seed).plan()
    if not len(learn.data.train_dl):
        raise InputError(
            f"The training set has fewer batches than the {group_size()} processes. "
            "Lower the batch size, or start fewer processes."
        )


def resume_seed(fit: Fit, seed: int | None) -> None:
    """Go on with the seed of an earlier start, if both seed their batches."""
    if seed is None or fit.seed is None:
        return
    if fit.requested_seed not in (None, seed):
        message = f"The run goes on with its own seed {seed}, not {fit.requested_seed}."
        warnings.warn(message, stacklevel=2)
    fit.seed = seed


class _Loaders:
    """Keeps planned loaders in a Learner's data, and tells them which pass they are making."""

    def __init__(self, fit: Fit, learn: Learner, seed: int) -> None:
        self.fit, self.learn, self.next_pass = fit, learn, Pass(seed)
        self._replaced: list[tuple[Any, str]] = []
        fit.on(Event.EPOCH_STARTING, self._start_epoch)
        # Only in the fit's own pass: a callback's `get_preds` or `validate` gets every batch.
        fit.on(Event.VALIDATION_STARTING, partial(self._shard_validation, True))
        fit.on(Event.VALIDATION_FINISHED, partial(self._shard_validation, False))
        fit.on_end(self._restore)

    def _start_epoch(self) -> None:
        self.next_pass.epoch = self.fit.position.epoch
        self.next_pass.seed = self.fit.seed or 0  # a resumed run has replaced it
        self.plan()  # progressive resizing replaces the loaders

    def _shard_validation(self, shards: bool) -> None:
        self.next_pass.shards_validation = shards

    def plan(self) -> None:
        data = self.learn.data
        for name in ("train_dl",) if data.empty_val else ("train_dl", "valid_dl"):
            loader = getattr(data, name)
            if isinstance(loader, PlannedLoader):
                continue
            if can_be_planned(loader):
                planned = PlannedLoader(loader, self.next_pass, train=name == "train_dl")
                setattr(data, name, planned)
                self._replaced.append((data, name))
            elif group_size() > 1:
                raise InputError(
                    f"{name} can't be shared among processes. Use torch's DataLoader, with a batch "
                    "size, on a data set that has indices."
                )

    def _restore(self) -> None:
        for data, name in self._replaced:
            if isinstance(loader := getattr(data, name), PlannedLoader):  # or the user's new one
                setattr(data, name, loader.release())
