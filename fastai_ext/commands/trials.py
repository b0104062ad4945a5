"""The small real jobs of `doctor --train`. Each returns its speed in images a second."""

import copy
import csv
import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from fastai.basic_train import Learner, load_learner
from fastai.callback import Callback
from fastai.vision import open_image
from torch import Tensor

from fastai_ext.base.devices import select_device, why_no_precision
from fastai_ext.base.ops import resize
from fastai_ext.base.progress import ProgressBarCtx
from fastai_ext.config.load import load_config
from fastai_ext.data.dataset import open_dataset
from fastai_ext.data.synthetic import write_scenes
from fastai_ext.driver import fit_and_log
from fastai_ext.errors import FastaiExtError, cause_of
from fastai_ext.imaging.row_chunks import labels_at
from fastai_ext.inference.predictor import Predictor
from fastai_ext.losses.lovasz import LovaszLoss
from fastai_ext.losses.pixels import CrossEntropyLoss, DiceLoss, FocalLoss
from fastai_ext.metrics.confusion import ConfusionMatrix
from fastai_ext.runs.learner import build_learner, fit_options
from fastai_ext.runs.scoring import DataRequest, TrainedModel

__all__ = ["Outcome", "run_checks"]

T = TypeVar("T")
_SETTINGS = (
    *("model.backbone=resnet10t", "model.pretrained=false", "model.width=16", "epochs=4"),
    *("data.batch_size=8", "data.workers=0", "augmentation.crop=64", "optimizer.lr=2e-2"),
    *("precision=fp32", "keep=1", "callbacks=[{target: 'fastai_ext:ImagesPerSecond'}]"),
)
_LEAST_ACCURACY = 0.6  # the commonest class has about a quarter of the pixels
_RANK_SECONDS = 300
_PRECISIONS = ("fp32", "bf16", "fp16")


class TrialError(FastaiExtError):
    """A trial ran, and gave a wrong result."""


def _expect_close(what: str, found: Any, wanted: Any, tolerance: float) -> None:
    found, wanted = (torch.as_tensor(value).detach().cpu().double() for value in (found, wanted))
    if not (error := float((found - wanted).norm() / wanted.norm())) <= tolerance:
        raise TrialError(f"{what} by {error:.2%}; {tolerance:.2%} is allowed")


def _expect_learning(rows: list[dict[str, Any]]) -> float:
    if not (accuracy := float(rows[-1]["pixel_acc"])) >= _LEAST_ACCURACY:
        raise TrialError(f"it learnt too little: the pixel accuracy is {accuracy:.0%}")
    return float(rows[-1]["images_per_s"])


class _Stopped(Exception):
    pass


class _Losses(Callback):
    """Record the losses of one epoch's first batches, and on request stop the fit there."""

    def __init__(self, epoch: int, *, stop: bool = False) -> None:
        self.epoch, self.stop, self.values = epoch, stop, list[float]()

    def on_batch_end(self, epoch: int, last_loss: Tensor, **kwargs: Any) -> None:
        if epoch == self.epoch and len(self.values) < 3:
            self.values.append(float(last_loss))
        if self.stop and len(self.values) == 3:
            raise _Stopped


