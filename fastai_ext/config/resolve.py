"""Choose a value for each key that a config leaves open, from the data and the device."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from fastai_ext.base.devices import precision_on
from fastai_ext.base.rng import seeded
from fastai_ext.bunch import typical_side
from fastai_ext.config.load import as_json, config_of, given_values
from fastai_ext.config.plan import Plan
from fastai_ext.config.schema import Config, LossConfig, ModelConfig
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.fitting import levels_of, needs_levels
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.tiles import count_crops, is_large
from fastai_ext.data.widths import class_widths
from fastai_ext.data.words import sided_classes
from fastai_ext.errors import ConfigError, some
from fastai_ext.evaluation.score_names import class_columns
from fastai_ext.imaging.decoding import CHANNELS
from fastai_ext.inference.decision import object_class
from fastai_ext.models.catalogue import Kind, kind_of

__all__ = ["RULES", "Choice", "Statistics", "resolve"]

_USUAL_SIZE = 512
_LARGEST_WHOLE_SIZE = 1024  # above it, images are cut into tiles
_NARROWEST = 3.0  # pixels, below which no class is shrunk
_THIN = 8.0  # pixels: two cells of the logits at stride 4
_THIN_SHARE = 1 / 40  # of the image's side: in a tiny image, everything is a few pixels wide
_THIN_CROP, _THIN_BATCH = 96, 8
_RARE = 0.01
_UNET_WINDOW = 512  # it needn't match the crops, and small windows are mostly overlap
_LEAST_BATCHES = 50
_TRIAL_EPOCHS = 20  # the default: with fewer, a small set isn't repeated
_VALIDATION_SHARE = 0.1  # of the time that training takes
_FEWEST_VALIDATIONS = 5


class Choice(NamedTuple):
    """A value for an open key. One without a reason isn't worth telling."""

    value: Any
    reason: str = ""


class Statistics:
    """What the choices are made from. Masks are read only if a choice needs them."""

    def __init__(self, dataset: SegmentationData) -> None:
        self.classes, self.train = dataset.classes, checked_split(dataset, "train")
        self.splits = {name: checked_split(dataset, name) for name in dataset}

    @cached_property
    def side(self) -> int:
        """The training images' median shorter side."""
        return typical_side(self.train.shapes)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each class's fraction of the labelled pixels."""
        pixels = self.train.class_pixels()
        area = sum(map(math.prod, self.train.shapes)) if self.train.overlapping else pixels.sum()
        return pixels / max(area, 1)

    @cached_property
    def widths(self) -> dict[int, float]:
        """The width of each class but the background, in an image of the typical size."""
        side = None if self.train.is_region else self.side
        widths = class_widths(self.train, len(self.classes), side)
        if not self.train.overlapping:  # or the commonest class is an object too
            widths[self.shares.argmax()] = math.nan
        return {label: width for label, width in enumerate(widths.tolist()) if width > 0}

    def thin_finding(self, size: int) -> str | None:
        """Describe the thin classes, if they are at least half of the objects at that size."""
        widths = {label: width * size / self.side for label, width in self.widths.items()}
        thin = [label for label, width in widths.items() if width < min(_THIN, size * _THIN_SHARE)]
        if not thin or 2 * len(thin) < len(widths):
            return None
        names, width = some([self.classes[label] for label in thin]), min(widths.values())
        return f"thin structures ({names}), from {width:.1f} pixels wide"


@dataclass(frozen=True)
class _Draft(Plan):
    """The plan so far, and what the rules go by."""

    data: Statistics
    device: torch.device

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


def _size(plan: _Draft) -> Choice:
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
        return Choice("upernet", "the backbone or another key of the model is meant for it")
    thin = plan.data.thin_finding(plan.side)
    return Choice("unet", thin) if thin else Choice("upernet", "most classes are wide")


def _crop(plan: _Draft) -> Choice:
    if plan.is_thin:
        return Choice(min(_THIN_CROP, plan.crop[0]), "thin structures need steps more than context")
    return Choice(plan.crop, f"two thirds of {plan.side} pixels, up to 512")


def _batch_size(plan: _Draft) -> Choice | None:
    if plan.is_thin and plan.config.data.min_batches:  # or a small set might not fill a batch
        return Choice(_THIN_BATCH, "the norms need more of such small crops")
    return None


def _scale(plan: _Draft) -> Choice | None:
    return Choice((1.0, 1.0), "a zoom would blur thin structures") if plan.is_thin else None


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
    return None


def _class_weights(plan: _Draft) -> Choice | None:
    if plan.is_thin and plan.config.loss == LossConfig():
        return Choice("none", "weights would draw thin structures too wide")
    return None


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
    if epochs < _TRIAL_EPOCHS and plan.config.model.architecture != "unet":
        return Choice(0, f"under {_TRIAL_EPOCHS} epochs is a trial, and {plain}")
    if plan.batches >= _LEAST_BATCHES:
        return Choice(0, plain)
    total = _LEAST_BATCHES * epochs
    return Choice(_LEAST_BATCHES, f"{plain}, so it is repeated to make {total:,}")


def _validate_every(plan: _Draft) -> Choice | None:
    """Space out the validations of a repeated set, whose epochs are only a unit of work."""
    config, val = plan.config, plan.data.splits.get("val")
    is_repeated = plan.is_open("data.min_batches") and config.data.min_batches
    if not is_repeated or config.patience or val is None:
        return None
    pixels = sum(
        math.prod(shape) if config.data.size == "native" else plan.side**2 * max(shape) / min(shape)
        for shape in val.shapes
    )
    trained = math.prod(plan.crop) * config.data.batch_size * int(config.data.min_batches)
    share = pixels / (3 * trained)  # a backward pass costs as much as two forward ones
    every = min(math.ceil(share / _VALIDATION_SHARE), config.epochs // _FEWEST_VALIDATIONS)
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
    return Choice(model.defaults().frozen_stages if is_downloaded else 0)


def _bn_momentum(plan: _Draft) -> Choice:
    """Small batches give noisy statistics, and a long run can average more of them."""
    steps = plan.config.epochs * max(plan.batches, 1, int(plan.config.data.min_batches))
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


# A rule runs only if its key is open, and sees the choices above it. With None, the default stays.
RULES: dict[str, Callable[[_Draft], Choice | None]] = {
    "data.size": _size,
    "model.architecture": _architecture,
    "augmentation.crop": _crop,
    "data.batch_size": _batch_size,
    "augmentation.scale": _scale,
    "augmentation.flip": _flip,
    "augmentation.flip_vertical": _flip_vertical,
    "augmentation.focus": _focus,
    "loss.class_weights": _class_weights,
    "data.coverage": _coverage,
    "data.window": _window,
    "data.min_batches": _min_batches,
    "validate_every": _validate_every,
    "model.in_channels": _in_channels,
    "data.levels": _levels,
    "model.frozen_stages": _frozen_stages,
    "model.bn_momentum": _bn_momentum,
    "monitor": _monitor,
    "precision": _precision,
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
    with seeded(config.seed):  # a user's data set may vary at random, and all ranks must agree
        for key, rule in RULES.items():
            draft = _Draft(config_of(values), given, reasons, statistics, device)
            if draft.is_open(key) and key not in inherited and (choice := rule(draft)):
                values[key], reasons[key] = choice
        _check(config := config_of(values), statistics)
    return Plan(config, given, reasons)


def _check(config: Config, statistics: Statistics) -> None:
    data, channels, train = config.data, config.model.in_channels, statistics.train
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
