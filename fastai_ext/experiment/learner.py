"""Build a Learner, and the arguments of `fit_and_log`, from a config."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from torch import nn

from fastai_ext.base.devices import select_device
from fastai_ext.base.files import PathLike
from fastai_ext.base.rng import seed_everything
from fastai_ext.callbacks.confusion import SegmentationMetrics
from fastai_ext.callbacks.data_time import DataTime
from fastai_ext.data.dataset import SegmentationData, with_checked_splits
from fastai_ext.errors import ConfigError
from fastai_ext.experiment.columns import extra_columns, has_monitored, with_object_as_monitor
from fastai_ext.experiment.components import build_model, choose_device
from fastai_ext.experiment.datasets import open_data
from fastai_ext.experiment.facts import Fact
from fastai_ext.experiment.fine_tuning import load_starting_weights, with_model_of_run
from fastai_ext.experiment.imports import call_import
from fastai_ext.experiment.schema import Config, Import, values_with
from fastai_ext.experiment.training_data import build_bunch, class_weights_for, resolved
from fastai_ext.losses.custom import CustomLoss
from fastai_ext.losses.lovasz import LovaszLoss
from fastai_ext.losses.pixels import CrossEntropyLoss, DiceLoss, FocalLoss, WeightedSum
from fastai_ext.models.defaults import group_rates
from fastai_ext.models.foreign import as_segmenter
from fastai_ext.models.layers import set_batch_norm_momentum
from fastai_ext.moved import names_once_in
from fastai_ext.schedules import Flat, FlatCosine, OneCycle, Polynomial, Schedule

__all__ = ["build_learner", "build_schedule", "fit_options"]
__getattr__ = names_once_in(__name__)

_LOVASZ_BINS = 1024


def _build_callback(code: Import, key: str, learn: Learner) -> Callback:
    callback = call_import(code, key, learn=learn, model=learn.model)
    if not isinstance(callback, Callback):
        raise ConfigError(
            f"{key} returned a {type(callback).__name__}. It must return a fastai Callback."
        )
    return callback


def _model_for_training(
    config: Config, classes: list[str]
) -> tuple[nn.Module, list[nn.Sequential]]:
    """Return the model, with its starting weights and frozen stages, and its layer groups."""
    model, options = build_model(config, len(classes)), config.model
    segmenter = as_segmenter(model)
    if options.weights is not None:
        load_starting_weights(model, options.weights, classes)
    if options.frozen_stages:
        segmenter.freeze_stages(int(options.frozen_stages))
    set_batch_norm_momentum(model, float(options.bn_momentum))
    return model, segmenter.layer_groups()


def _build_loss(config: Config, dataset: SegmentationData) -> Any:
    options, ignore_index = config.loss, dataset.ignore_index
    if options.custom is not None:
        offered = {"ignore_index": ignore_index, "n_classes": len(dataset.classes)}
        return CustomLoss(call_import(options.custom, "loss.custom", **offered))
    cross_entropy = CrossEntropyLoss(
        weight=class_weights_for(config, dataset),
        label_smoothing=options.label_smoothing,
        hardest=options.hardest,
        ignore_index=ignore_index,
    )
    terms = [
        (options.cross_entropy, cross_entropy),
        (options.dice, DiceLoss(ignore_index=ignore_index)),
        (options.focal, FocalLoss(ignore_index=ignore_index)),
        (options.lovasz, LovaszLoss(bins=_LOVASZ_BINS, ignore_index=ignore_index)),
    ]
    if not any(factor for factor, _ in terms):
        raise ConfigError(
            "Every loss has the weight 0. Set one above 0, such as loss.cross_entropy=1."
        )
    return WeightedSum(*(term for term in terms if term[0]))


def _warn_of_a_ruinous_rate(config: Config) -> None:
    """A config that was written for a convolutional network keeps its rates when it is reused."""
    optimizer, usual = config.optimizer, config.model.defaults()
    rate = float(optimizer.lr) * float(optimizer.backbone_lr_factor)
    if optimizer.name == "adamw" and rate > usual.highest_backbone_lr:
        warnings.warn(
            f"{config.model.backbone} would train at the rate {rate:.2g}, at which a pretrained "
            "transformer forgets what it knows. Set optimizer.lr, optimizer.backbone_lr_factor "
            "and optimizer.layer_decay to auto.",
            stacklevel=3,
        )


def build_learner(
    config: Config,
    path: PathLike = ".",
    *,
    dataset: SegmentationData | None = None,
    trust: bool = False,
) -> Learner:
    """Return the Learner that `fastai-ext train` would train.

    It seeds the random generators with `config.seed`.

    Args:
        config: The result of `load_config`.
        path: The Learner's folder. Checkpoints go into its subfolder `checkpoints`.
        dataset: A data set that is already open, to use in place of the config's.
        trust: Allow a run in `model.weights` to bring its own `model.custom`, which is code.

    Raises:
        ConfigError: The device is unavailable, a score is unknown, or the config's own code can't
            be used.
        DataError: The data set has faults.
        CheckpointError: The starting weights can't be read or downloaded.
    """
    dataset = open_data(config) if dataset is None else with_checked_splits(dataset)
    config = resolved(with_model_of_run(config, trust=trust), dataset)
    suited = with_object_as_monitor(config, dataset, config.model_fields_set)
    if suited is not config and not has_monitored(Path(path, "checkpoints"), config.monitor):
        config = suited  # a run that has begun keeps its own monitor
    extra = extra_columns(config, dataset.classes)
    device = select_device(choose_device(config.device))
    _warn_of_a_ruinous_rate(config)
    seed_everything(config.seed)
    model, layer_groups = _model_for_training(config, dataset.classes)
    is_adamw = config.optimizer.name == "adamw"
    learn = Learner(
        build_bunch(config, dataset, model, device, path),
        model,
        opt_func=(
            partial(torch.optim.Adam, betas=(0.9, 0.99), fused=True)
            if is_adamw
            else partial(torch.optim.SGD, momentum=0.9)
        ),
        true_wd=is_adamw,  # fastai's own decay is what makes Adam AdamW
        bn_wd=False,
        wd=config.optimizer.weight_decay,
        loss_func=_build_loss(config, dataset),
        layer_groups=layer_groups,
        model_dir="checkpoints",
    )
    learn.callbacks += [
        SegmentationMetrics(
            learn,
            len(dataset.classes),
            ignore_index=dataset.ignore_index,
            extra=extra,
            classes=dataset.classes,
            tolerance=config.boundary_tolerance,
        ),
        DataTime(learn, unit="s"),
        *(
            _build_callback(code, f"callbacks.{index}", learn)
            for index, code in enumerate(config.callbacks)
        ),
    ]
    vars(learn)["chosen_for_data"] = config.model_dump(include={"monitor", "validate_every"})
    return learn


def build_schedule(config: Config) -> Schedule:
    """Return the config's schedule."""
    warmup, floor = config.schedule.warmup, config.schedule.floor
    return {
        "one_cycle": OneCycle(
            pct_start=warmup, final_div=1 / floor if floor else OneCycle.final_div
        ),
        "flat": Flat(warmup=warmup),
        "flat_cosine": FlatCosine(warmup=warmup, floor=floor),
        "polynomial": Polynomial(warmup=warmup, floor=floor),
    }[config.schedule.name]


def fit_options(config: Config, learn: Learner) -> dict[str, Any]:
    """Return the keyword arguments with which `fit_and_log(learn, ...)` follows a config.

    Args:
        config: The result of `load_config`.
        learn: The Learner to train. Its last layer group gets `optimizer.lr`, and the others what
            `optimizer.backbone_lr_factor` and `optimizer.layer_decay` make of that. If it is
            from `build_learner`, it also has the `monitor` and `validate_every` that suit its data.
    """
    config = with_model_of_run(config, trust=True)  # no code runs here
    chosen = vars(learn).get("chosen_for_data", {})
    optimizer = config.optimizer
    rates = map(float, (optimizer.lr, optimizer.backbone_lr_factor, optimizer.layer_decay))
    return {
        **values_with(config, Fact.FOR_FIT_AND_LOG),
        **{key: value for key, value in chosen.items() if key not in config.model_fields_set},
        "lr": group_rates(len(learn.layer_groups), *rates),
        "schedule": build_schedule(config),
        "channels_last": config.model.custom is None,  # a custom model may call `view`
    }
