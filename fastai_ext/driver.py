"""Train, log and checkpoint with one call."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from fastai.callbacks import MixedPrecision
from fastai.torch_core import batch_to_half, get_model, model2half

from fastai_ext.base.devices import Precision, precision_on, why_no_precision
from fastai_ext.base.distributed import is_main_process
from fastai_ext.base.durations import seconds_in
from fastai_ext.base.files import PathLike
from fastai_ext.base.notebooks import paragraph, table
from fastai_ext.callbacks.averaging import AveragedWeights
from fastai_ext.callbacks.checkpointer import Checkpointer
from fastai_ext.callbacks.gradients import GradientAccumulation, GradientNormClipping
from fastai_ext.callbacks.non_finite import FiniteLossGuard
from fastai_ext.callbacks.precision import Autocast
from fastai_ext.callbacks.processes import DistributedTraining
from fastai_ext.callbacks.run_logger import RunLogger
from fastai_ext.callbacks.schedule import ScheduleLR, ValidateEvery
from fastai_ext.callbacks.splitting import BatchSplitting
from fastai_ext.callbacks.stopping import EarlyStopping
from fastai_ext.callbacks.time_limit import Deadline, TimeLimit
from fastai_ext.callbacks.tracking import Tracking
from fastai_ext.callbacks.unlabelled import UnlabelledImages
from fastai_ext.checkpoints.policy import Keep
from fastai_ext.errors import InputError
from fastai_ext.inference.photos import Photos
from fastai_ext.inference.predictor import Predictor
from fastai_ext.loop.acceleration import accelerated
from fastai_ext.loop.failures import explained_failures
from fastai_ext.loop.fit import Fit, Kind, current_fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.history import Mode
from fastai_ext.loop.loader import seed_batches
from fastai_ext.loop.optimizer import OptimizerStep
from fastai_ext.loop.order import Order
from fastai_ext.loop.replay import Replay
from fastai_ext.models.catalogue import Kind as BackboneKind
from fastai_ext.models.defaults import defaults_for, group_rates
from fastai_ext.models.foreign import Segmenter
from fastai_ext.schedules import Flat, OneCycle

__all__ = ["FitResult", "fit_and_log"]
_LAST_ROWS = 10


@dataclass(frozen=True, repr=False)
class FitResult:
    """What `fit_and_log` returns: the whole run so far, earlier starts included.

    Args:
        history: A dict for each epoch, with the CSV's columns as its keys.
        best_epoch: The epoch with the best `monitor`, or None if that never had a value.
        best_score: Its value of `monitor`.
        best_path: The checkpoint with that epoch's weights.
        csv_path: The table, with a row for each epoch.
        log_path: The plain-text log.
        checkpoint_paths: The epochs' checkpoints that are kept, oldest first.
        monitor: The column that chose the best epoch.
        mode: Whether its lowest or its highest value is best.
        rate_factors: The schedule's fraction of the peak rate at each optimizer step so far.
    """

    history: list[dict[str, Any]]
    best_epoch: int | None
    best_score: float | None
    best_path: Path
    csv_path: Path
    log_path: Path
    checkpoint_paths: list[Path]
    monitor: str = field(default="score", kw_only=True)
    mode: Literal["min", "max"] | None = field(default=None, kw_only=True)
    rate_factors: list[float] = field(default_factory=list, kw_only=True)

    def _summary(self) -> list[str]:
        if self.best_epoch is None:
            best = f"no {self.monitor}, and so no best model"
        else:
            extreme = {"min": "lowest", "max": "highest", None: "best"}[self.mode]
            best = (
                f"the {extreme} {self.monitor} is {self.best_score:.4f}, in epoch {self.best_epoch}"
            )
        model = [] if self.best_epoch is None else [f"Best model: {self.best_path}"]
        return [f"{len(self.history)} epoch(s); {best}.", *model, f"Table: {self.csv_path}"]

    def __repr__(self) -> str:
        return "\n".join(self._summary())

    def _repr_html_(self) -> str:
        """Show the best epoch and the last few."""
        headline, *files = map(paragraph, self._summary())
        earlier = [row for row in self.history[:-_LAST_ROWS] if row["epoch"] == self.best_epoch]
        rows = [*earlier, *self.history[-_LAST_ROWS:]]
        best = next((i for i, row in enumerate(rows) if row["epoch"] == self.best_epoch), None)
        scores = table(rows[0], (row.values() for row in rows), best) if rows else ""
        return headline + scores + "".join(files)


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
    ema: float | None = None,
    checkpoint_every: int | str | None = None,
    trackers: Sequence[str] = (),
    tracker_settings: Mapping[str, Any] | None = None,
    upload_pictures: bool = False,
    time: float | str | Deadline | None = None,
    unlabelled: PathLike | Photos | None = None,
    teacher: Predictor | None = None,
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
            `epochs` than before, it lengthens the run. The rate then rises to at most half of
            `lr`, or to what the old schedule still had ahead, before it falls again.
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
        ema: Validate and save as the best model a moving average of the weights, with this decay
            for each optimizer step, such as 0.999. See `AveragedWeights`.
        checkpoint_every: Also save within an epoch: after every so many optimizer steps, or after
            a time such as "30s", "10min" or "1.5h". SIGTERM saves without it too.
        trackers: Any of "tensorboard", "mlflow" and "wandb". Each needs the extra of its name, and
            gets the settings, each row of the CSV and, on this machine, a few predictions.
        tracker_settings: More settings for the trackers to show. Nested ones get dotted names.
        upload_pictures: Send the pictures of predictions to W&B and to an MLflow server too. They
            show validation images.
        time: How long the fit takes, in seconds or as "90s", "10m" or "1.5h". The first steps are
            timed, and each epoch gets as many batches as then fit. `epochs` is the most that the
            time is divided into. A resumed run does the steps that are left, at any pace.
        unlabelled: A folder of images without masks. Two thirds of the epochs train on the labels
            alone, and the rest also on masks that the model predicts for these images. Those of
            the validation data, and their relatives, are left out.
        teacher: A model that predicts those masks instead, for the last two thirds. Classes are
            matched by name.

    Returns:
        The whole run's table, its best epoch, and the paths of its files.

    Raises:
        InputError: An argument is wrong, a tracker is missing, or a callback would fight over a
            file or the rate.
        CheckpointError: The run can't be continued with these settings or this data, or can't
            be saved.
        NonFiniteError: A loss, a gradient or a weight became NaN or infinite. It names the cause.
        ResourceError: Memory ran out even with the batch split, or a data worker died.
        RankError: Another process failed or was lost.
    """
    # Settle the arguments.
    rates = _default_rates(learn) if lr is None else lr
    _check_arguments(learn, epochs, rates, wd)
    if teacher is not None and (unlabelled is None or not isinstance(teacher, Predictor)):
        raise InputError(
            "teacher must be a Predictor, such as Predictor.load(FILE), and unlabelled the folder "
            "of images that it is to label."
        )
    precision, clip = _precision_and_clip(learn, precision, clip)
    if schedule is None:
        schedule = Flat() if no_one_cycle else OneCycle(pct_start=pct_start)
    if time is not None and not isinstance(time, Deadline):
        time = Deadline(seconds_in(time))
        epochs = time.epochs(epochs, in_thirds=unlabelled is not None)
    given = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())

    # Prepare the Learner, for this fit only.
    own: list[Callback] = []
    with (
        explained_failures(learn) as batch_sizes,
        _in_place_of_stock_callbacks(learn, own),
        accelerated(learn, channels_last=channels_last, compile=compile),
    ):
        # Add what every fit has.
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
        checkpointer._has_default_rates = lr is None
        ranks = DistributedTraining(
            learn, sync_bn=sync_bn, find_unused_parameters=find_unused_parameters
        )
        splitting = BatchSplitting(replay := Replay(), batch_sizes)
        own += [ranks, _Supervisor(checkpointer, seed), batch_sizes]
        own += [replay, splitting, FiniteLossGuard(splitting)]
        own += [checkpointer, RunLogger(learn, save)]

        # Add what the options ask for.
        teaching = None
        if unlabelled is not None:
            teaching = UnlabelledImages(learn, unlabelled, teacher, schedule, precision, ema)
            own += filter(None, [teaching, teaching.average])
            schedule = schedule if schedule == Flat() else teaching.schedule
        if schedule != Flat():  # which leaves the rate to a user's own scheduler
            own.append(ScheduleLR(learn, schedule))
        if accumulate != 1:
            own.append(GradientAccumulation(learn, accumulate))
        if clip is not None:
            own.append(GradientNormClipping(learn, clip))
        if precision != "fp32":
            own.append(Autocast(learn, precision))
        if ema is not None:
            own.append(AveragedWeights(learn, ema))
        if time is not None:
            own.append(TimeLimit(time, precision, validate_every))
        elif validate_every != 1:
            own.append(ValidateEvery(validate_every))
        if patience is not None:
            own.append(EarlyStopping(learn, monitor, patience=patience, mode=mode))
        if trackers:
            options = {"precision": precision, "clip": clip, "patience": patience, "seed": seed}
            settings = {**options, **(tracker_settings or {})}
            own.append(Tracking(checkpointer, trackers, settings, upload_pictures=upload_pictures))

        learn.fit(epochs, rates, wd=wd, callbacks=[*given, *own])
    if teaching and is_main_process():
        teaching.tell_outcome(checkpointer.watched, checkpointer.history.rows)
    return _result_of(checkpointer)


