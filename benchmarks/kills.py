"""SIGKILL at 1,000 random moments, and the same call again each time, beside an unbroken run."""

import csv
import gc
import io
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
import warnings
from collections import Counter
from contextlib import redirect_stdout, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from fastai.basic_train import Learner
from fastai.callback import Callback
from fastai.vision import SegmentationItemList, get_transforms
from torch import nn

import fastai_ext as fx
from benchmarks.measure import Setting, seconds_of
from benchmarks.processes import alone
from fastai_ext.data.synthetic import write_scenes

KILLS = 1000
EPOCHS, BATCHES, BS = 3, 6, 2
FORK = multiprocessing.get_context("fork")


class Case(NamedTuple):
    name: str
    every: int | str
    accumulate: int = 1
    ranks: int = 1
    workers: int = 0
    is_stock: bool = False

    def saved_before(self, batch: int) -> int:
        """Return how many of the run's batches must be on the disk once `batch` has begun."""
        first = batch - batch % BATCHES
        if isinstance(self.every, str):
            return first  # the clock promises no step
        every = self.every * self.accumulate  # an epoch has whole steps
        return max(first, batch - batch % every)


CASES = [
    Case("every step", 1),
    Case("accumulated, every second step", 2, accumulate=2),
    Case("a stock DataBunch with ScaleJitter", 2, is_stock=True),
    Case("by the clock, with a worker", "0.02s", workers=1),
    Case("two ranks, accumulated", 1, accumulate=2, ranks=2),
]


class Journal(Callback):
    """Appends the number of each training batch to a file, unbuffered, as it begins."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_batch_begin(self, train: bool, epoch: int, num_batch: int, **kwargs: Any) -> None:
        if train and fx.is_main_process():
            with self.path.open("ab", buffering=0) as file:
                file.write(bytes([epoch * BATCHES + num_batch]))


def make_learner(case: Case, folder: Path) -> Learner:
    scenes = write_scenes(
        folder / "scenes", train=BATCHES * BS * case.ranks, val=2, height=24, width=32
    )
    out = folder / "run"
    if case.is_stock:
        lists = SegmentationItemList.from_folder(scenes / "images", presort=True)
        labelled = lists.split_by_folder("train", "val").label_from_func(
            lambda image: scenes / "masks" / image.parent.name / image.name,
            classes=(scenes / "classes.txt").read_text().split(),
        )
        collate = fx.ScaleJitter([12, 16], pad_label=255)
        augmented = labelled.transform(get_transforms(), size=16, tfm_y=True)
        data = augmented.databunch(out, BS, num_workers=0, collate_fn=collate, no_check=True)
    else:
        dataset = fx.open_dataset(scenes)
        data = fx.segmentation_bunch(dataset, bs=BS, num_workers=case.workers, path=out)
    layers = [nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1)]
    model = nn.Sequential(*layers, nn.Conv2d(4, data.c, 1))
    return Learner(
        data, model, loss_func=fx.CrossEntropyLoss(), callback_fns=[fx.SegmentationMetrics]
    )


def train(case: Case, learn: Learner, *callbacks: Callback) -> None:
    with redirect_stdout(io.StringIO()):
        fx.fit_and_log(
            learn,
            "miou",
            "run",
            EPOCHS,
            resume=True,
            seed=0,
            ema=0.9,
            clip=0.5,
            accumulate=case.accumulate,
            checkpoint_every=case.every,
            callbacks=callbacks,
        )


def run_rank(case: Case, learn: Learner, folder: Path, rank: int) -> None:
    os.setpgid(0, 0)  # so that its workers can be ended with it
    sys.stderr = (folder / f"errors_{rank}.txt").open("w")
    warnings.filterwarnings("error", ".*(damaged|moved aside|another run)")
    if case.ranks > 1:
        meeting = (folder / "meeting").as_uri()
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=case.ranks)
    train(case, learn, Journal(folder / "journal"))


def attempt(
    case: Case, learn: Learner, folder: Path, lifetime: float, victim: int = 0
) -> tuple[bool, bytes]:
    """Return whether the run ended before it was killed, and the batches that it began."""
    (journal := folder / "journal").write_bytes(b"")
    (folder / "meeting").unlink(missing_ok=True)
    ranks = [
        FORK.Process(target=run_rank, args=(case, learn, folder, n)) for n in range(case.ranks)
    ]
    for rank in ranks:
        rank.start()
    has_ended = bool(wait([rank.sentinel for rank in ranks], lifetime))
    if not has_ended:
        ranks[victim].kill()
    for rank in ranks:
        rank.join(60 if has_ended else 0.02)  # the others go on for a moment, as under torchrun
        rank.kill()
        with suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGKILL)
        rank.join()
    codes = [rank.exitcode for rank in ranks]
    if any(codes) and (has_ended or codes[victim] not in (0, -signal.SIGKILL)):
        errors = "".join(path.read_text() for path in folder.glob("errors_*.txt"))
        raise RuntimeError(f"{case.name}: the run failed by itself, with {codes}.\n{errors}")
    return not any(codes), journal.read_bytes()


def take_results(out: Path) -> tuple[Any, Any]:
    """Return the files' names and the CSV less its times, then the tensors. Delete the run."""
    with (out / "run.csv").open() as file:
        rows = [{**row, "time": 0} for row in csv.DictReader(file)]
    names = sorted(str(path.relative_to(out)) for path in out.rglob("*"))
    saved = [torch.load(path, weights_only=True) for path in sorted(out.rglob("*.pth"))]
    tensors = [
        (
            each["model"],
            each["opt"].get("state"),
            each["opt"]["fastai_ext"].get("shared", {}).get("average"),
        )
        for each in saved
    ]
    shutil.rmtree(out)
    return (names, rows), tensors


