"""Carry a run's learning rates over to a later start, which may have more epochs."""

import math

from fastai_ext.checkpoints.lengthening import plan_lengthening
from fastai_ext.checkpoints.schedule_spec import FASTAI_ONE_CYCLE
from fastai_ext.checkpoints.setup import Setup
from fastai_ext.checkpoints.state import RunState
from fastai_ext.loop.fit import Fit

__all__ = ["asks_for_more", "continue_rates", "rebuilt_factors"]


def asks_for_more(fit: Fit, run: RunState) -> bool:
    """Return whether `fit` has more epochs than `run` was to have, and can bend its schedule."""
    is_longer = run.epochs is not None and fit.epochs > run.epochs
    return is_longer and run.setup.schedule.name != FASTAI_ONE_CYCLE


def rebuilt_factors(fit: Fit, epochs: list[int], per_epoch: int, n_epochs: int) -> list[float]:
    """Return the schedule's factors in `epochs`, for a run that didn't record them."""
    steps = [epoch * per_epoch + step for epoch in epochs for step in range(per_epoch)]
    if fit.scheduler is None:
        return [1.0] * len(steps)
    return [float(fit.scheduler.schedule(step, n_epochs * per_epoch)) for step in steps]


def _steps_done(run: RunState, now: Setup) -> int:
    within = run.within_epoch
    batch = within.batch_among(now.batches, now.accumulate) if within else 0
    return run.next_epoch * now.steps + math.ceil(batch / now.accumulate)


def continue_rates(fit: Fit, run: RunState, now: Setup, *, lengthens: bool) -> None:
    """Give `fit` the factors so far, and the plan for its own steps under the settings `now`."""
    old_epochs = run.epochs or fit.epochs
    if run.rate_factors is None:
        trained = [row[0] for row in run.rows]
        fit.rate_factors[:] = rebuilt_factors(fit, trained, run.setup.steps, old_epochs)
    else:
        fit.rate_factors[:] = run.rate_factors.tolist()
    fit.patience_from = run.patience_from
    if old_epochs == fit.epochs:  # otherwise `start_epoch` follows the plain, longer schedule
        fit.lengthening = run.lengthening
    if lengthens and fit.scheduler is not None:
        fit.lengthening = plan_lengthening(
            fit.scheduler.schedule,
            run.lengthening,
            done=_steps_done(run, now),
            old_total=old_epochs * now.steps,
            total=fit.epochs * now.steps,
        )
    if lengthens and (run.stopped or fit.lengthening):  # a rising rate sets the scores back
        fit.patience_from = run.next_epoch
