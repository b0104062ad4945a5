"""Choose a value for each key that a config leaves open, from the data and the device."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fastai_ext.base.devices import precision_on
from fastai_ext.base.durations import duration, seconds_in
from fastai_ext.base.rng import seeded
from fastai_ext.config import model_rules, training_rules
from fastai_ext.config.budget import OVERHEAD, Budget
from fastai_ext.config.draft import Choice, Draft
from fastai_ext.config.load import as_json, config_of, given_values
from fastai_ext.config.plan import Plan
from fastai_ext.config.schema import Config
from fastai_ext.config.statistics import Statistics
from fastai_ext.data.fitting import levels_of, needs_levels
from fastai_ext.errors import ConfigError
from fastai_ext.imaging.decoding import CHANNELS

__all__ = ["RULES", "resolve"]

_FEWEST_STEPS = 10

# A rule runs only if its key is open, and sees the choices above it. With None, the default stays.
RULES: dict[str, Callable[[Draft], Choice | None]] = {
    "model.backbone": model_rules.choose_backbone,
    "data.size": model_rules.choose_size,
    "model.architecture": model_rules.choose_architecture,
    "model.detail": model_rules.choose_detail,
    "augmentation.crop": training_rules.choose_crop,
    "data.batch_size": training_rules.choose_batch_size,
    "optimizer.lr": model_rules.choose_lr,
    "optimizer.backbone_lr_factor": model_rules.choose_backbone_lr_factor,
    "augmentation.scale": training_rules.choose_scale,
    "augmentation.flip": training_rules.choose_flip,
    "augmentation.flip_vertical": training_rules.choose_flip_vertical,
    "augmentation.focus": training_rules.choose_focus,
    "loss.class_weights": training_rules.choose_class_weights,
    "loss.class_weight_power": training_rules.choose_class_weight_power,
    "data.coverage": training_rules.choose_coverage,
    "data.window": training_rules.choose_window,
    "data.min_batches": training_rules.choose_min_batches,
    "epochs": training_rules.choose_epochs,
    "validate_every": training_rules.choose_validate_every,
    "model.in_channels": model_rules.choose_in_channels,
    "data.levels": model_rules.choose_levels,
    "model.frozen_stages": model_rules.choose_frozen_stages,
    "model.bn_momentum": model_rules.choose_bn_momentum,
    "monitor": training_rules.choose_monitor,
    "precision": model_rules.choose_precision,
    "predict_precision": model_rules.choose_predict_precision,
}


def resolve(
    config: Config,
    statistics: Statistics,
    device: torch.device,
    inherited: Mapping[str, Any] = {},
) -> Plan:
    """Return the plan that a config amounts to, on this data and this device.

    Args:
        inherited: The values that an earlier run has settled, such as the network to fine-tune.

    Raises:
        ConfigError: A value that the user gave doesn't fit the data or another value.
    """
    given = as_json(values := given_values(config))
    values, reasons = values | dict(inherited), dict.fromkeys(inherited, "")
    budget = None
    if config.time is not None:
        precision = precision_on(device, config.precision)
        budget = Budget.measured(seconds_in(config.time), device, precision)
    with seeded(config.seed):  # a user's data set may vary at random, and all ranks must agree
        for key, rule in RULES.items():
            draft = Draft(config_of(values), given, reasons, statistics, device, budget)
            if draft.is_open(key) and key not in inherited and (choice := rule(draft)):
                values[key], reasons[key] = choice
        _check(config := config_of(values), statistics)
    _check_time(Draft(config, given, reasons, statistics, device, budget))
    return Plan(config, given, reasons)


def _check_time(plan: Draft) -> None:
    """Refuse a time in which even the model that was chosen for it can't learn and be scored."""
    if (
        (budget := plan.budget) is None
        or not plan.is_open("model.backbone")
        or plan.config.model.custom
    ):
        return  # the fit times a model of the user's choice
    data = plan.config.data
    trained = _FEWEST_STEPS * data.batch_size * math.prod(plan.crop) * plan.cost.training
    scoring = budget.scoring_seconds(plan.cost, plan.scored_pixels(data.size))
    if (least := OVERHEAD + scoring + trained * budget.pace) > budget.seconds:
        raise ConfigError(
            f"{plan.config.time} is too short to train and score any model on this data and this "
            f"device. Give it at least {duration(1.5 * least + 5)}."
        )


def _check(config: Config, statistics: Statistics) -> None:
    data, channels, train = config.data, config.model.in_channels, statistics.train
    if config.teacher is not None and config.unlabelled is None:
        raise ConfigError(
            "A teacher labels the images that have no mask, and none were named. Set unlabelled to "
            "their folder."
        )
    if data.size != "native" and (data.coverage == "area" or data.window):
        raise ConfigError(
            "data.coverage=area and data.window work on unscaled images. Set data.size=native, or "
            "set them to auto."
        )
    if config.model.bands != train.bands and (channels, train.bands) != ("rgb", 4):
        raise ConfigError(
            f"model.in_channels is {channels}, but the images have {train.bands} bands. Set "
            "model.in_channels=auto."
        )
    is_rgb = config.model.bands == CHANNELS
    if data.levels is None and (needs_levels(train) or (not is_rgb and levels_of(train))):
        raise ConfigError("These deep images can't do without levels. Set data.levels=auto.")