class Trials:
    """The trials for `device`. They write synthetic scenes and their runs into `folder`."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        self.device, self.folder = device, folder
        self.scenes = write_scenes(folder / "scenes", train=64, val=8, height=72, width=96)
        self._settings = [*_SETTINGS, f"data.path={self.scenes}", f"device={device}"]
        self._trained: Learner | None = None

    def _fit(
        self, *settings: str, out: str | None = None, callbacks: tuple[Callback, ...] = ()
    ) -> tuple[Learner, list[dict[str, Any]]]:
        config = load_config(None, [*self._settings, *settings])
        learn = build_learner(config, out or tempfile.mkdtemp(dir=self.folder))
        result = fit_and_log(learn, resume=True, callbacks=callbacks, **fit_options(config, learn))
        return learn, result.history

    def _timed(self, work: Callable[[], T]) -> tuple[T, float]:
        work()  # the first call loads kernels
        wait = torch.get_device_module(self.device).synchronize
        wait()
        start, result = perf_counter(), work()
        wait()
        return result, perf_counter() - start

    def _trained_learner(self) -> Learner:
        self._trained = self._trained or self._fit()[0]
        return self._trained

    def train(self, precision: str, compile: bool) -> float:
        """Train from random weights, to well above chance."""
        torch.compiler.reset()  # past its limit of recompilations, torch would run eagerly
        learn, history = self._fit(f"precision={precision}", f"compile={compile}")
        if precision == "fp32" and not compile:
            self._trained = learn
        return _expect_learning(history)

    def workers(self) -> float:
        """Train with workers, which must not change the batches."""
        without, with_workers = _Losses(0), _Losses(0)
        self._fit("epochs=2", callbacks=(without,))
        history = self._fit("epochs=2", "data.workers=2", callbacks=(with_workers,))[1]
        _expect_close("workers change the losses", with_workers.values, without.values, 0.01)
        return history[-1]["images_per_s"]

    def resume(self, precision: str) -> float:
        """Stop within an epoch, and repeat its steps from the checkpoint."""
        out, settings = tempfile.mkdtemp(dir=self.folder), ("epochs=3", f"precision={precision}")
        before, after = _Losses(2, stop=True), _Losses(2)
        with suppress(_Stopped):
            self._fit(*settings, out=out, callbacks=(before,))
        saved = (Path(out) / "bestmodel.csv").read_text()
        history = self._fit(*settings, out=out, callbacks=(after,))[1]
        if not (Path(out) / "bestmodel.csv").read_text().startswith(saved):
            raise TrialError("the run started anew")
        _expect_close("the resumed losses differ", after.values, before.values, 0.005)
        return history[-1]["images_per_s"]

    def export(self) -> float:
        """Save a predictor and a Learner, which must predict as the model does on the CPU."""
        learn, dataset = self._trained_learner(), open_dataset(self.scenes)
        path = Predictor(learn.model, dataset.classes).save(self.folder / "model.safetensors")
        learn.export(self.folder / "export.pkl")
        images = sorted((self.scenes / "images" / "val").iterdir())
        on_cpu = Predictor(copy.deepcopy(learn.model).cpu(), dataset.classes)
        wanted = np.stack([on_cpu.predict(image) for image in images])

        loaded = Predictor.load(path, device=self.device)
        masks, seconds = self._timed(lambda: [loaded.predict(image) for image in images])
        exported = load_learner(self.folder, device=self.device)
        labels = [exported.predict(open_image(image))[1][0].cpu() for image in images]
        for kind, found in (("predictor", masks), ("exported Learner", labels)):
            if (same := (np.stack(found) == wanted).mean()) < 0.99:
                raise TrialError(f"the {kind} agrees with the CPU on only {same:.1%} of the pixels")
        return len(images) / seconds

    def loss(self) -> float:
        """Compare the model, and each loss with its gradient, with the CPU's in float64."""
        learn = self._trained_learner()
        images, masks = next(iter(learn.data.valid_dl))
        exact = copy.deepcopy(learn.model).cpu().double().eval()(images.cpu().double()).detach()
        logits = learn.model.eval()(images)
        _expect_close("the logits differ", logits, exact, 0.01)  # a GPU convolves in TF32

        def step(loss: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
            value = loss(logits := logits.detach().requires_grad_(), masks.to(logits.device))
            return value, torch.autograd.grad(value, logits)[0]

        mined = CrossEntropyLoss(label_smoothing=0.1, hardest=0.5)
        for loss in (learn.loss_func, mined, DiceLoss(), FocalLoss(), LovaszLoss()):
            name = type(loss).__name__
            found, wanted = step(loss, exact.to(logits)), step(copy.deepcopy(loss), exact)
            _expect_close(f"{name} differs", found[0], wanted[0], 0.001)
            _expect_close(f"the gradient of {name} differs", found[1], wanted[1], 0.01)
        large = resize(masks, (480, 640))  # enough for several bands
        with torch.no_grad():
            in_bands = learn.loss_func(logits, large)
        whole = copy.deepcopy(learn.loss_func)(logits.cpu(), large.cpu())
        _expect_close("the loss in bands differs", in_bands, whole, 0.001)
        return len(images) / self._timed(lambda: step(learn.loss_func, logits))[1]

    def counts(self) -> float:
        """Count a confusion matrix in bands, and compare it with numpy's count on the CPU."""
        generator = torch.Generator().manual_seed(0)
        logits = torch.randn(4, 19, 60, 80, generator=generator)
        masks = resize(torch.randint(20, (4, 30, 40), generator=generator), (480, 640))
        labels = resize(logits, (480, 640)).numpy().argmax(1)
        wanted = np.bincount((masks.numpy() * 19 + labels).ravel()).reshape(20, 19)[:19]
        logits, masks = logits.to(self.device), masks.to(self.device)

        def count() -> np.ndarray:
            counts = ConfusionMatrix(19, ignore_index=19)
            counts.update(labels_at(logits, (480, 640)), masks)
            return counts.matrix

        found, seconds = self._timed(count)
        if not np.array_equal(found.sum(1), wanted.sum(1)):
            raise TrialError(f"{found.sum()} pixels were counted, or miscounted, of {wanted.sum()}")
        _expect_close("the counts differ", found, wanted, 0.001)  # a near tie may fall either way
        return len(masks) / seconds

    def two_ranks(self) -> float:
        """Train under torchrun, and score the result again in this process."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        out, on_gpus = self.folder / "ranks", self.device.type == "cuda"
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"),
            *("-m", "fastai_ext", "train", f"--out={out}", *self._settings),
            *(f"device={self.device.type}", f"sync_bn={on_gpus}", "data.batch_size=4"),
        ]
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        with (log := self.folder / "ranks.log").open("w") as output:
            job = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | loopback)
        try:
            job.wait(_RANK_SECONDS)
        except subprocess.TimeoutExpired:
            raise TrialError(f"the ranks hadn't ended after {_RANK_SECONDS} s") from None
        finally:
            job.terminate()  # on SIGTERM, torchrun ends its ranks
            job.wait()
        if job.returncode:
            lines = log.read_text(errors="replace").splitlines() or ["no output"]
            raise TrialError(next((line for line in lines if "error: " in line.lower()), lines[-1]))
        rows = list(csv.DictReader((out / "train.csv").read_text().splitlines()))
        model = TrainedModel.open(out, str(self.device))
        alone = model.evaluate(model.open_data(DataRequest())).miou
        _expect_close(
            "the ranks' mIoU differs", max(float(row["miou"]) for row in rows), alone, 0.01
        )
        return _expect_learning(rows)


class Outcome(NamedTuple):
    """One row of `doctor --train`. `reason` says why the check failed or was skipped."""

    check: str
    result: Literal["passed", "failed", "skipped"]
    images_per_s: float | None = None
    reason: str | None = None


def _checks(trials: Trials) -> Iterator[tuple[str, str | None, Callable[[], float]]]:
    """Yield each check's name, why it can't run here, and its trial. The slow ones come last."""
    lacks = {precision: why_no_precision(trials.device, precision) for precision in _PRECISIONS}
    for precision in _PRECISIONS:
        yield f"train {precision}", lacks[precision], partial(trials.train, precision, False)
    yield "train with workers", None, trials.workers
    for precision in ("fp32", "fp16"):  # the latter has a scaler to restore
        yield f"stop and resume {precision}", lacks[precision], partial(trials.resume, precision)
    yield "export and predict", None, trials.export
    yield "loss against the CPU", None, trials.loss
    yield "counts against the CPU", None, trials.counts
    yield "two ranks with sync_bn", _why_no_second_gpu(trials.device), trials.two_ranks
    for precision in _PRECISIONS:
        obstacle = lacks[precision] or _why_no_compiler(trials.device)
        yield f"train {precision} compiled", obstacle, partial(trials.train, precision, True)


def run_checks(device: torch.device, *, debug: bool = False) -> Iterator[Outcome]:
    """Yield each check's outcome as it ends. With `debug`, the first failure is raised."""
    with tempfile.TemporaryDirectory(prefix="fastai_ext_doctor_") as folder:
        for name, obstacle, trial in _checks(Trials(select_device(device), Path(folder))):
            yield Outcome(name, "skipped", None, obstacle) if obstacle else _try(name, trial, debug)


def _try(name: str, trial: Callable[[], float], debug: bool) -> Outcome:
    try:
        with redirect_stdout(io.StringIO()), ProgressBarCtx(show=False):
            return Outcome(name, "passed", float(trial()))
    except Exception as error:  # a crash is this check's result too
        if debug:
            raise
        kind = "" if isinstance(error, TrialError) else f"{type(error).__name__}: "
        return Outcome(name, "failed", None, kind + cause_of(error))


def _why_no_compiler(device: torch.device) -> str | None:
    """Say what `torch.compile` lacks on `device`, if anything."""
    if device.type == "mps":
        return "torch.compile is untested on mps"
    if device.type == "cpu":
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        return None if any(map(shutil.which, compilers)) else "there is no C++ compiler"
    if find_spec("triton") is None:
        return "Triton isn't installed"
    if torch.cuda.get_device_capability(device) < (7, 0):
        return "this GPU is too old for Triton"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return None if any(map(shutil.which, compilers)) else "Triton needs a C compiler"


def _why_no_second_gpu(device: torch.device) -> str | None:
    """Say why two ranks can't each have a GPU, or return None if they can."""
    has_two = device.type == "cuda" and torch.cuda.device_count() > 1
    return None if has_two else "it needs two GPUs"
