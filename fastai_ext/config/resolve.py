"""Choose a value for each key that a config leaves open, from the data and the device."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fastai_ext.base.devices import device_memory, precision_on
from fastai_ext.base.durations import duration, seconds_in
from fastai_ext.base.rng import seeded
from fastai_ext.callbacks.time_limit import Deadline
from fastai_ext.config.budget import CONVOLUTIONAL, FOUNDATION, OVERHEAD, Budget, Cost
from fastai_ext.config.load import as_json, config_of, given_values, values_of
from fastai_ext.config.plan import Plan
from fastai_ext.config.schema import Config, LossConfig, ModelConfig
from fastai_ext.config.statistics import Statistics
from fastai_ext.data.fitting import levels_of, needs_levels
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.tiles import count_crops, is_large
from fastai_ext.data.words import sided_classes
from fastai_ext.errors import ConfigError, some
from fastai_ext.evaluation.score_names import class_columns
from fastai_ext.imaging.decoding import CHANNELS
from fastai_ext.inference.decision import object_class
from fastai_ext.models.catalogue import Kind, kind_of

__all__ = ["RULES", "Choice", "resolve"]

_USUAL_SIZE = 512
_LARGEST_WHOLE_SIZE = 1024  # above it, images are cut into tiles
_NARROWEST = 3.0  # pixels, below which no class is shrunk
_THIN_CROP, _THIN_BATCH = 96, 8
_RARE = 0.01
_UNET_WINDOW = 512  # it needn't match the crops, and small windows are mostly overlap
_LEAST_BATCHES = 50
_TRIAL_EPOCHS = 20  # the default: with fewer, a small set isn't repeated
_VALIDATION_SHARE = 0.1  # of the time that training takes
_FEWEST_VALIDATIONS = 5

# The foundation model's recipe. docs/performance.md has the trials behind it.
_DINO = "transformers:facebook/dinov2-small"
_PATCH, _DINO_CROP, _HURRIED_CROP = 14, 224, 192
_ENLARGEMENT, _DINO_SIZES = 1.4, (224, 504)
_DINO_STEPS, _STEPS_AN_IMAGE = (400, 1400), 30  # on a CPU
_FEWEST_DINO_CROPS = 100  # in a given time
_SCORING_SHARE = 0.35  # of a given time, at most
_ENOUGH_STEPS = 3000  # in a given time. Beyond them, it goes into larger batches
_FEWEST_STEPS = 10
_FOR_A_RESNET = (
    *("model.architecture", "model.backbone_options", "model.width", "model.detail"),
    "optimizer.name",
)


class Choice(NamedTuple):
    """A value for an open key. One without a reason isn't worth telling."""

    value: Any
    reason: str = ""


@dataclass(frozen=True)
class _Draft(Plan):
    """The plan so far, and what the rules go by."""

    data: Statistics
    device: torch.device
    budget: Budget | None  # where the run has a time

    @property
    def is_foundation(self) -> bool:
        """Whether the backbone is a pretrained plain transformer."""
        model = self.config.model
        is_trained = (model.pretrained or model.weights) and not model.custom
        return bool(is_trained) and kind_of(model.backbone) is Kind.PLAIN_TRANSFORMER

    @property
    def is_hurried(self) -> bool:
        """Whether steps are scarce, so that each has small crops that are made to count."""
        return self.is_foundation or bool(self.budget and self.device.type == "cpu")

    @property
    def cost(self) -> Cost:
        return FOUNDATION if self.is_foundation else CONVOLUTIONAL

    def scored_pixels(self, size: int | str) -> float:
        """Return the pixels that are predicted to validate and to test the model."""
        passes = 1 if self.config.unlabelled is None else 2
        return passes * self.data.pixels_in("val", size) + self.data.pixels_in("test", size)

    @property
    def side(self) -> int:
        """The shorter side at which the model sees a typical image."""
        size = self.config.data.size
        return size if isinstance(size, int) else self.data.side

    @property
    def crop(self) -> tuple[int, int]:
        return Augmentation(crop=self.config.augmentation.crop).crop_shape(self.side)

    @property
    def is_thin(self) -> bool:
        """Whether thin structures get small crops. Only the U-Net sees no further than those."""
        model = self.config.model
        is_unet = model.architecture == "unet" and not model.custom
        may_crop = is_unet and self.is_open("augmentation.crop")
        return may_crop and self.data.thin_finding(self.side) is not None

    @property
    def batches(self) -> int:
        """The number of batches in one pass over the data."""
        train, is_tiled = self.data.train, self.config.data.coverage == "area"
        crops = count_crops(train.shapes, self.crop) if is_tiled else len(train)
        return crops // self.config.data.batch_size


