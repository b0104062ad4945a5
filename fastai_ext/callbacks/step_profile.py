"""Say where the time of a training step goes."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from fastai.basic_data import DeviceDataLoader
from fastai.basic_train import Learner, LearnerCallback
from fastai.callback import Callback
from fastai.torch_core import to_device
from tabulate import tabulate

from fastai_ext.base.distributed import leads_group
from fastai_ext.base.files import PathLike, write_bytes
from fastai_ext.errors import InputError
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.loop.stopwatch import Stopwatch

__all__ = ["StepProfile"]

_DATA, _COPY, _TRANSFORMS = "waiting for data", "copy to device", "batch transforms"
_VALIDATION = "validation"
_AFTER = {  # what fastai does once the callbacks have had a hook
    "epoch_begin": _DATA,
    "batch_begin": "forward",
    "loss_begin": "loss",
    "backward_begin": "backward",
    "backward_end": "optimizer",
    "step_end": "optimizer",  # it zeroes the gradients
    "batch_end": _DATA,
}
_MODEL = "try precision auto, channels_last, compile, a smaller crop or a smaller model"
_REMEDIES = {
    _DATA: "raise num_workers (data.workers in a config), or cache decoded images with cache_mb",
    _COPY: "set pin_memory on the loader, and send images as bytes",
    _TRANSFORMS: "make the dl_tfms cheaper, or move them into the data set and raise num_workers",
    "forward": _MODEL,
    "loss": "choose a cheaper loss or a smaller crop, or set compile",
    "backward": f"freeze the early layers, or {_MODEL}",
    "optimizer": "raise the batch size or accumulate, so that there are fewer steps",
    _VALIDATION: "raise validate_every",
    "Checkpointer": "save to a faster disk, raise checkpoint_every, or make the epochs longer",
}
_WARM_UP_STEPS, _TRACED_STEPS = 2, 3


def _peak_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class StepProfile(FitCallback, LearnerCallback):
    """Split a fit's time into the parts of its steps. Print it for the largest, and a remedy.

    The parts are "waiting for data", "copy to device", "batch transforms", "forward", "loss",
    "backward", "optimizer", each callback by its class's name, and "validation" as a whole. On
    CUDA it uses events, and adds no wait to a step. Under torchrun each rank has its own.

    Args:
        learn: The Learner.
        trace: A file into which `torch.profiler` writes three steps, as JSON for Perfetto.

    Attributes:
        table: Each part's seconds in the last fit, largest first.
        steps: The number of training batches in that fit.
        peak_memory: The most bytes that torch held on the GPU in that fit, or on another device
            that the process has ever held. It is None on Windows without a GPU.
    """

    _order = Order.PROFILE

    def __init__(self, learn: Learner, *, trace: PathLike | None = None) -> None:
        if trace is not None and Path(trace).is_dir():
            raise InputError(f"trace={str(trace)!r} is a folder. Name a file, such as trace.json.")
        super().__init__(learn)
        self.trace, self.steps = None if trace is None else str(trace), 0
        self.table: dict[str, float] = {}
        self.peak_memory: int | None = None

    def _join(self, fit: Fit) -> None:
        if fit.kind.trains:  # once the Learner is on its device, and the fit at its first epoch
            fit.at("train_ready", Order.LAST, lambda: _Recording(self, fit))

    def __repr__(self) -> str:
        if not self.steps or not (total := sum(self.table.values())):
            return "StepProfile: no step has been timed."
        rows = [
            (part, seconds, 1000 * seconds / self.steps, seconds / total)
            for part, seconds in self.table.items()
            if seconds >= total / 1000 or part in _AFTER.values()
        ]
        header = ["part", "seconds", "ms a step", "share"]
        memory = f" Peak memory: {self.peak_memory / 2**20:,.0f} MB." if self.peak_memory else ""
        largest, *_, share = rows[0]
        remedy = _REMEDIES.get(largest, "have that callback do less in each batch, or remove it")
        return (
            f"{tabulate(rows, header, floatfmt=('', '.3f', '.2f', '.1%'))}\n"
            f"{self.steps} step(s) took {total:.2f} s.{memory}\n"
            f"The largest part is {largest}, with {share:.0%}. To shrink it, {remedy}."
        )


class _Recording:
    """Follows one fit, and fills in its profile when that ends, however it ends."""

    def __init__(self, profile: StepProfile, fit: Fit) -> None:
        self.profile, self.fit, self.device = profile, fit, torch.device(fit.learn.data.device)
        self.watch, self.steps = Stopwatch(self.device), 0
        self._epoch, self._tracing = fit.enter(ExitStack()), fit.enter(ExitStack())
        self._validates = False
        left = (fit.epochs - fit.position.epoch) * len(fit.learn.data.train_dl)
        self._first_traced = max(min(_WARM_UP_STEPS, left - _TRACED_STEPS), 0)
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        fit.observer = self._observe
        fit.at("epoch_begin", Order.PROFILE, self._time_batches)
        fit.at("epoch_begin", Order.LAST, self._trace_if_due, once=True)
        fit.at("batch_end", Order.LAST, self._count_step)
        fit.at("validation_begin", Order.FIRST, self._epoch.close)
        fit.at("epoch_end", Order.FIRST, self._epoch.close)
        fit.at("train_end", Order.FIRST, self._finish)

    def _observe(self, hook: str, callback: Callback | None) -> None:
        if hook in ("validation_begin", "epoch_end"):
            self._validates = hook == "validation_begin"
        if self._validates:
            self.watch.switch(_VALIDATION)
        elif callback is not None:
            self.watch.switch(type(callback).__name__.lstrip("_"))
        else:
            self.watch.switch(_AFTER.get(hook))

    def _time_batches(self) -> None:
        """Tell the wait for a batch from what fastai's loader then does to it."""
        loader = self.fit.learn.data.train_dl
        loader = getattr(loader, "__dict__", {}).get("_target", loader)  # within a planned one
        if not isinstance(loader, DeviceDataLoader):
            return
        process, own = loader.proc_batch, vars(loader).get("proc_batch")

        def timed(batch: Any) -> Any:
            if self.watch.part != _DATA:  # a callback has asked for it
                return process(batch)
            self.watch.switch(_COPY)
            batch = to_device(batch, loader.device)
            self.watch.switch(_TRANSFORMS)
            batch = process(batch)
            self.watch.switch(_DATA)
            return batch

        loader.proc_batch = timed
        if own is None:
            self._epoch.callback(delattr, loader, "proc_batch")
        else:
            self._epoch.callback(setattr, loader, "proc_batch", own)

    def _count_step(self) -> None:
        if self.fit.state["train"]:
            self.steps += 1
            self.watch.add_up()
            self._trace_if_due()

    def _trace_if_due(self) -> None:
        if not (self.profile.trace and leads_group()):
            return
        self.watch.switch(None)
        if self.steps == self._first_traced:
            tracer = torch.profiler.profile(record_shapes=True)
            self._tracing.callback(self._write_trace, tracer)
            self._tracing.enter_context(tracer)
        elif self.steps == self._first_traced + _TRACED_STEPS:
            self._tracing.close()

    def _write_trace(self, tracer: torch.profiler.profile) -> None:
        with tempfile.TemporaryDirectory() as folder:  # torch would only log a failed write
            tracer.export_chrome_trace(str(written := Path(folder, "trace.json")))
            write_bytes(Path(str(self.profile.trace)), written.read_bytes())

    def _finish(self) -> None:
        self.fit.observer, profile = None, self.profile
        self.watch.stop()
        profile.table = dict(sorted(self.watch.seconds.items(), key=lambda item: -item[1]))
        profile.steps, profile.peak_memory = self.steps, _peak_memory(self.device)
