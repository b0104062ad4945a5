"""What must stay the same for a run to continue."""

import math
import warnings
from typing import Any

from fastai.basic_train import Learner
from fastai.callbacks import OneCycleScheduler

from fastai_ext.callbacks.gradients import GradientAccumulation
from fastai_ext.callbacks.history import History, Monitor
from fastai_ext.callbacks.running import RunningFit
from fastai_ext.callbacks.schedule import ScheduleLR
from fastai_ext.distributed import get_world_size, is_main_process
from fastai_ext.errors import CheckpointError
from fastai_ext.models.layers import marked_weights
from fastai_ext.schedules import Schedule
from fastai_ext.training.start import Start

__all__ = ["check_same_setup", "describe_setup"]

_EPOCHS, _SHAPE = "epochs in the schedule", "the schedule's shape"
_BATCHES = "the number of batches in an epoch"
_WEIGHTS = "the number of trainable weights in the layer groups"


def _describe_schedule(fit: RunningFit, n_epochs: int, steps: int) -> dict[str, Any]:
    if stock := fit.find(OneCycleScheduler):
        names = ("moms", "div_factor", "pct_start", "final_div")
        arguments = ", ".join(f"{name}={getattr(stock, name)}" for name in names)
        return {"the schedule": f"fit_one_cycle({arguments})", _EPOCHS: n_epochs}
    if (own := fit.find(ScheduleLR)) is None:
        return {"the schedule": "flat"}
    if isinstance(own.schedule, Schedule):
        return {"the schedule": str(own.schedule), _EPOCHS: n_epochs}
    # A function has no arguments to compare, so its values stand for it.
    shape = [f"{own.schedule((steps - 1) * it // 8, steps):.4g}" for it in range(9)]
    return {"the schedule": "a function", _SHAPE: " ".join(shape), _EPOCHS: n_epochs}


def describe_setup(
    learn: Learner, fit: RunningFit, monitor: Monitor, n_epochs: int
) -> dict[str, Any]:
    """Return the settings of a fit, under names fit for an error."""
    groups = learn.opt.opt.param_groups
    sizes = [sum(it.numel() for it in group["params"] if it.requires_grad) for group in groups]
    accumulation, batches = fit.find(GradientAccumulation), len(learn.data.train_dl)
    accumulate = accumulation.n_batches if accumulation else 1
    return {
        "the list of columns": History.of(fit).columns,
        "monitor": f"{monitor.name} ({monitor.mode})",
        _WEIGHTS: [
            weights + biases for weights, biases in zip(sizes[::2], sizes[1::2], strict=True)
        ],
        "the optimizer": type(learn.opt.opt).__name__,
        "the schedule's lr": [float(rate) for rate in learn.opt._lr],
        "wd": [float(wd) for wd in learn.opt._wd],
        "accumulate": accumulate,
        _BATCHES: batches,
        **_describe_schedule(fit, n_epochs, n_epochs * math.ceil(batches / accumulate)),
    }


def _differ_by_frozen_norms(before: list[int], now: list[int], learn: Learner) -> bool:
    """Recognise a run of the first release, whose `freeze` froze timm's batch norms too."""
    norms = [marked_weights(group, batch_norms_only=True) for group in learn.layer_groups]
    sizes = [sum(weight.numel() for weight in group if weight.requires_grad) for group in norms]
    return len(before) == len(now) == len(sizes) and all(
        old in (new, new - size) for old, new, size in zip(before, now, sizes, strict=True)
    )


def check_same_setup(
    learn: Learner, start: Start, now: dict[str, Any], *, may_lengthen: bool
) -> None:
    """Refuse to continue under other columns, layer groups or schedule, and name each change."""
    if not (start.run and start.path):
        return
    before, exempt = start.run["setup"], {_EPOCHS, _SHAPE} if may_lengthen else set()
    if _differ_by_frozen_norms(before[_WEIGHTS], now[_WEIGHTS], learn):
        exempt.add(_WEIGHTS)  # the checkpoint freezes them again
    if len(start.run["ranks"]) != get_world_size():
        exempt |= {_BATCHES, _SHAPE, "accumulate"}
        if is_main_process():
            warnings.warn(
                f"The run had {len(start.run['ranks'])} process(es), and goes on with "
                f"{get_world_size()}. It is no longer bit-identical to an unbroken one.",
                stacklevel=2,
            )
    changes = {
        name: f"{name} was {before[name]}, and is now {value}"
        for name, value in now.items()
        if name in before and name not in exempt and before[name] != value
    }
    if changes:
        lengthen = f" To change only the length, pass start_epoch={start.epoch} in place of resume."
        raise CheckpointError(
            f"{start.path} can't be continued: {'; '.join(changes.values())}. Restore that, or "
            f"start a run under another name with load={start.path.stem!r}."
            + (lengthen if _EPOCHS in changes else "")
        )