def _backbone(plan: _Draft) -> Choice | None:
    data, model = plan.data, plan.config.model
    if model.weights or model.custom or not model.pretrained:
        return None
    values, usual = values_of(plan.config), values_of(Config())
    tailored = [key for key in _FOR_A_RESNET if values[key] != usual[key]]
    if not plan.is_open(key := "optimizer.backbone_lr_factor"):
        tailored.append(key)
    if tailored:
        return Choice(model.backbone, f"{some(tailored)} may be meant for it, and not for DINOv2")
    size = _size_for_the_data(plan).value if plan.is_open("data.size") else plan.config.data.size
    if data.train.bands != CHANNELS:
        return Choice(model.backbone, f"DINOv2 knows only RGB, and not {data.train.bands} bands")
    if plan.device.type == "cpu" and (isinstance(size, str) or size > _USUAL_SIZE):
        return Choice(model.backbone, "DINOv2 is too slow for such large images on a CPU")
    if data.thin_finding(size if isinstance(size, int) else data.side):
        return Choice(model.backbone, "DINOv2 does no better on thin structures")
    least = _DINO_SIZES[0] if plan.is_open("data.size") else size
    crop = (_dino_crop(least if isinstance(least, int) else data.side),) * 2
    if plan.budget and (
        plan.budget.crops(FOUNDATION, crop, plan.scored_pixels(least)) < _FEWEST_DINO_CROPS
    ):
        return Choice(model.backbone, f"{plan.config.time} is too short for DINOv2 on this device")
    return Choice(_DINO, "DINOv2 learns most from each label")


def _size(plan: _Draft) -> Choice:
    size, reason = _size_for_the_data(plan)
    if size == "native":
        return Choice(size, reason)
    least, unit = min(size, _DINO_SIZES[0]), 32
    if plan.is_foundation:
        least, unit = _DINO_SIZES[0], _PATCH
        if size <= _USUAL_SIZE:
            size = min(max(round(_ENLARGEMENT * size / unit) * unit, least), _DINO_SIZES[1])
            reason = f"a transformer needs more pixels for detail, up to {_DINO_SIZES[1]}"
    if plan.budget and not plan.data.thin_finding(plan.data.side):
        seconds = plan.budget.scoring_seconds(plan.cost, plan.scored_pixels(size))
        if (excess := seconds / (_SCORING_SHARE * plan.budget.seconds)) > 1 and size > least:
            size = max(int(size / math.sqrt(excess) / unit) * unit, least)
            reason = f"at a larger size, scoring would take too much of {plan.config.time}"
    return Choice(size, reason)


def _size_for_the_data(plan: _Draft) -> Choice:
    data, side = plan.data, plan.data.side
    if data.train.is_region:
        return Choice("native", "the splits are regions of one image")
    if side <= _USUAL_SIZE:
        return Choice(side, "the images' median shorter side")
    if len(data.train) < plan.config.data.batch_size:
        return Choice("native", "there are few images, and they are large")
    if data.widths:
        label = min(data.widths, key=data.widths.__getitem__)
        size = min(math.ceil(side * _NARROWEST / data.widths[label]), side)
        reason = f"{data.classes[label]} is only {data.widths[label]:.1f} pixels wide"
        if size > _LARGEST_WHOLE_SIZE:
            return Choice("native", f"{reason}, so the images are cut into tiles")
        if data.thin_finding(side) and side <= _LARGEST_WHOLE_SIZE:
            return Choice(side, f"{reason}, so the images keep their size")
        if size > _USUAL_SIZE:
            return Choice(size, f"{reason} at {side}, and a smaller size would erase it")
    return Choice(_USUAL_SIZE, f"the images' median shorter side, {side}, is more than needed")


