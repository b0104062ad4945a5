"""Describe a running fit's settings, for its checkpoints."""

from dataclasses import asdict

from fastai.basic_train import Learner
from fastai.callbacks import OneCycleScheduler

from fastai_ext.checkpoints.schedule_spec import FASTAI_ONE_CYCLE, FLAT, FUNCTION, ScheduleSpec
from fastai_ext.checkpoints.setup import Setup
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.monitor import Monitor
from fastai_ext.models.layers import marked_weights
from fastai_ext.schedules import Flat, FlatCosine, OneCycle, Polynomial, Schedule

__all__ = ["describe_setup", "trainable_norms"]

_OWN_SCHEDULES = (OneCycle, Flat, FlatCosine, Polynomial)
_FASTAI_ARGUMENTS = ("moms", "div_factor", "pct_start", "final_div")
_SAMPLES = 9


def _describe_schedule(fit: Fit, steps: int) -> tuple[ScheduleSpec, list[float] | None]:
    """Examine the user's schedule. Return its description, and for a function some values."""
    if stock := fit.find(OneCycleScheduler):
        arguments = {name: vars(stock)[name] for name in _FASTAI_ARGUMENTS}
        return ScheduleSpec.from_arguments(FASTAI_ONE_CYCLE, arguments), None
    if fit.scheduler is None:
        return ScheduleSpec(FLAT), None
    if not isinstance(schedule := fit.scheduler.schedule, Schedule):
        sampled = [(steps - 1) * index // (_SAMPLES - 1) for index in range(_SAMPLES)]
        return ScheduleSpec(FUNCTION), [float(f"{schedule(step, steps):.4g}") for step in sampled]
    if type(schedule) in _OWN_SCHEDULES:
        return ScheduleSpec.from_arguments(type(schedule).__name__, asdict(schedule)), None
    return ScheduleSpec.from_text(str(schedule)), None


def describe_setup(learn: Learner, fit: Fit, monitor: Monitor) -> Setup:
    """Return the settings of a fit that has just begun."""
    loader = learn.data.train_dl
    sizes = [
        sum(weight.numel() for weight in group["params"] if weight.requires_grad)
        for group in learn.opt.opt.param_groups
    ]
    schedule, samples = _describe_schedule(fit, fit.epochs * fit.steps_per_epoch(loader))
    return Setup(
        columns=fit.history.columns,
        monitor=monitor.name,
        mode=monitor.mode,
        trainable=[
            weights + biases for weights, biases in zip(sizes[::2], sizes[1::2], strict=True)
        ],
        optimizer=type(learn.opt.opt).__name__,
        lr=[float(rate) for rate in learn.opt._lr],
        wd=[float(wd) for wd in learn.opt._wd],
        accumulate=fit.batches_per_step,
        batches=len(loader),
        schedule=schedule,
        schedule_samples=samples,
        epochs=None if schedule.name == FLAT else fit.epochs,
        ema=fit.average.decay if fit.average else 0.0,
    )


def trainable_norms(learn: Learner) -> list[int]:
    """Count each layer group's trainable weights in batch norms that fastai doesn't know."""
    groups = [marked_weights(group, batch_norms_only=True) for group in learn.layer_groups]
    return [sum(weight.numel() for weight in group if weight.requires_grad) for group in groups]