def _default_rates(learn: Learner) -> list[float]:
    """Return a rate for each layer group: the head's for the last, and less for the backbone."""
    segmenter = Segmenter(get_model(learn.model))
    if (usual := segmenter.defaults) is None:
        usual = defaults_for(BackboneKind.CONVOLUTIONAL, pretrained=False)
        return group_rates(len(learn.layer_groups), usual.lr, usual.backbone_lr_factor, 1)
    *groups, _ = segmenter.layer_groups()
    *rates, head = group_rates(
        len(groups) + 1, usual.lr, usual.backbone_lr_factor, usual.layer_decay
    )
    rate_of = {
        weight: rate
        for group, rate in zip(groups, rates, strict=True)
        for weight in group.parameters()
    }
    # The Learner may be split otherwise. A group with any of the backbone gets the backbone's rate.
    return [
        max((rate_of[weight] for weight in group.parameters() if weight in rate_of), default=head)
        for group in learn.layer_groups
    ]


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


def _stock_fp16(learn: Learner) -> MixedPrecision | None:
    return next((other for other in learn.callbacks if isinstance(other, MixedPrecision)), None)


def _precision_and_clip(
    learn: Learner, asked: Precision, clip: float | None
) -> tuple[Any, float | None]:
    """Settle "auto", and take over what `learn.to_fp16()` was given."""
    precision = precision_on(device := torch.device(learn.data.device), asked)
    if finding := why_no_precision(device, precision):
        warnings.warn(
            f"precision is {precision}, but {finding}, so training may be slow. Set it to auto; a "
            "run may change it as it resumes.",
            stacklevel=3,
        )
    if stock := _stock_fp16(learn):
        return "fp16" if precision == "fp32" else precision, stock.clip if clip is None else clip
    return precision, clip