def _architecture(plan: _Draft) -> Choice:
    """Weights, a width and `detail` were meant for UPerNet, and a transformer wants its context."""
    model = plan.config.model
    is_tailored = (
        model.custom or model.weights or model.detail or model.width != ModelConfig().width
    )
    if is_tailored or kind_of(model.backbone) is not Kind.CONVOLUTIONAL:
        reason = "the backbone or another key of the model is meant for it"
        return Choice("upernet", "" if "model.backbone" in plan.reasons else reason)
    thin = plan.data.thin_finding(plan.side)
    return Choice("unet", thin) if thin else Choice("upernet", "most classes are wide")


def _detail(plan: _Draft) -> Choice | None:
    model = plan.config.model
    is_new = plan.is_foundation and not model.weights and model.architecture == "upernet"
    return Choice(True) if is_new else None


def _dino_crop(side: int, largest: float = _DINO_CROP) -> int:
    return int(min(max(round(side * 2 / 3 / _PATCH), 1) * _PATCH, largest))


def _crop(plan: _Draft) -> Choice:
    if plan.is_foundation and not plan.is_thin:
        is_small = device_memory(plan.device) < 12 << 30
        crop = _dino_crop(plan.side, _DINO_CROP if is_small else _DINO_SIZES[1])
        return Choice(crop, "small crops make more steps" if crop == _DINO_CROP else "")
    if plan.is_thin:
        return Choice(min(_THIN_CROP, plan.crop[0]), "thin structures need steps more than context")
    if plan.is_hurried and plan.crop[0] > _HURRIED_CROP and plan.config.data.size != "native":
        return Choice(_HURRIED_CROP, "small crops make more steps")
    return Choice(plan.crop, f"two thirds of {plan.side} pixels, up to 512")


def _batch_size(plan: _Draft) -> Choice | None:
    if plan.is_thin and plan.config.data.min_batches:  # or a small set might not fill a batch
        return Choice(_THIN_BATCH, "the norms need more of such small crops")
    usual = 2 if plan.is_foundation else plan.config.data.batch_size
    if gigabytes := device_memory(plan.device) >> 30:
        most, reason = 2 ** min(max(int(math.log2(gigabytes)), 2), 4), f"the GPU has {gigabytes} GB"
    else:
        most, reason = 8 if plan.budget else usual, "a CPU gains more from more steps"
    if plan.budget:
        scored = plan.scored_pixels(plan.config.data.size)
        wanted = plan.budget.crops(plan.cost, plan.crop, scored) / _ENOUGH_STEPS
        most = min(most, 2 ** int(math.log2(max(wanted, usual))))
        reason = f"{plan.config.time} leave enough steps for it" if most > usual else reason
    if plan.config.epochs < _TRIAL_EPOCHS or not plan.config.data.min_batches:  # nothing repeats
        most = min(most, max(len(plan.data.train), usual))
    return None if most == plan.config.data.batch_size else Choice(most, reason)


def _lr(plan: _Draft) -> Choice | None:
    """The models' own rates suit batches of 4."""
    if plan.is_thin or not ("data.batch_size" in plan.reasons or plan.is_foundation):
        return None
    rate = plan.config.model.defaults().lr * math.sqrt(plan.config.data.batch_size / 4)
    return Choice(float(f"{rate:.2g}"))


def _backbone_lr_factor(plan: _Draft) -> Choice | None:
    return Choice(0.01) if plan.is_foundation else None


def _scale(plan: _Draft) -> Choice | None:
    if plan.is_thin:
        return Choice((1.0, 1.0), "a zoom would blur thin structures")
    is_scaled = plan.is_hurried and plan.config.data.size != "native"
    return Choice((0.55, 1.1), "zooming out gives small crops their context") if is_scaled else None