def kill_often(case: Case, folder: Path, kills: int) -> Counter[str]:
    """Kill runs of one case until there have been `kills`, and check each against its twin."""
    train(case, make_learner(case, folder / "warm-up"))  # the forks then import nothing
    learn, rng, counts = make_learner(case, folder), random.Random(0), Counter[str]()
    gc.freeze()
    seconds = seconds_of(lambda: attempt(case, learn, folder, 120))
    table, tensors = take_results(learn.path)
    while counts["kills"] < kills:
        has_ended, last = False, None
        while not has_ended:
            lifetime = rng.uniform(0, seconds / 2) if counts["kills"] < kills else 120
            has_ended, begun = attempt(case, learn, folder, lifetime, rng.randrange(case.ranks))
            if begun:
                lowest, highest = (0, 0) if last is None else (case.saved_before(last), last + 1)
                if not lowest <= begun[0] <= highest:
                    raise AssertionError(f"{case.name}: killed in {last}, resumed at {begun[0]}")
                if any(after != before + 1 for before, after in itertools.pairwise(begun)):
                    raise AssertionError(f"{case.name}: trained the batches {list(begun)}")
                counts["within"] += begun[0] % BATCHES > 0
                last = begun[-1]
            counts["kills"] += not has_ended
            counts["in saves"] += any(learn.path.rglob("*.partial"))
        own_table, own_tensors = take_results(learn.path)
        if own_table != table:
            raise AssertionError(f"{case.name}: {own_table} differs from {table}")
        torch.testing.assert_close(own_tensors, tensors, atol=0, rtol=0)
        counts["runs"] += 1
    return counts


def kill_all(scratch: Path, kills: int) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME=loopback)
    multiprocessing.set_start_method("fork", force=True)  # for the data workers
    torch.set_num_threads(1)
    for number, case in enumerate(CASES):
        started = time.perf_counter()
        counts = kill_often(case, scratch / f"kills_{number}", kills // len(CASES))
        print(
            f"  {case.name}: {counts['kills']} kills, {counts['in saves']} left a half-written "
            f"file; {counts['within']} starts within an epoch; {counts['runs']} runs in "
            f"{time.perf_counter() - started:.0f} s",
            flush=True,
        )
    print(
        "  Every run is bit-identical, and none went back further than its last save.", flush=True
    )


def run(setting: Setting) -> None:
    alone(kill_all, setting.scratch, KILLS)
