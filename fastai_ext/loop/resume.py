"""Describe a fit's settings, and decide whether and at what rates it may continue a run."""

import math
import warnings
from dataclasses import asdict
from pathlib import Path

from fastai.basic_train import Learner
from fastai.callbacks import OneCycleScheduler

from fastai_ext.base.distributed import group_size, leads_group
from fastai_ext.checkpoints.policy import refused
from fastai_ext.checkpoints.state import RunState, Setup, schedule_text
from fastai_ext.errors import CheckpointError
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.history import Monitor
from fastai_ext.models.layers import marked_weights
from fastai_ext.schedules import Flat, FlatCosine, OneCycle, Polynomial, Schedule

__all__ = ["asks_for_more", "check_can_continue", "continue_rates", "describe_setup"]

_FLAT, _FASTAI_ONE_CYCLE = "flat", "fit_one_cycle"
_SAMPLES = 9


def _describe_schedule(fit: Fit, steps: int) -> tuple[str, list[float] | None]:
    """Return the schedule's text, and for a plain function some of its values."""
    if stock := fit.find(OneCycleScheduler):
        names = ("moms", "div_factor", "pct_start", "final_div")
        return schedule_text(_FASTAI_ONE_CYCLE, {name: vars(stock)[name] for name in names}), None
    if (schedule := fit.rates.schedule) is None:
        return _FLAT, None
    if not isinstance(schedule, Schedule):
        sampled = [(steps - 1) * index // (_SAMPLES - 1) for index in range(_SAMPLES)]
        return "a function", [float(f"{schedule(step, steps):.4g}") for step in sampled]
    if type(schedule) in (OneCycle, Flat, FlatCosine, Polynomial):
        return schedule_text(type(schedule).__name__, asdict(schedule)), None
    return str(schedule), None


def describe_setup(fit: Fit, monitor: Monitor) -> Setup:
    """Return the settings of a fit that has just begun."""
    wrapper, loader = fit.learn.opt, fit.learn.data.train_dl
    batch_size = getattr(loader, "batch_size", None)  # a user's own loader may have none
    sizes = [
        sum(weight.numel() for weight in group["params"] if weight.requires_grad)
        for group in wrapper.opt.param_groups
    ]
    steps = fit.epochs * math.ceil(len(loader) / fit.batches_per_step)
    schedule, samples = _describe_schedule(fit, steps)
    return Setup(
        columns=fit.history.columns,
        monitor=monitor.name,
        mode=monitor.mode,
        trainable=list(map(sum, zip(sizes[::2], sizes[1::2], strict=True))),
        optimizer=type(wrapper.opt).__name__,
        lr=[float(rate) for rate in wrapper._lr],
        wd=[float(wd) for wd in wrapper._wd],
        accumulate=fit.batches_per_step,
        batches=len(loader),
        schedule=schedule,
        schedule_samples=None if fit.batches_per_epoch else samples,  # the steps aren't known yet
        epochs=None if schedule == _FLAT else fit.epochs,
        ema=fit.average.decay if fit.average else 0.0,
        batch_size=int(batch_size) if batch_size else None,
    )


def asks_for_more(fit: Fit, run: RunState) -> bool:
    """Return whether `fit` has more epochs than `run` was to have, and can bend its schedule."""
    is_longer = run.epochs is not None and fit.epochs > run.epochs
    return is_longer and not run.setup.schedule.startswith(_FASTAI_ONE_CYCLE)


def _lacks_only_norms(learn: Learner, before: list[int], now: list[int]) -> bool:
    """Return whether the layer groups differ only in batch norms that fastai doesn't know."""
    norms = [marked_weights(group, batch_norms_only=True) for group in learn.layer_groups]
    sizes = [sum(weight.numel() for weight in group if weight.requires_grad) for group in norms]
    return len(before) == len(now) == len(sizes) and all(
        old in (new, new - size) for old, new, size in zip(before, now, sizes, strict=True)
    )


def check_can_continue(
    path: Path, run: RunState, learn: Learner, now: Setup, *, lengthened: bool
) -> None:
    """Refuse to continue the `run` in `path` under other settings, and name each change."""
    before, changes = run.setup, run.setup.changes_to(now)
    if run.froze_norms and _lacks_only_norms(learn, before.trainable, now.trainable):
        del changes["trainable"]  # the checkpoint freezes them again
    other_processes = len(run.ranks) != group_size()
    other_data = before.batches != now.batches and before.batch_size in (None, now.batch_size)
    if faults := refused(
        changes.values(),
        lengthened=lengthened,
        other_processes=other_processes,
        other_data=other_data,
    ):
        named = [f"{fault.name} was {fault.before}, and is now {fault.now}" for fault in faults]
        length = f" To change only the length, swap resume for start_epoch={run.next_epoch}."
        raise CheckpointError(
            f"{path} can't be continued: {'; '.join(named)}. Restore that, or start a run under "
            f"another name with load={path.stem!r}."
            + (length if changes.get("epochs") in faults else "")
        )
    if other_processes and leads_group():
        warnings.warn(
            f"The run had {len(run.ranks)} process(es), and goes on with {group_size()}. It "
            "is no longer bit-identical to an unbroken one.",
            stacklevel=2,
        )
    elif other_data and leads_group():
        warnings.warn(
            f"An epoch had {before.batches} batch(es), and now has {now.batches}. The run goes on "
            "from the same point of its schedule.",
            stacklevel=2,
        )


def continue_rates(fit: Fit, run: RunState, now: Setup, *, lengthens: bool) -> None:
    """Plan the rates of the steps that are left, once the fit's parts are restored."""
    rates, old_epochs = fit.rates, run.epochs or fit.epochs
    if not rates.factors:
        rates.assume((row[0] for row in run.rows), run.setup.steps, old_epochs)
    if lengthens:
        within = run.within_epoch
        batch = within.batch_among(now.batches, now.accumulate) if within else 0
        done = run.next_epoch * now.steps + math.ceil(batch / now.accumulate)
        rates.lengthen(done=done, old_total=old_epochs * now.steps, total=fit.epochs * now.steps)
        if run.stopped or rates.lengthening:  # a rising rate sets the scores back
            fit.history.patience_from = run.next_epoch
    elif old_epochs != fit.epochs:  # `start_epoch` follows the plain schedule for that length
        rates.lengthening = None