def _flip(plan: _Draft) -> Choice | None:
    sided = sided_classes(plan.data.classes)
    return Choice(0.0, f"a mirror would turn {some(sided)} round") if sided else None


def _flip_vertical(plan: _Draft) -> Choice | None:
    if plan.is_thin and not sided_classes(plan.data.classes, vertical=True):
        return Choice(0.5, "thin structures run in any direction")
    return None


def _focus(plan: _Draft) -> Choice | None:
    if plan.is_thin and (rarest := min(plan.data.shares[list(plan.data.widths)])) < _RARE:
        return Choice(1.0, f"a class has only {rarest:.2%} of the pixels")
    return Choice(1.0) if plan.is_hurried and not plan.is_thin else None


def _class_weights(plan: _Draft) -> Choice | None:
    if plan.is_thin and plan.config.loss == LossConfig():
        return Choice("none", "weights would draw thin structures too wide")
    return None


def _class_weight_power(plan: _Draft) -> Choice | None:
    return Choice(-0.4) if plan.is_hurried and len(plan.data.classes) > 2 else None


def _coverage(plan: _Draft) -> Choice:
    return Choice("area" if plan.config.data.size == "native" else "images")


def _window(plan: _Draft) -> Choice:
    shapes = (shape for split in plan.data.splits.values() for shape in split.shapes)
    crop, least = plan.crop, _UNET_WINDOW * (plan.config.model.architecture == "unet")
    if plan.config.data.coverage == "area" and any(is_large(shape, crop) for shape in shapes):
        return Choice(max(*crop, least), "some images hold over four crops")
    return Choice(None)


def _min_batches(plan: _Draft) -> Choice:
    epochs = plan.config.epochs
    plain = f"one pass over the data in each epoch makes {plan.batches * epochs:,} batches"
    # One of the U-Net's small crops from each image is too little for any epoch.
    if epochs < _TRIAL_EPOCHS and plan.config.model.architecture != "unet" and not plan.budget:
        return Choice(0, f"under {_TRIAL_EPOCHS} epochs is a trial, and {plain}")
    is_told = not (plan.budget or (plan.is_open("epochs") and plan.is_foundation))
    if plan.batches >= _LEAST_BATCHES:
        return Choice(0, plain * is_told)
    total = _LEAST_BATCHES * epochs
    return Choice(_LEAST_BATCHES, f"{plain}, so it is repeated to make {total:,}" * is_told)


def _epochs(plan: _Draft) -> Choice | None:
    config, has_photos = plan.config, plan.config.unlabelled is not None
    if plan.budget:
        return Choice(Deadline(plan.budget.seconds).epochs(config.epochs, in_thirds=has_photos))
    epochs, batches = config.epochs, max(plan.batches, int(config.data.min_batches), 1)
    reason = ""
    if plan.is_foundation and plan.device.type == "cpu":
        steps = np.clip(_STEPS_AN_IMAGE * len(plan.data.train), *_DINO_STEPS)
        epochs = min(max(round(steps / batches), 2), epochs)
        reason = f"{epochs * batches:,} batches teach most of what this data can"
    if has_photos:
        epochs, reason = (
            epochs + math.ceil(epochs / 2),
            "half as many again, for the unlabelled images",
        )
    return Choice(epochs, reason) if reason else None


