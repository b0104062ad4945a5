"""Choose the crops, the batches, the loss and the length of a run."""

import math

import numpy as np

from fastai_ext.base.devices import device_memory
from fastai_ext.callbacks.time_limit import Deadline
from fastai_ext.config.draft import Choice, Draft
from fastai_ext.config.model_rules import DINO_CROP, DINO_SIZES, dino_crop
from fastai_ext.config.schema import LossConfig
from fastai_ext.data.loading.tiles import is_large
from fastai_ext.data.words import sided_classes
from fastai_ext.errors import some
from fastai_ext.evaluation.score_names import class_columns
from fastai_ext.inference.decision import object_class

_THIN_CROP, _THIN_BATCH = 96, 8
_RARE = 0.01
_UNET_WINDOW = 512  # it needn't match the crops, and small windows are mostly overlap
_LEAST_BATCHES = 50
_TRIAL_EPOCHS = 20  # the default: with fewer, a small set isn't repeated
_DINO_STEPS, _STEPS_AN_IMAGE = (400, 1400), 30  # on a CPU
_ENOUGH_STEPS = 3000  # in a given time. Beyond them, it goes into larger batches
_VALIDATION_SHARE = 0.1  # of the time that training takes
_FEWEST_VALIDATIONS = 5


def choose_crop(plan: Draft) -> Choice:
    if plan.is_foundation and not plan.is_thin:
        is_small = device_memory(plan.device) < 12 << 30
        crop = dino_crop(plan.side, DINO_CROP if is_small else DINO_SIZES[1])
        return Choice(crop, "small crops make more steps" if crop == DINO_CROP else "")
    if plan.is_thin:
        return Choice(min(_THIN_CROP, plan.crop[0]), "thin structures need steps more than context")
    return Choice(plan.crop, f"two thirds of {plan.side} pixels, up to 512")


def choose_batch_size(plan: Draft) -> Choice | None:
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
        reason = f"{plan.config.time} leaves enough steps for it" if most > usual else reason
    if plan.config.epochs < _TRIAL_EPOCHS or not plan.config.data.min_batches:  # nothing repeats
        most = min(most, max(len(plan.data.train), usual))
    return None if most == plan.config.data.batch_size else Choice(most, reason)


def choose_scale(plan: Draft) -> Choice | None:
    if plan.is_thin:
        return Choice((1.0, 1.0), "a zoom would blur thin structures")
    is_scaled = plan.is_foundation and plan.config.data.size != "native"
    return Choice((0.55, 1.1), "zooming out gives small crops their context") if is_scaled else None


def choose_flip(plan: Draft) -> Choice | None:
    sided = sided_classes(plan.data.classes)
    return Choice(0.0, f"a mirror would turn {some(sided)} round") if sided else None


def choose_flip_vertical(plan: Draft) -> Choice | None:
    if plan.is_thin and not sided_classes(plan.data.classes, vertical=True):
        return Choice(0.5, "thin structures run in any direction")
    return None


def choose_focus(plan: Draft) -> Choice | None:
    if plan.is_thin and (rarest := min(plan.data.shares[list(plan.data.widths)])) < _RARE:
        return Choice(1.0, f"a class has only {rarest:.2%} of the pixels")
    return Choice(1.0) if plan.is_foundation and not plan.is_thin else None


def choose_class_weights(plan: Draft) -> Choice | None:
    if plan.is_thin and plan.config.loss == LossConfig():
        return Choice("none", "weights would draw thin structures too wide")
    return None


def choose_class_weight_power(plan: Draft) -> Choice | None:
    return Choice(-0.4) if plan.is_foundation and len(plan.data.classes) > 2 else None


def choose_coverage(plan: Draft) -> Choice:
    return Choice("area" if plan.config.data.size == "native" else "images")


def choose_window(plan: Draft) -> Choice:
    shapes = (shape for split in plan.data.splits.values() for shape in split.shapes)
    crop, least = plan.crop, _UNET_WINDOW * (plan.config.model.architecture == "unet")
    if plan.config.data.coverage == "area" and any(is_large(shape, crop) for shape in shapes):
        return Choice(max(*crop, least), "some images hold over four crops")
    return Choice(None)


def choose_min_batches(plan: Draft) -> Choice:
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


def choose_epochs(plan: Draft) -> Choice | None:
    config, has_photos = plan.config, plan.config.unlabelled is not None
    if plan.budget:
        return Choice(Deadline(plan.budget.seconds).epochs(config.epochs, in_thirds=has_photos))
    epochs, batches = config.epochs, plan.epoch_batches
    reason = ""
    if plan.is_foundation and plan.device.type == "cpu":
        steps = np.clip(_STEPS_AN_IMAGE * len(plan.data.train), *_DINO_STEPS)
        epochs = min(max(round(steps / batches), 2), epochs)
        reason = f"{epochs * batches:,} batches suit this many images on a CPU"
    if has_photos:
        reason = f"{epochs} for the labels, and half as many again for the unlabelled images"
        epochs += math.ceil(epochs / 2)
    return Choice(epochs, reason) if reason else None


def choose_validate_every(plan: Draft) -> Choice | None:
    """Space out the validations of a repeated set, or those that would take much of the time."""
    config = plan.config
    is_repeated = plan.is_open("data.min_batches") and config.data.min_batches
    if not (is_repeated or plan.is_foundation) or config.patience or plan.budget:
        return None
    trained = math.prod(plan.crop) * config.data.batch_size * plan.epoch_batches
    # A backward pass costs as much as two forward ones, and few blocks of a transformer have one.
    passes, fewest = (1.5, 1) if plan.is_foundation else (3, _FEWEST_VALIDATIONS)
    share = plan.data.pixels_in("val", config.data.size) / (passes * trained)
    every = min(math.ceil(share / _VALIDATION_SHARE), config.epochs // fewest)
    return Choice(every, f"validating adds about {share:.0%} to an epoch") if every > 1 else None


def choose_monitor(plan: Draft) -> Choice | None:
    classes, val = plan.data.classes, plan.data.splits.get("val")
    if plan.data.train.overlapping:  # both of two classes are objects
        return None
    # Without the object in val, no epoch would be the best.
    if (index := object_class(classes)) is None or val is None or not val.class_pixels()[index]:
        return None
    return Choice(list(class_columns("iou", classes))[index], "of two classes, the object counts")
