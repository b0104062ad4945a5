"""SIGKILL at 100 random moments, and the same call again each time, beside an unbroken run."""

import csv
import io
import itertools
import random
import shutil
import signal
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

import fastai_ext as fx
from benchmarks.measure import Setting, seconds_of
from benchmarks.processes import CONTEXT
from fastai_ext.data.synthetic import write_scenes

KILLS, EPOCHS = 100, 12


def train(data: Path, out: Path, ready: Any) -> None:
    """Train few batches of a large model, so that many kills fall inside a save."""
    fx.seed_everything(0)
    options = ["model.backbone=resnet10t", "model.pretrained=false", "model.width=8", "device=cpu"]
    config = fx.load_config(None, [f"data.path={data}", f"epochs={EPOCHS}", *options])
    learn = fx.build_learner(config, out)
    ready.set()
    with redirect_stdout(io.StringIO()):
        fx.fit_and_log(learn, resume=True, **fx.fit_options(config, learn))


def attempt(data: Path, out: Path, lifetime: float | None) -> bool:
    """Return whether the run ended before it was killed."""
    child = CONTEXT.Process(target=train, args=(data, out, ready := CONTEXT.Event()))
    child.start()
    ready.wait(120)
    child.join(lifetime)
    child.kill()
    child.join()
    if child.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"The run failed by itself, with the status {child.exitcode}.")
    return child.exitcode == 0


def results(out: Path) -> tuple[Any, Any]:
    """Return the files' names and the CSV less its times, and then the saved weights."""
    with (out / "bestmodel.csv").open() as file:
        rows = [{**row, "time": 0, "data_time_s": 0} for row in csv.DictReader(file)]
    files = sorted((out / "checkpoints").iterdir())
    weights = [torch.load(path) for path in files]
    return ([path.name for path in files], rows), [saved.get("model", saved) for saved in weights]


def run(setting: Setting) -> None:
    data = write_scenes(setting.scratch / "few", train=8, val=2, height=48, width=64)
    whole, broken = setting.scratch / "whole", setting.scratch / "broken"
    attempt(data, setting.scratch / "warm-up", None)
    seconds = seconds_of(lambda: attempt(data, whole, None))
    table, weights = results(whole)

    rng, kills, inside_saves = random.Random(0), 0, 0
    for runs in itertools.count(1):
        while not attempt(data, broken, rng.uniform(0, seconds / 4) if kills < KILLS else None):
            kills += 1
            inside_saves += any(broken.rglob("*.partial"))
        own_table, own_weights = results(broken)
        if own_table != table:
            raise AssertionError(f"{own_table} differs from {table}")
        torch.testing.assert_close(own_weights, weights, atol=0, rtol=0)
        if kills == KILLS:
            print(
                f"  {kills} kills, {inside_saves} inside a save: all {runs} runs are bit-identical"
            )
            return
        shutil.rmtree(broken)
