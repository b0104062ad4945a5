"""Train, log and checkpoint with one call."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from fastai.basic_train import Learner
from fastai.callback import Callback

from fastai_ext.base.devices import Precision, precision_on, why_no_precision
from fastai_ext.base.files import PathLike
from fastai_ext.callbacks.averaging import AveragedWeights
from fastai_ext.callbacks.checkpointer import Checkpointer
from fastai_ext.callbacks.gradients import GradientAccumulation, GradientNormClipping
from fastai_ext.callbacks.precision import Autocast
from fastai_ext.callbacks.processes import DistributedTraining
from fastai_ext.callbacks.run_logger import RunLogger
from fastai_ext.callbacks.schedule import ScheduleLR, ValidateEvery
from fastai_ext.callbacks.stopping import EarlyStopping, FiniteLossGuard
from fastai_ext.checkpoints.policy import Keep
from fastai_ext.errors import InputError
from fastai_ext.loop.monitor import Mode
from fastai_ext.schedules import Flat, OneCycle
from fastai_ext.training.acceleration import accelerated
from fastai_ext.training.default_rates import default_rates
from fastai_ext.training.failures import explained_failures
from fastai_ext.training.result import FitResult
from fastai_ext.training.stock_callbacks import stock_callbacks_suspended
from fastai_ext.training.supervisor import Supervisor

__all__ = ["FitResult", "fit_and_log"]


def fit_and_log(
    learn: Learner,
    monitor: str,
    save: str = "bestmodel",
    epochs: int = 40,
    start_epoch: int = 0,
    lr: float | slice | Sequence[float] | None = None,
    wd: float | None = None,
    load: PathLike | None = None,
    no_one_cycle: bool = False,
    pct_start: float = 0.3,
    *,
    mode: Mode = "auto",
    resume: bool = False,
    keep: Keep = 2,
    seed: int | None = None,
    callbacks: Sequence[Callback] = (),
    schedule: Callable[[int, int], float] | None = None,
    accumulate: int = 1,
    clip: float | None = None,
    patience: int | None = None,
    validate_every: int = 1,
    precision: Precision = "fp32",
    channels_last: bool = False,
    compile: bool = False,
    sync_bn: bool = False,
    find_unused_parameters: bool = False,
    tensorboard: bool = False,
    ema: float | None = None,
    checkpoint_every: int | str | None = None,
) -> FitResult:
    """Train `learn`, alone or under torchrun, with a CSV, checkpoints and the best model.

    The Learner is left with the last epoch's weights, which with `ema` are the averaged ones, and
    with none of the driver's callbacks.

    Args:
        learn: The Learner. Its `path` and `model_dir` say where the files go.
        monitor: The column that decides the best epoch. Case and punctuation may differ.
        save: The run's name. Earlier files of that name are moved aside, unless it continues.
        epochs: The total, counted from 0.
        start_epoch: Continue from `<save>_<start_epoch - 1>`, or else from `load`.
        lr: The peak rate: a number, a slice, or one for each layer group. By default each group
            gets a rate that suits it, and a run that goes on keeps its own.
        wd: The weight decay, if not the Learner's.
        load: A checkpoint's name or path, whose weights to start from.
        no_one_cycle: Train at a flat rate.
        pct_start: The fraction of one-cycle's steps in which the rate rises.
        mode: "min" or "max". "auto" asks the metric, or else goes by the column's name.
        resume: Continue from the newest whole checkpoint, or start if there is none. With more
            `epochs` than before, it lengthens the run, and the rate ramps up to at most half of
            `lr` before it falls again.
        keep: The checkpoints to keep: the last N, "every:N", "powers_of_two" or "all".
        seed: Seeds the generators, the shuffling and the augmentation.
        callbacks: More callbacks, for this fit only.
        schedule: A function of `(step, total)` that replaces one-cycle, such as `Polynomial()`.
        accumulate: The number of batches in one optimizer step.
        clip: The largest gradient norm. It adds the column `grad_norm`.
        patience: Stop after this many scored epochs without a better `monitor`.
        validate_every: Validate after every so many epochs, and after the last.
        precision: "bf16" or "fp16" runs the forward pass under torch's autocast. "auto" is bf16
            where the device has it natively, and else fp32 on a CPU and fp16 on a GPU.
        channels_last: Keep the weights in the NHWC layout during the fit.
        compile: Run the model, and the pack's losses, through `torch.compile`.
        sync_bn: Under torchrun, compute batch-norm statistics across all GPUs.
        find_unused_parameters: Under torchrun, allow a pass that leaves some parameters out.
        tensorboard: Write TensorBoard events too.
        ema: Validate and save as the best model a moving average of the weights, with this decay
            for each optimizer step, such as 0.999. See `AveragedWeights`.
        checkpoint_every: Also save within an epoch: after every so many optimizer steps, or after
            a time such as "30s", "10min" or "1.5h". SIGTERM saves without it too.

    Returns:
        The whole run's table, its best epoch, and the paths of its files.

    Raises:
        InputError: An argument is wrong, or a callback would fight over a file or the rate.
        CheckpointError: The run can't be continued with these settings or this data, or can't
            be saved.
        NonFiniteError: A loss or a weight became NaN or infinite.
        ResourceError: Memory ran out, or a data worker died.
        RankError: Another process failed or was lost.
    """
    rates = default_rates(learn) if lr is None else lr
    _check_arguments(learn, epochs, rates, wd)
    precision = precision_on(device := torch.device(learn.data.device), precision)
    if finding := why_no_precision(device, precision):
        warnings.warn(
            f"precision is {precision}, but {finding}, so training may be slow. Set it to auto; a "
            "run may change it as it resumes.",
            stacklevel=2,
        )
    if schedule is None:
        schedule = Flat() if no_one_cycle else OneCycle(pct_start=pct_start)
    own: list[Callback] = []
    with (
        explained_failures(learn) as batch_sizes,
        stock_callbacks_suspended(learn, own) as stock_fp16,
        accelerated(learn, channels_last=channels_last, compile=compile),
    ):
        if stock_fp16 is not None:
            precision = "fp16" if precision == "fp32" else precision
            clip = stock_fp16.clip if clip is None else clip
        checkpointer = Checkpointer(
            learn,
            monitor,
            save,
            mode=mode,
            keep=keep,
            resume=resume,
            start_epoch=start_epoch,
            load=load,
            checkpoint_every=checkpoint_every,
        )
        own += [
            DistributedTraining(
                learn, sync_bn=sync_bn, find_unused_parameters=find_unused_parameters
            ),
            Supervisor(learn, checkpointer, seed, batch_sizes, has_default_rates=lr is None),
            FiniteLossGuard(),
            checkpointer,
            RunLogger(learn, save, tensorboard=tensorboard),
        ]
        if schedule != Flat():  # which leaves the rate to a user's own scheduler
            own.append(ScheduleLR(learn, schedule))
        if accumulate != 1:
            own.append(GradientAccumulation(learn, accumulate))
        if clip is not None:
            own.append(GradientNormClipping(learn, clip))
        if patience is not None:
            own.append(EarlyStopping(learn, monitor, patience=patience, mode=mode))
        if validate_every != 1:
            own.append(ValidateEvery(validate_every))
        if precision != "fp32":
            own.append(Autocast(learn, precision))
        if ema is not None:
            own.append(AveragedWeights(learn, ema))
        given = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
        learn.fit(epochs, rates, wd=wd, callbacks=[*given, *own])

    files, history = checkpointer.files, checkpointer.history
    if checkpointer.best_epoch is None:
        warnings.warn(f"{monitor} never had a value, so there is no best model.", stacklevel=2)
    return FitResult(
        history=[dict(zip(history.columns, row, strict=True)) for row in history.rows],
        best_epoch=checkpointer.best_epoch,
        best_score=checkpointer.best_score,
        best_path=files.best,
        csv_path=files.csv,
        log_path=files.log,
        checkpoint_paths=[files.checkpoints[epoch] for epoch in sorted(files.checkpoints)],
        monitor=checkpointer.watched.name,
        mode=checkpointer.watched.mode,
        rate_factors=checkpointer.rate_factors,
    )


def _check_arguments(learn: Learner, epochs: int, lr: Any, wd: float | None) -> None:
    if epochs < 1:
        raise InputError(f"epochs must be 1 or more, not {epochs}.")
    groups = len(learn.layer_groups)
    if isinstance(lr, slice) and lr.start and groups == 1:
        raise InputError(
            f"lr={lr} needs several layer groups. Split the Learner, or pass one rate."
        )
    rates = np.atleast_1d(learn.lr_range(lr))
    if len(rates) not in (1, groups) or not (np.isfinite(rates) & (rates >= 0)).all():
        raise InputError(
            f"lr={lr} must be a rate of 0 or more, or one for each of {groups} layer groups."
        )
    if wd is not None and not np.all(np.isfinite(wd) & (np.asarray(wd) >= 0)):
        raise InputError(f"wd must be a number of 0 or more, not {wd}.")
    if not len(learn.data.train_dl):
        raise InputError(
            f"The batch size {learn.data.train_dl.batch_size} leaves no whole batch in "
            f"{len(learn.data.train_dl.dataset)} training samples. Lower it."
        )
