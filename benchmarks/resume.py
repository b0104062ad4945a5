"""Resuming at either end of an epoch of 10,000 batches, and what a save costs."""

import copy
import io
import statistics
import time
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fastai.basic_data import DataBunch
from fastai.basic_train import Learner
from fastai.callback import Callback
from torch import nn
from torch.utils.data import TensorDataset

import fastai_ext as fx
from benchmarks.measure import Setting, race, report

BATCHES, SAVES = 10_000, 4


class Preempted(Exception):
    """Ends a fit in the middle of an epoch."""


class StopAt(Callback):
    def __init__(self, batch: int) -> None:
        self.batch = batch

    def on_batch_begin(self, num_batch: int, **kwargs: Any) -> None:
        if num_batch == self.batch:
            raise Preempted


class Pauses(Callback):
    """Times the gaps between the training batches of the second epoch."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_batch_end(self, **kwargs: Any) -> None:
        self.ended = time.perf_counter()

    def on_batch_begin(self, epoch: int, num_batch: int, train: bool, **kwargs: Any) -> None:
        if train and epoch and num_batch:
            self.seconds.append(time.perf_counter() - self.ended)
        time.sleep(1.5)  # as many steps would, so that the earlier save is done


def make_learner(model: nn.Module, path: Path, batches: int, size: int) -> Learner:
    def noise(n: int) -> TensorDataset:
        return TensorDataset(torch.rand(n, 3, size, size), torch.randint(3, (n, 1, size, size)))

    data = DataBunch.create(noise(2 * batches), noise(2), bs=2, num_workers=0, path=path)
    return Learner(data, model, loss_func=fx.CrossEntropyLoss())


def train_until(learn: Learner, batch: int) -> None:
    """Start or resume the run, which saves after `batch` batches, and end as the next begins."""
    with redirect_stdout(io.StringIO()), suppress(Preempted):
        options: dict[str, Any] = {"checkpoint_every": batch, "callbacks": [StopAt(batch)]}
        fx.fit_and_log(learn, "valid_loss", epochs=1, resume=True, **options)


def time_resuming(scratch: Path) -> None:
    starts = {}
    for batch in (BATCHES - 1, 1):
        learn = make_learner(nn.Conv2d(3, 3, 1), scratch / f"resume_{batch}", BATCHES, 2)
        starts[f"at batch {batch:,}"] = partial(train_until, learn, batch)
    late, early = starts  # the warm-up trains up to there
    report("from the call to the first batch", race(starts, 15), (late, early), at_most=1.25)


def time_saving(scratch: Path, ema: float | None) -> None:
    learn = make_learner(fx.UPerNet(3, "resnet18", width=128), scratch / f"save_{ema}", SAVES, 32)
    pauses = Pauses()
    with redirect_stdout(io.StringIO()):
        result = fx.fit_and_log(
            learn, "epoch", epochs=2, mode="min", checkpoint_every=1, ema=ema, callbacks=[pauses]
        )
    state = learn.model.state_dict(), learn.opt.opt.state_dict()
    copying = race({"copying the state": partial(copy.deepcopy, state)}, 5)
    figures = {"standing still": 1000 * statistics.median(pauses.seconds), **copying}
    size = result.checkpoint_paths[-1].stat().st_size  # it also holds an earlier best model
    what = f"UPerNet on ResNet-18 with Adam, ema={ema}, {size / 2**20:.0f} MB"
    report(what, figures, ("standing still", "copying the state"))


def run(setting: Setting) -> None:
    time_resuming(setting.scratch)
    for ema in (None, 0.999):
        time_saving(setting.scratch, ema)
