"""Build a Learner, and the arguments of `fit_and_log`, from a config."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from fastai.torch_core import flatten_model
from torch import Tensor, nn

from fastai_ext.callbacks.segmentation import SegmentationMetrics
from fastai_ext.callbacks.timing import DataTime
from fastai_ext.data.dataset import SegmentationData
from fastai_ext.devices import select_device
from fastai_ext.errors import ConfigError
from fastai_ext.experiment.components import build_model, choose_device
from fastai_ext.experiment.datasets import open_data
from fastai_ext.experiment.imports import call_import
from fastai_ext.experiment.schema import Config, Import
from fastai_ext.experiment.training_data import build_bunch, class_weights_for, resolved
from fastai_ext.files import PathLike
from fastai_ext.losses.lovasz import LovaszLoss
from fastai_ext.losses.pixels import (
    CrossEntropyLoss,
    DiceLoss,
    FocalLoss,
    SegmentationLoss,
    WeightedSum,
    by_image,
)
from fastai_ext.models.layers import with_norms_marked
from fastai_ext.models.weights import load_weights, read_weights
from fastai_ext.ops import drop_channel_axis, resize
from fastai_ext.rng import seed_everything
from fastai_ext.schedules import Flat, FlatCosine, OneCycle, Polynomial, Schedule

__all__ = ["build_learner", "build_schedule", "fit_options"]

_LOVASZ_BINS = 1024


class _Fitted(nn.Module):
    """Give a user's loss `(B,H,W)` labels, and logits of their size."""

    axis = 1  # along which fastai's predict takes its softmax

    def __init__(self, func: Any) -> None:
        super().__init__()
        self.func = func  # the name under which fastai looks for a wrapped loss

    def forward(self, logits: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
        if reduction != "mean":
            return by_image(self.forward, logits, target, reduction)
        if isinstance(self.func, SegmentationLoss):  # it resizes by itself, in bands
            return self.func(logits, target)
        return self.func(resize(logits, target.shape[-2:]), drop_channel_axis(target))


def _build_callback(code: Import, key: str, learn: Learner) -> Callback:
    callback = call_import(code, key, learn=learn, model=learn.model)
    if not isinstance(callback, Callback):
        raise ConfigError(f"{key} returned a {type(callback).__name__}, and no fastai Callback.")
    return callback


def _start_from(path: Path, model: Any) -> None:
    """Load what fits: the classes may be others, or the file a timm backbone's own."""
    body: Any = getattr(getattr(model, "backbone", None), "body", None)
    is_backbone = body is not None and next(iter(body.state_dict())) in read_weights(path)
    load_weights(body if is_backbone else model, path, strict=False)


def _layer_groups(model: Any) -> list[nn.Sequential]:
    if hasattr(model, "layer_groups"):
        return model.layer_groups()
    return [with_norms_marked(flatten_model(model), model)]


def _build_loss(config: Config, dataset: SegmentationData) -> Any:
    options, void = config.loss, dataset.ignore_index
    if options.custom is not None:
        offered = {"ignore_index": void, "n_classes": len(dataset.classes)}
        return _Fitted(call_import(options.custom, "loss.custom", **offered))
    cross_entropy = CrossEntropyLoss(
        weight=class_weights_for(config, dataset),
        label_smoothing=options.label_smoothing,
        hardest=options.hardest,
        ignore_index=void,
    )
    terms = [
        (options.cross_entropy, cross_entropy),
        (options.dice, DiceLoss(ignore_index=void)),
        (options.focal, FocalLoss(ignore_index=void)),
        (options.lovasz, LovaszLoss(bins=_LOVASZ_BINS, ignore_index=void)),
    ]
    if not any(factor for factor, _ in terms):
        raise ConfigError("Every loss has the weight 0. Set loss.cross_entropy=1, for one.")
    return WeightedSum(*(term for term in terms if term[0]))


def build_learner(
    config: Config, path: PathLike = ".", *, dataset: SegmentationData | None = None
) -> Learner:
    """Return the Learner that `fastai-ext train` would train, saving under `path`.

    `dataset` stands in for the config's own, if you have opened one already.
    """
    dataset = open_data(config) if dataset is None else dataset
    config = resolved(config, dataset)
    device = select_device(choose_device(config.device))
    seed_everything(config.seed)
    model: Any = build_model(config, len(dataset.classes))
    if config.model.weights is not None:
        _start_from(config.model.weights, model)
    if config.model.frozen_stages:
        if not hasattr(getattr(model, "backbone", None), "freeze_stages"):
            raise ConfigError(
                "model.frozen_stages needs a UPerNet. Freeze your own model in its code."
            )
        model.backbone.freeze_stages(config.model.frozen_stages)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = float(config.model.bn_momentum)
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
        layer_groups=_layer_groups(model),
        model_dir="checkpoints",
    )
    learn.callbacks += [
        SegmentationMetrics(learn, len(dataset.classes), ignore_index=dataset.ignore_index),
        DataTime(learn, unit="s"),
        *(_build_callback(it, f"callbacks.{i}", learn) for i, it in enumerate(config.callbacks)),
    ]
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
    """Return the arguments with which `fit_and_log(learn, ...)` trains as the config says."""
    optimizer = config.optimizer
    rates = [optimizer.lr * optimizer.backbone_lr_factor] * (len(learn.layer_groups) - 1)
    shared = {"monitor", "epochs", "validate_every", "patience", "keep", "precision", "compile"}
    return {
        **config.model_dump(include={*shared, "sync_bn", "tensorboard", "seed"}),
        "lr": [*rates, optimizer.lr],
        "schedule": build_schedule(config),
        "clip": optimizer.clip,
        "accumulate": optimizer.accumulate,
        "channels_last": config.model.custom is None,  # another model may `view` its maps
    }
