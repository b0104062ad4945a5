"""The defaults that follow from the data and the device, each with its reason."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastai_ext.base.devices import precision_on
from fastai_ext.base.rng import seeded
from fastai_ext.bunch import typical_side
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.tiles import count_crops
from fastai_ext.data.widths import class_widths
from fastai_ext.data.words import sided_classes
from fastai_ext.errors import some
from fastai_ext.experiment.components import choose_device
from fastai_ext.experiment.schema import Config, Section
from fastai_ext.models.catalogue import Kind, kind_of

__all__ = ["Choice", "choices_for", "with_choices"]

_USUAL_SIZE = 512
_LARGEST_WHOLE_SIZE = 1024  # above it, images are cut into tiles
_NARROWEST = 3.0  # pixels, below which no class is shrunk
_THIN = 8.0  # pixels: two cells of the logits at stride 4
_THIN_SHARE = 1 / 40  # of the image's side: in a tiny image, everything is a few pixels wide
_THIN_CROP, _THIN_BATCH = 96, 8
_RARE = 0.01
_LEAST_BATCHES = 50
_TRIAL_EPOCHS = 20  # the default: with fewer, a small set isn't repeated
_VALIDATION_SHARE = 0.1  # of the time that training takes
_FEWEST_VALIDATIONS = 5


class Choice(NamedTuple):
    """A value for a key that the user left open."""

    key: str
    value: Any
    reason: str

    def __str__(self) -> str:
        value = list(self.value) if isinstance(self.value, tuple) else str(self.value).lower()
        return f"{self.key}={value}".replace(" ", "") + f": {self.reason}."


class _Survey:
    """What the choices are made from. Masks are read only if a choice needs them."""

    def __init__(self, config: Config, dataset: SegmentationData) -> None:
        self.classes, self.train = dataset.classes, checked_split(dataset, "train")
        self._seed = config.seed  # a user's data set may vary at random, and all ranks must agree
        with seeded(self._seed):
            self.side = typical_side(self.train.shapes)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each class's fraction of the labelled pixels."""
        pixels = self.train.class_pixels()
        return pixels / max(pixels.sum(), 1)

    @cached_property
    def widths(self) -> dict[int, float]:
        """The width of each class but the commonest, in an image of the typical size."""
        side = None if self.train.is_region else self.side
        with seeded(self._seed):
            widths = class_widths(self.train, len(self.classes), side)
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


def _size(config: Config, survey: _Survey) -> Choice:
    side, key = survey.side, "data.size"
    if survey.train.is_region:
        return Choice(key, "native", "the splits are regions of one image")
    if side <= _USUAL_SIZE:
        return Choice(key, side, "the images' median shorter side")
    if len(survey.train) < config.data.batch_size:
        return Choice(key, "native", "there are few images, and they are large")
    if survey.widths:
        label = min(survey.widths, key=survey.widths.__getitem__)
        size = min(math.ceil(side * _NARROWEST / survey.widths[label]), side)
        reason = f"{survey.classes[label]} is only {survey.widths[label]:.1f} pixels wide"
        if size > _LARGEST_WHOLE_SIZE:
            return Choice(key, "native", f"{reason}, so the images are cut into tiles")
        if survey.thin_finding(side) and side <= _LARGEST_WHOLE_SIZE:
            return Choice(key, side, f"{reason}, so the images keep their size")
        if size > _USUAL_SIZE:
            return Choice(key, size, f"{reason} at {side}, and a smaller size would erase it")
    return Choice(key, _USUAL_SIZE, f"the images' median shorter side, {side}, is more than needed")


def _may_be_unet(config: Config) -> bool:
    """Weights, a width and `detail` were meant for UPerNet, and a transformer wants its context."""
    model = config.model
    is_open = not (model.custom or model.weights or {"width", "detail"} & model.model_fields_set)
    return is_open and kind_of(model.backbone) is Kind.CONVOLUTIONAL


def _architecture(config: Config, survey: _Survey, size: int) -> Choice:
    key = "model.architecture"
    if not _may_be_unet(config):
        return Choice(key, "upernet", "the backbone or another key of the model is meant for it")
    thin = survey.thin_finding(size)
    return Choice(key, "unet", thin) if thin else Choice(key, "upernet", "most classes are wide")


