"""What a run takes from its data: some defaults, class weights and the DataBunch."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastai_ext.base.devices import usable_cores
from fastai_ext.base.files import PathLike
from fastai_ext.bunch import segmentation_bunch
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.fitting import levels_of, needs_levels
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.cache import free_shared_memory
from fastai_ext.data.loading.tiles import count_crops, is_large
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import ConfigError
from fastai_ext.experiment.choices import choices_for, with_choices
from fastai_ext.experiment.components import preprocessing_of
from fastai_ext.experiment.imports import call_import
from fastai_ext.experiment.schema import Config
from fastai_ext.imaging.decoding import CHANNELS
from fastai_ext.losses.weights import class_weights, read_class_weights

__all__ = ["build_bunch", "class_weights_for", "resolved"]

_LARGEST_AUTO_CACHE_MB = 2048
_UNET_WINDOW = 512  # it needn't match the crops, and small windows are mostly overlap


def _with_bands_and_levels(config: Config, train: CheckedSplit) -> Config:
    channels, levels = config.model.in_channels, config.data.levels
    if channels == "auto":
        channels = train.bands
    bands = CHANNELS if channels == "rgb" else channels
    if bands != train.bands and not (channels == "rgb" and train.bands == 4):
        raise ConfigError(
            f"model.in_channels is {channels}, but the images have {train.bands} bands. Set "
            "model.in_channels=auto."
        )
    if levels == "auto":
        found = levels_of(train)
        levels = None if found is None else list(found[:bands])
    elif levels is None and (needs_levels(train) or (bands != CHANNELS and levels_of(train))):
        raise ConfigError("These deep images can't do without levels. Set data.levels=auto.")
    return config.model_copy(
        update={
            "data": config.data.model_copy(update={"levels": levels}),
            "model": config.model.model_copy(update={"in_channels": channels}),
        }
    )


def resolved(config: Config, dataset: SegmentationData) -> Config:
    """Settle the defaults that depend on the data, so that the saved config leaves nothing open."""
    train = checked_split(dataset, "train")
    config = with_choices(config, choices_for(config, dataset))
    size, crop = config.data.size, Augmentation(crop=config.augmentation.crop).crop_shape(1)
    coverage, window = _tiling(config, dataset, size == "native", crop)
    config = _with_bands_and_levels(config, train)
    frozen = config.model.frozen_stages
    if frozen == "auto" and config.model.in_channels not in (CHANNELS, "rgb"):
        frozen = 0  # the stem has yet to learn these bands
    if frozen == "auto":  # freezing random weights would only cripple the model
        is_downloaded = not (config.model.custom or config.model.weights)
        frozen = config.model.defaults().frozen_stages if is_downloaded else 0
    momentum = config.model.bn_momentum
    if momentum == "auto":  # small batches give noisy statistics, and a long run can average more
        crops = count_crops(train.shapes, crop) if coverage == "area" else len(train)
        steps = config.epochs * max(
            crops // config.data.batch_size, 1, int(config.data.min_batches)
        )
        momentum = round(min(max(20 / steps, 0.02), 0.1), 3)
    changes = {
        "data": {"coverage": coverage, "window": window},
        "augmentation": {"crop": crop},
        "model": {"frozen_stages": frozen, "bn_momentum": momentum},
    }
    sections = {
        name: getattr(config, name).model_copy(update=values) for name, values in changes.items()
    }
    return config.model_copy(update=sections)


def _tiling(
    config: Config, dataset: SegmentationData, is_native: bool, crop: tuple[int, int]
) -> tuple[str, int | None]:
    """Return `data.coverage` and `data.window`, without "auto"."""
    coverage, window = config.data.coverage, config.data.window
    if not is_native and (coverage == "area" or isinstance(window, int)):
        raise ConfigError(
            "data.coverage=area and data.window work on unscaled images. Set data.size=native, or "
            "set them to auto."
        )
    if coverage == "auto":
        coverage = "area" if is_native else "images"
    if window != "auto":
        return coverage, window
    shapes = (shape for name in dataset for shape in checked_split(dataset, name).shapes)
    has_large = coverage == "area" and any(is_large(shape, crop) for shape in shapes)
    least = _UNET_WINDOW if config.model.architecture == "unet" else 0
    return coverage, max(*crop, least) if has_large else None


def class_weights_for(config: Config, dataset: SegmentationData) -> Tensor | None:
    """Return the weights that `loss.class_weights` asks for, or None for equal ones."""
    weights, n_classes = config.loss.class_weights, len(dataset.classes)
    if weights == "auto":
        pixels = checked_split(dataset, "train").class_pixels()
        return class_weights(pixels, power=config.loss.class_weight_power)
    if isinstance(weights, Path):
        return read_class_weights(weights, dataset.classes)
    if isinstance(weights, list) and len(weights) != n_classes:
        raise ConfigError(f"loss.class_weights has {len(weights)} values, for {n_classes} classes.")
    return torch.tensor(weights) if isinstance(weights, list) else None


def build_bunch(
    config: Config,
    dataset: SegmentationData,
    model: nn.Module,
    device: torch.device,
    path: PathLike,
) -> Any:
    """Return the config's DataBunch, normalised for `model`."""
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
