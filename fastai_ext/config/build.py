"""Build a Learner, and the arguments of `fit_and_log`, from a resolved config."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from torch import Tensor, nn

from fastai_ext.base.devices import select_device, usable_cores
from fastai_ext.base.files import PathLike
from fastai_ext.base.rng import seed_everything
from fastai_ext.base.tables import plain
from fastai_ext.bunch import segmentation_bunch
from fastai_ext.callbacks.confusion import SegmentationMetrics
from fastai_ext.callbacks.data_time import DataTime
from fastai_ext.config.imports import call_import
from fastai_ext.config.load import as_json, values_of
from fastai_ext.config.network import build_model, choose_device, preprocessing_of
from fastai_ext.config.schema import CODE_KEYS, Config, KeyTag, keys_with, values_with
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.cache import free_shared_memory
from fastai_ext.errors import ConfigError, InputError
from fastai_ext.evaluation.score_names import find_column, find_columns
from fastai_ext.losses.custom import CustomLoss
from fastai_ext.losses.lovasz import LovaszLoss
from fastai_ext.losses.pixels import CrossEntropyLoss, DiceLoss, FocalLoss, WeightedSum
from fastai_ext.losses.weights import class_weights, plane_weights, read_class_weights
from fastai_ext.models.defaults import group_rates
from fastai_ext.models.foreign import Segmenter
from fastai_ext.models.layers import set_batch_norm_momentum
from fastai_ext.schedules import Flat, FlatCosine, OneCycle, Polynomial, Schedule

__all__ = ["fit_arguments", "learner_for"]

_LOVASZ_BINS = 1024
_LARGEST_AUTO_CACHE_MB = 2048
_USUAL_SCORES = set(map(plain, ("miou", "pixel_acc", "mean_acc")))
_OTHER_COLUMNS = set(
    map(plain, ("epoch", "train_loss", "valid_loss", "data_time_s", "grad_norm", "time"))
)


def learner_for(
    config: Config,
    dataset: SegmentationData,
    path: PathLike,
    load_weights: Callable[[nn.Module, Path, list[str]], None],
) -> Learner:
    """Build the Learner of a plan's config.

    Args:
        load_weights: Loads `model.weights` into a model for these classes.
    """
    classes, is_adamw = dataset.classes, config.optimizer.name == "adamw"
    extra = _extra_columns(config, classes)
    device = select_device(choose_device(config.device))
    _warn_of_a_ruinous_rate(config)
    seed_everything(config.seed)

    model = build_model(config, len(classes))
    if config.model.weights is not None:
        load_weights(model, config.model.weights, classes)
    if config.model.frozen_stages:
        Segmenter(model).freeze_stages(int(config.model.frozen_stages))
    set_batch_norm_momentum(model, float(config.model.bn_momentum))

    learn = Learner(
        _bunch(config, dataset, model, device, path),
        model,
        opt_func=(
            partial(torch.optim.Adam, betas=(0.9, 0.99), fused=True)
            if is_adamw
            else partial(torch.optim.SGD, momentum=0.9)
        ),
        true_wd=is_adamw,  # fastai's own decay is what makes Adam AdamW
        bn_wd=False,
        wd=config.optimizer.weight_decay,
        loss_func=_loss(config, dataset),
        layer_groups=Segmenter(model).layer_groups(),
        model_dir="checkpoints",
    )
    learn.callbacks += [
        SegmentationMetrics(
            learn,
            len(classes),
            ignore_index=dataset.ignore_index,
            extra=extra,
            classes=classes,
            tolerance=config.boundary_tolerance,
        ),
        DataTime(learn, unit="s"),
        *(_callback(config, index, learn) for index in range(len(config.callbacks))),
    ]
    return learn


def fit_arguments(config: Config, learn: Learner) -> dict[str, Any]:
    """Return the keyword arguments with which `fit_and_log` follows the config."""
    optimizer = config.optimizer
    rates = map(float, (optimizer.lr, optimizer.backbone_lr_factor, optimizer.layer_decay))
    return {
        **values_with(config, KeyTag.FOR_FIT_AND_LOG),
        "lr": group_rates(len(learn.layer_groups), *rates),
        "schedule": _schedule(config),
        "tracker_settings": _without_places(config),
        "channels_last": config.model.custom is None,  # a custom model may call `view`
    }


def _without_places(config: Config) -> dict[str, Any]:
    """Return the settings that a tracker may show: none with a path, or with a user's args."""
    private = {
        *keys_with(KeyTag.PATH),
        *CODE_KEYS,
        "data.images",
        "data.masks",
        "model.backbone_options",
    }
    return {key: value for key, value in as_json(values_of(config)).items() if key not in private}


