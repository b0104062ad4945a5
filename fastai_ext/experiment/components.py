"""The model and the device that a config names. Prediction needs no more than these."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fastai_ext.devices import cuda_fault, default_device, local_device
from fastai_ext.errors import ConfigError
from fastai_ext.experiment.imports import call_import
from fastai_ext.experiment.schema import DEVICE_NAMES, Config
from fastai_ext.models.upernet import UPerNet
from fastai_ext.preprocessing import IMAGENET, Preprocessing

__all__ = ["build_model", "choose_device", "preprocessing_of"]


def choose_device(name: str) -> torch.device:
    """Return the device for "auto", "cpu" or "cuda": under torchrun, this process's own GPU."""
    if not re.fullmatch(DEVICE_NAMES, name):
        raise ConfigError(f"device can't be {name!r}. Allowed: auto, cpu, cuda or cuda:N.")
    device = default_device() if name == "auto" else torch.device(name)
    if device.type == "cuda" and (fault := cuda_fault()):
        raise ConfigError(f"device is {name}. {fault} Or set device=cpu.")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"device is {name}, but torch finds {count} GPU(s). Set device=auto.")
    return local_device(device)


def build_model(config: Config, n_classes: int, *, download: bool = True) -> nn.Module:
    """Build the config's model. Without `download`, it is meant for weights that will be loaded."""
    options = config.model
    if options.custom is None:
        pretrained = options.pretrained and download and options.weights is None
        return UPerNet(n_classes, options.backbone, width=options.width, pretrained=pretrained)
    model = call_import(options.custom, "model.custom", n_classes=n_classes, num_classes=n_classes)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model.custom returned a {type(model).__name__}, and no torch module.")
    model.register_forward_hook(_bare_logits)
    return model


def _bare_logits(model: nn.Module, inputs: Any, output: Any) -> Any:
    """Unwrap the outputs of torchvision's and transformers' models."""
    keys = [key for key in ("out", "logits") if isinstance(output, Mapping) and key in output]
    return output[keys[0]] if keys else output


def preprocessing_of(config: Config, model: nn.Module) -> Preprocessing:
    """Return the model's normalisation, with the size of a resolved config."""
    size = config.data.size if isinstance(config.data.size, int) else None
    return replace(getattr(model, "preprocessing", IMAGENET), size=size)
