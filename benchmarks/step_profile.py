"""StepProfile against known delays, and what it and the guards of fit_and_log cost a step."""

import io
import random
import statistics
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import pairwise
from typing import Any

import torch
from fastai.basic_data import DataBunch
from fastai.basic_train import Learner
from fastai.callback import Callback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastai_ext as fx
from benchmarks.measure import Setting, report
from fastai_ext.callbacks.non_finite import FiniteLossGuard
from fastai_ext.callbacks.splitting import BatchSplitting
from fastai_ext.callbacks.step_profile import StepProfile
from fastai_ext.loop.failures import BatchSizes
from fastai_ext.loop.replay import Replay

BS, N_CLASSES, REPEATS = 4, 12, 12
DELAYS = {  # in milliseconds
    "waiting for data": 40,
    "batch transforms": 20,
    "forward": 30,
    "loss": 20,
    "backward": 50,
    "optimizer": 25,
    "Slow": 15,
}


def learner(setting: Setting, model: nn.Module, shape: tuple[int, int], steps: int) -> Learner:
    images = torch.randn(steps * BS, 3, *shape)
    pairs = TensorDataset(images, torch.randint(N_CLASSES, images[:, 0].shape))
    loaders = DataLoader(pairs, BS), DataLoader(TensorDataset(images[:0]), BS)
    data = DataBunch(*loaders, device=setting.device, path=setting.scratch)
    return Learner(data, model, loss_func=nn.CrossEntropyLoss(), silent=True)


def known_delays(setting: Setting) -> None:
    """Sleep in each part of a tiny model's step. Each sleep is timed, since it may overrun."""
    slept = dict.fromkeys(DELAYS, 0.0)

    def delayed(part: str, function: Callable[..., Any] = lambda *_, **__: None) -> Any:
        def slow(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            time.sleep(DELAYS[part] / 1000)
            slept[part] += time.perf_counter() - start
            return function(*args, **kwargs)

        return slow

    class Slow(Callback):
        on_batch_end = delayed("Slow")

    class SlowSGD(torch.optim.SGD):
        step = delayed("optimizer", torch.optim.SGD.step)

    learn = learner(setting, nn.Conv2d(3, N_CLASSES, 1), (4, 4), 20)
    learn.fit(1)  # the first step loads libraries
    loader, learn.opt_func = learn.data.train_dl, SlowSGD
    loader.dl.collate_fn = delayed("waiting for data", loader.dl.collate_fn)
    loader.tfms = [delayed("batch transforms", lambda batch: batch)]
    learn.model.register_forward_hook(delayed("forward"))
    learn.model.weight.register_hook(delayed("backward"))
    learn.loss_func = delayed("loss", learn.loss_func)
    learn.create_opt(1e-3)
    learn.fit(1, callbacks=[Slow(), profile := StepProfile(learn)])
    for part, seconds in slept.items():
        figures = {"measured": profile.table[part], "slept": seconds}
        report(part, figures, ("measured", "slept"), unit="s", at_least=1, at_most=1.05)


def guards(learn: Learner, *, guard: bool, pieces_of: int | None = None) -> list[Callback]:
    splitting = BatchSplitting(replay := Replay(), BatchSizes(learn))
    splitting.load_state_dict({"training model": pieces_of} if pieces_of else {})
    return [replay, splitting, *[FiniteLossGuard(splitting)] * guard]


class CpuClock(Callback):
    """Notes the CPU time at the end of each step."""

    def on_train_begin(self, **kwargs: Any) -> None:
        self.ends: list[float] = []

    def on_batch_end(self, **kwargs: Any) -> None:
        self.ends.append(1000 * time.process_time())


def cpu_milliseconds(learn: Learner, rivals: dict[str, Callable[[], list]]) -> dict[str, float]:
    """Return the median CPU time of a step with each rival's callbacks, which take turns."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(REPEATS):
        for name in random.sample(list(rivals), len(rivals)):
            learn.fit(1, 1e-4, callbacks=[*rivals[name](), clock := CpuClock()])
            times[name] += [end - start for start, end in pairwise(clock.ends)]
    return {name: statistics.median(own) for name, own in times.items()}


def costs(setting: Setting) -> None:
    """A real step's noise hides these costs. So they are also taken where a step is short."""
    real = learner(setting, fx.UPerNet(N_CLASSES, width=64), (192, 256), 5)
    short = learner(setting, nn.Conv2d(3, N_CLASSES, 1), (4, 4), 300)

    def rivals(learn: Learner) -> dict[str, Callable[[], list]]:
        usual = [fx.SegmentationMetrics(learn), fx.ScheduleLR(learn, fx.OneCycle())]
        return {
            "plain": lambda: usual,
            "profiled": lambda: [*usual, StepProfile(learn)],
            "ready to split": lambda: [*usual, *guards(learn, guard=False)],
            "guarded too": lambda: [*usual, *guards(learn, guard=True)],
        }

    halves = {"in halves": lambda: guards(real, guard=False, pieces_of=BS // 2)}
    with redirect_stdout(io.StringIO()):
        step = cpu_milliseconds(real, rivals(real) | halves)
        least = cpu_milliseconds(short, rivals(short))
    for name in list(step)[1:]:
        report("a UPerNet's step", step, (name, "plain"), at_most=None if name in halves else 1.02)
    for name in list(least)[1:]:
        report("a step of one small layer", least, (name, "plain"))


def run(setting: Setting) -> None:
    known_delays(setting)
    costs(setting)