def _bunch(
    config: Config,
    dataset: SegmentationData,
    model: nn.Module,
    device: torch.device,
    path: PathLike,
) -> Any:
    options, custom = config.data, config.augmentation.custom
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    workers, cache_mb = options.workers, options.cache_mb
    if workers == "auto":  # on the CPU, workers would only compete with the model
        workers = min(usable_cores() // ranks_here, 8) if device.type != "cpu" else 0
    if cache_mb == "auto":
        cache_mb = int(min(free_shared_memory() / 2**20 / 4, _LARGEST_AUTO_CACHE_MB) / ranks_here)
    return segmentation_bunch(
        dataset,
        bs=options.batch_size,
        augmentation=Augmentation(**config.augmentation.model_dump(exclude={"custom"})),
        transform=None if custom is None else call_import(custom, "augmentation.custom"),
        preprocessing=preprocessing_of(config, model),
        stretch=False,  # `data.levels` has decided
        group_by_orientation=options.group_by_orientation,
        tiles=options.coverage == "area",
        min_batches=int(options.min_batches),
        cache_mb=cache_mb,
        num_workers=workers,
        seed=config.seed,
        device=device,
        path=path,
    )


def _class_weights(config: Config, dataset: SegmentationData) -> Tensor | None:
    weights, n_classes = config.loss.class_weights, len(dataset.classes)
    if weights == "auto":
        train, power = checked_split(dataset, "train"), config.loss.class_weight_power
        if dataset.overlapping:
            area = sum(height * width for height, width in train.shapes)
            return plane_weights(train.class_pixels(), area, power=power)
        return class_weights(train.class_pixels(), power=power)
    if isinstance(weights, Path):
        return read_class_weights(weights, dataset.classes)
    if isinstance(weights, list) and len(weights) != n_classes:
        raise ConfigError(f"loss.class_weights has {len(weights)} values, for {n_classes} classes.")
    return torch.tensor(weights) if isinstance(weights, list) else None


def _loss(config: Config, dataset: SegmentationData) -> Any:
    options, ignore_index = config.loss, dataset.ignore_index
    if options.custom is not None:
        offered = {"ignore_index": ignore_index, "n_classes": len(dataset.classes)}
        return CustomLoss(call_import(options.custom, "loss.custom", **offered))
    cross_entropy = CrossEntropyLoss(
        weight=_class_weights(config, dataset),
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


def _schedule(config: Config) -> Schedule:
    warmup, floor = config.schedule.warmup, config.schedule.floor
    return {
        "one_cycle": OneCycle(
            pct_start=warmup, final_div=1 / floor if floor else OneCycle.final_div
        ),
        "flat": Flat(warmup=warmup),
        "flat_cosine": FlatCosine(warmup=warmup, floor=floor),
        "polynomial": Polynomial(warmup=warmup, floor=floor),
    }[config.schedule.name]


def _callback(config: Config, index: int, learn: Learner) -> Callback:
    key = f"callbacks.{index}"
    callback = call_import(config.callbacks[index], key, learn=learn, model=learn.model)
    if not isinstance(callback, Callback):
        raise ConfigError(
            f"{key} returned a {type(callback).__name__}. It must return a fastai Callback."
        )
    return callback


def _extra_columns(config: Config, classes: list[str]) -> list[str]:
    """Return the columns of `metrics` and `monitor` that not every run has."""
    try:
        names = [name for name in config.metrics if plain(name) not in _USUAL_SCORES]
        columns = find_columns(names, classes)
    except InputError as error:
        raise ConfigError(f"metrics: {error}") from None
    return list(dict.fromkeys([*columns, *_monitored_column(config, classes)]))


def _monitored_column(config: Config, classes: list[str]) -> list[str]:
    """Return the monitor's column, if it has to be added."""
    monitor = config.monitor
    # A user's callback may add a column of any name, and its runs must not get a second one.
    if plain(monitor) in _USUAL_SCORES | _OTHER_COLUMNS or (
        config.callbacks and "/" not in monitor
    ):
        return []
    try:
        [column] = find_column(monitor, classes)
    except InputError as error:
        if config.callbacks:  # the fit refuses it, unless one of them adds it
            return []
        raise ConfigError(f"monitor: {error} It can also be train_loss or valid_loss.") from None
    if column == "tuned_threshold":
        raise ConfigError("monitor: no tuned_threshold is better than another. Use tuned_iou.")
    return [column]


def _warn_of_a_ruinous_rate(config: Config) -> None:
    """A config that was written for a convolutional network keeps its rates when it is reused."""
    optimizer, usual = config.optimizer, config.model.defaults()
    rate = float(optimizer.lr) * float(optimizer.backbone_lr_factor)
    if optimizer.name == "adamw" and rate > usual.highest_backbone_lr:
        warnings.warn(
            f"{config.model.backbone} would train at the rate {rate:.2g}, at which a pretrained "
            "transformer forgets what it knows. Set optimizer.lr, optimizer.backbone_lr_factor "
            "and optimizer.layer_decay to auto.",
            stacklevel=4,
        )
