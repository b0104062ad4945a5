"""Choose the network, the size at which it sees images, and the rates at which it learns."""

import math

from fastai_ext.base.devices import precision_on
from fastai_ext.config.budget import FOUNDATION
from fastai_ext.config.draft import Choice, Draft
from fastai_ext.config.load import values_of
from fastai_ext.config.schema import Config, ModelConfig
from fastai_ext.data.fitting import levels_of
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.errors import some
from fastai_ext.imaging.decoding import CHANNELS
from fastai_ext.models.catalogue import Kind, kind_of

_USUAL_SIZE = 512
_LARGEST_WHOLE_SIZE = 1024  # above it, images are cut into tiles
_NARROWEST = 3.0  # pixels, below which no class is shrunk

# docs/performance.md has the trials behind the recipe for DINOv2.
_DINO = "transformers:facebook/dinov2-small"
DINO_CROP, DINO_SIZES = 224, (224, 504)
_PATCH, _ENLARGEMENT = 14, 1.4
_FEWEST_CROPS = 100  # that DINOv2 needs in a given time
_QUICK_SIZE, _AMPLE_CROPS = 288, 8000  # for other networks, in a time that allows fewer
_SCORING_SHARE = 0.35  # of a given time, at most
_FOR_A_RESNET = (
    *("model.architecture", "model.backbone_options", "model.width", "model.detail"),
    "optimizer.name",
)


def dino_crop(side: int, largest: int = DINO_CROP) -> int:
    """Return two thirds of a side, in whole patches."""
    return min(max(round(side * 2 / 3 / _PATCH), 1) * _PATCH, largest)


def choose_backbone(plan: Draft) -> Choice | None:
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
    least = DINO_SIZES[0] if plan.is_open("data.size") else size
    crop = (dino_crop(least if isinstance(least, int) else data.side),) * 2
    if plan.budget and (
        plan.budget.crops(FOUNDATION, crop, plan.scored_pixels(least)) < _FEWEST_CROPS
    ):
        return Choice(model.backbone, f"{plan.config.time} is too short for DINOv2 on this device")
    return Choice(_DINO, "DINOv2 learns most from each label")


def choose_size(plan: Draft) -> Choice:
    size, reason = _size_for_the_data(plan)
    if size == "native":
        return Choice(size, reason)
    least, unit = min(size, DINO_SIZES[0]), 32
    if plan.is_foundation:
        least, unit = DINO_SIZES[0], _PATCH
        if size <= _USUAL_SIZE:
            size = min(max(round(_ENLARGEMENT * size / unit) * unit, least), DINO_SIZES[1])
            reason = f"a transformer needs more pixels for detail, up to {DINO_SIZES[1]}"
    if plan.budget and not plan.data.thin_finding(plan.data.side):
        crop = Augmentation().crop_shape(size)
        is_short = plan.budget.crops(plan.cost, crop, plan.scored_pixels(size)) < _AMPLE_CROPS
        if is_short and not plan.is_foundation and size > _QUICK_SIZE:
            size, reason = _QUICK_SIZE, f"in {plan.config.time}, steps are worth more than pixels"
        seconds = plan.budget.scoring_seconds(plan.cost, plan.scored_pixels(size))
        if (excess := seconds / (_SCORING_SHARE * plan.budget.seconds)) > 1 and size > least:
            size = max(int(size / math.sqrt(excess) / unit) * unit, least)
            reason = f"at a larger size, scoring would take too much of {plan.config.time}"
    return Choice(size, reason)


def _size_for_the_data(plan: Draft) -> Choice:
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


def choose_architecture(plan: Draft) -> Choice:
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


def choose_detail(plan: Draft) -> Choice | None:
    model = plan.config.model
    is_new = plan.is_foundation and not model.weights and model.architecture == "upernet"
    return Choice(True) if is_new else None


def choose_in_channels(plan: Draft) -> Choice:
    return Choice(plan.data.train.bands)


def choose_levels(plan: Draft) -> Choice:
    levels = levels_of(plan.data.train)
    return Choice(levels and list(levels[: plan.config.model.bands]))


def choose_frozen_stages(plan: Draft) -> Choice:
    model = plan.config.model
    if plan.is_thin:
        return Choice(0, "thin structures are seen by the first stage")
    # Random weights, and a stem that has yet to learn its bands, must train.
    is_downloaded = not (model.custom or model.weights) and model.bands == CHANNELS
    if is_downloaded and plan.is_foundation and plan.config.data.batch_size < 8:
        return Choice(3)
    return Choice(model.defaults().frozen_stages if is_downloaded else 0)


def choose_bn_momentum(plan: Draft) -> Choice:
    """Small batches give noisy statistics, and a long run can average more of them."""
    steps = plan.config.epochs * plan.epoch_batches
    if plan.budget:
        scored = plan.scored_pixels(plan.config.data.size)
        steps = max(int(plan.budget.crops(plan.cost, plan.crop, scored)), 1)
        steps = math.ceil(steps / plan.config.data.batch_size)
    return Choice(round(min(max(20 / steps, 0.02), 0.1), 3))


def choose_lr(plan: Draft) -> Choice | None:
    """The models' own rates suit batches of 4."""
    if plan.is_thin or not ("data.batch_size" in plan.reasons or plan.is_foundation):
        return None
    rate = plan.config.model.defaults().lr * math.sqrt(plan.config.data.batch_size / 4)
    return Choice(float(f"{rate:.2g}"))


def choose_backbone_lr_factor(plan: Draft) -> Choice | None:
    return Choice(0.01) if plan.is_foundation else None


def choose_precision(plan: Draft) -> Choice:
    precision = precision_on(plan.device, "auto")
    device = "CPU" if plan.device.type == "cpu" else "GPU"
    return Choice(precision, f"the {device} has {'' if precision == 'bf16' else 'no '}native bf16")


def choose_predict_precision(plan: Draft) -> Choice | None:
    return Choice("auto") if plan.is_foundation and plan.is_open("precision") else None
