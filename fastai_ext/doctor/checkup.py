"""Run every trial that a device allows, and keep going when one fails."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from fastai_ext.base.devices import select_device, why_no_precision
from fastai_ext.base.progress import ProgressBarCtx
from fastai_ext.doctor.machine import why_no_compiler, why_no_second_gpu
from fastai_ext.doctor.trials import TrialError, Trials
from fastai_ext.errors import cause_of

__all__ = ["Outcome", "run_checks"]

_PRECISIONS = ("fp32", "bf16", "fp16")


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
    yield "two ranks with sync_bn", why_no_second_gpu(trials.device), trials.two_ranks
    for precision in _PRECISIONS:
        obstacle = lacks[precision] or why_no_compiler(trials.device)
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
    except TrialError as error:
        if debug:
            raise
        return Outcome(name, "failed", None, cause_of(error))
    except Exception as error:  # a crash is this check's result too
        if debug:
            raise
        return Outcome(name, "failed", None, f"{type(error).__name__}: {cause_of(error)}")