def _validate_every(plan: _Draft) -> Choice | None:
    """Space out the validations of a repeated set, or those that would take much of the time."""
    config = plan.config
    is_repeated = plan.is_open("data.min_batches") and config.data.min_batches
    if not (is_repeated or plan.is_foundation) or config.patience or plan.budget:
        return None
    batches = max(plan.batches, int(config.data.min_batches), 1)
    trained = math.prod(plan.crop) * config.data.batch_size * batches
    # A backward pass costs as much as two forward ones, and few blocks of a transformer have one.
    passes, fewest = (1.5, 1) if plan.is_foundation else (3, _FEWEST_VALIDATIONS)
    share = plan.data.pixels_in("val", config.data.size) / (passes * trained)
    every = min(math.ceil(share / _VALIDATION_SHARE), config.epochs // fewest)
    return Choice(every, f"validating adds about {share:.0%} to an epoch") if every > 1 else None


def _in_channels(plan: _Draft) -> Choice:
    return Choice(plan.data.train.bands)


def _levels(plan: _Draft) -> Choice:
    levels = levels_of(plan.data.train)
    return Choice(levels and list(levels[: plan.config.model.bands]))


def _frozen_stages(plan: _Draft) -> Choice:
    model = plan.config.model
    if plan.is_thin:
        return Choice(0, "thin structures are seen by the first stage")
    # Random weights, and a stem that has yet to learn its bands, must train.
    is_downloaded = not (model.custom or model.weights) and model.bands == CHANNELS
    if is_downloaded and plan.is_foundation and plan.config.data.batch_size < 8:
        return Choice(3)
    return Choice(model.defaults().frozen_stages if is_downloaded else 0)


def _bn_momentum(plan: _Draft) -> Choice:
    """Small batches give noisy statistics, and a long run can average more of them."""
    steps = plan.config.epochs * max(plan.batches, 1, int(plan.config.data.min_batches))
    if plan.budget:
        scored = plan.scored_pixels(plan.config.data.size)
        steps = max(int(plan.budget.crops(plan.cost, plan.crop, scored)), 1)
        steps = math.ceil(steps / plan.config.data.batch_size)
    return Choice(round(min(max(20 / steps, 0.02), 0.1), 3))


def _monitor(plan: _Draft) -> Choice | None:
    classes, val = plan.data.classes, plan.data.splits.get("val")
    if plan.data.train.overlapping:  # both of two classes are objects
        return None
    # Without the object in val, no epoch would be the best.
    if (index := object_class(classes)) is None or val is None or not val.class_pixels()[index]:
        return None
    return Choice(list(class_columns("iou", classes))[index], "of two classes, the object counts")


def _precision(plan: _Draft) -> Choice:
    precision = precision_on(plan.device, "auto")
    device = "CPU" if plan.device.type == "cpu" else "GPU"
    return Choice(precision, f"the {device} has {'' if precision == 'bf16' else 'no '}native bf16")


def _predict_precision(plan: _Draft) -> Choice | None:
    return Choice("auto") if plan.is_foundation and plan.is_open("precision") else None


# A rule runs only if its key is open, and sees the choices above it. With None, the default stays.
RULES: dict[str, Callable[[_Draft], Choice | None]] = {
    "model.backbone": _backbone,
    "data.size": _size,
    "model.architecture": _architecture,
    "model.detail": _detail,
    "augmentation.crop": _crop,
    "data.batch_size": _batch_size,
    "optimizer.lr": _lr,
    "optimizer.backbone_lr_factor": _backbone_lr_factor,
    "augmentation.scale": _scale,
    "augmentation.flip": _flip,
    "augmentation.flip_vertical": _flip_vertical,
    "augmentation.focus": _focus,
    "loss.class_weights": _class_weights,
    "loss.class_weight_power": _class_weight_power,
    "data.coverage": _coverage,
    "data.window": _window,
    "data.min_batches": _min_batches,
    "epochs": _epochs,
    "validate_every": _validate_every,
    "model.in_channels": _in_channels,
    "data.levels": _levels,
    "model.frozen_stages": _frozen_stages,
    "model.bn_momentum": _bn_momentum,
    "monitor": _monitor,
    "precision": _precision,
    "predict_precision": _predict_precision,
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
            draft = _Draft(config_of(values), given, reasons, statistics, device, budget)
            if draft.is_open(key) and key not in inherited and (choice := rule(draft)):
                values[key], reasons[key] = choice
        _check(config := config_of(values), statistics)
    _check_time(_Draft(config, given, reasons, statistics, device, budget))
    return Plan(config, given, reasons)


def _check_time(plan: _Draft) -> None:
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