@contextmanager
def _in_float32(learn: Learner) -> Iterator[None]:
    learn.data.remove_tfm(batch_to_half)
    learn.model.float()
    if wrapper := vars(learn).get("opt"):
        own = set(learn.model.parameters())
        if all(own.issuperset(group["params"]) for group in wrapper.opt.param_groups):
            wrapper.opt.state.clear()  # it may be in half precision
        else:  # an earlier fit left it stepping fastai's copies of the weights
            learn.opt = wrapper.new(learn.layer_groups)
    try:
        yield
    finally:
        learn.data.add_tfm(batch_to_half)
        model2half(learn.model)


@contextmanager
def _in_place_of_stock_callbacks(learn: Learner, own: list[Callback]) -> Iterator[None]:
    """Suspend `to_distributed` and `to_fp16`. Afterwards, take `own` off the Learner."""
    stock = sys.modules.get("fastai.distributed")
    distributing = (stock.DistributedTrainer, stock.DistributedRecorder) if stock else ()
    suspended, is_halved = (MixedPrecision, *distributing), _stock_fp16(learn) is not None
    before = dict(vars(learn))
    learn.callbacks = [other for other in learn.callbacks if not isinstance(other, suspended)]
    try:
        with _in_float32(learn) if is_halved else nullcontext():
            yield
    except BaseException:
        learn.loss_func = before["loss_func"]  # a fit that is refused as it starts keeps mixup's
        raise
    finally:
        learn.callbacks = before["callbacks"]
        for name, value in list(vars(learn).items()):  # a LearnerCallback sets itself as one
            if any(value is callback for callback in own):
                delattr(learn, name)
                if name in before:
                    setattr(learn, name, before[name])


class _Supervisor(FitCallback):
    """Load weights early, seed the batches, and step the optimizer."""

    _order = Order.SUPERVISOR

    def __init__(self, checkpointer: Checkpointer, seed: int | None) -> None:
        self.checkpointer, self.seed = checkpointer, None if seed is None else int(seed)

    def _join(self, fit: Fit) -> None:
        fit.requested_seed, fit.step = self.seed, OptimizerStep(fit.learn)
        if fit.kind is Kind.FIT:  # before other callbacks open files or copy the model
            fit.at("train_begin", Order.HEADER, self.checkpointer.prepare)

    def on_train_begin(self, **kwargs: Any) -> None:
        seed_batches(current_fit())


def _result_of(checkpointer: Checkpointer) -> FitResult:
    files, history, watched = checkpointer.files, checkpointer.history, checkpointer.watched
    if checkpointer.best_epoch is None:
        warnings.warn(f"{watched.name} never had a value, so there is no best model.", stacklevel=3)
    return FitResult(
        history=[dict(zip(history.columns, row, strict=True)) for row in history.rows],
        best_epoch=checkpointer.best_epoch,
        best_score=checkpointer.best_score,
        best_path=files.best,
        csv_path=files.csv,
        log_path=files.log,
        checkpoint_paths=[files.checkpoints[epoch] for epoch in sorted(files.checkpoints)],
        monitor=watched.name,
        mode=watched.mode,
        rate_factors=checkpointer.rate_factors,
    )