def _crop_and_recipe(config: Config, survey: _Survey, size: int) -> Iterator[Choice]:
    """Only the U-Net, which sees no further than a small crop, is trained on small crops."""
    usual = Augmentation().crop_shape(size)
    if config.model.architecture != "unet" or config.model.custom or not survey.thin_finding(size):
        yield Choice("augmentation.crop", usual, f"two thirds of {size} pixels, up to 512")
        return
    crop = min(_THIN_CROP, usual[0])
    yield Choice("augmentation.crop", (crop, crop), "thin structures need steps more than context")
    if config.data.min_batches and "batch_size" not in config.data.model_fields_set:
        yield Choice("data.batch_size", _THIN_BATCH, "the norms need more of such small crops")
    given = config.augmentation.model_fields_set
    if "scale" not in given:
        yield Choice("augmentation.scale", (1.0, 1.0), "a zoom would blur thin structures")
    if "flip_vertical" not in given and not sided_classes(survey.classes, vertical=True):
        yield Choice("augmentation.flip_vertical", 0.5, "thin structures run in any direction")
    if "focus" not in given and (rarest := min(survey.shares[list(survey.widths)])) < _RARE:
        yield Choice("augmentation.focus", 1.0, f"a class has only {rarest:.2%} of the pixels")
    if not config.loss.model_fields_set:
        yield Choice("loss.class_weights", "none", "weights would draw thin structures too wide")
    if config.model.frozen_stages == "auto":
        yield Choice("model.frozen_stages", 0, "thin structures are seen by the first stage")


def _least_batches(config: Config, survey: _Survey) -> Choice:
    crops, key = len(survey.train), "data.min_batches"
    if config.data.size == "native" and config.data.coverage != "images":
        crop = Augmentation(crop=config.augmentation.crop).crop_shape(survey.side)
        crops = count_crops(survey.train.shapes, crop)
    batches = crops // config.data.batch_size
    plain = f"one pass over the data in each epoch makes {batches * config.epochs:,} batches"
    # One of the U-Net's small crops from each image is too little for any epoch.
    if config.epochs < _TRIAL_EPOCHS and config.model.architecture != "unet":
        return Choice(key, 0, f"under {_TRIAL_EPOCHS} epochs is a trial, and {plain}")
    if batches >= _LEAST_BATCHES:
        return Choice(key, 0, plain)
    total = _LEAST_BATCHES * config.epochs
    return Choice(key, _LEAST_BATCHES, f"{plain}, so it is repeated to make {total:,}")


def _validation(config: Config, dataset: SegmentationData, side: int) -> Iterator[Choice]:
    """Space out the validations of a repeated set, whose epochs are only a unit of work."""
    is_set = {"validate_every", "patience"} & config.model_fields_set
    if is_set or not config.data.min_batches or "val" not in dataset.splits:
        return
    with seeded(config.seed):
        shapes = checked_split(dataset, "val").shapes
    is_native = config.data.size == "native"
    pixels = sum(math.prod(it) if is_native else side**2 * max(it) / min(it) for it in shapes)
    crop = math.prod(Augmentation(crop=config.augmentation.crop).crop_shape(side))
    trained = crop * config.data.batch_size * int(config.data.min_batches)
    share = pixels / (3 * trained)  # a backward pass costs as much as two forward ones
    every = min(math.ceil(share / _VALIDATION_SHARE), config.epochs // _FEWEST_VALIDATIONS)
    if every > 1:
        yield Choice("validate_every", every, f"validating adds about {share:.0%} to an epoch")


def choices_for(config: Config, dataset: SegmentationData) -> list[Choice]:
    """Return the size, architecture, crop, length and precision that the config leaves open."""
    survey = _Survey(config, dataset)
    choices = [_size(config, survey)] if config.data.size == "auto" else []
    size = with_choices(config, choices).data.size
    side = size if isinstance(size, int) else survey.side
    if config.model.architecture == "auto":
        choices.append(_architecture(config, survey, side))
    if config.augmentation.crop is None:
        choices += _crop_and_recipe(with_choices(config, choices), survey, side)
    is_open = "flip" not in config.augmentation.model_fields_set
    if is_open and (sided := sided_classes(dataset.classes)):
        choices.append(Choice("augmentation.flip", 0.0, f"a mirror would turn {some(sided)} round"))
    if config.data.min_batches == "auto":
        choices.append(_least_batches(with_choices(config, choices), survey))
        choices += _validation(with_choices(config, choices), dataset, side)
    if config.precision == "auto":
        precision = precision_on(device := choose_device(config.device), "auto")
        has = "has" if precision == "bf16" else "has no"
        choices.append(
            Choice(
                "precision",
                precision,
                f"the {'CPU' if device.type == 'cpu' else 'GPU'} {has} native bf16",
            )
        )
    return choices


def with_choices(config: Config, choices: Sequence[Choice]) -> Config:
    """Return `config` with the chosen values."""
    for key, value, _ in choices:
        name, _, leaf = key.partition(".")
        if leaf:
            section: Section = getattr(config, name)
            value = section.model_copy(update={leaf: value})
        config = config.model_copy(update={name: value})
    return config
