"""Build the model and choose the device that a config names, without importing fastai."""

import re
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fastai_ext.base.devices import cuda_fault, default_device, local_device
from fastai_ext.config.imports import call_import
from fastai_ext.config.schema import DEVICE_NAMES, Config, ModelConfig
from fastai_ext.errors import ConfigError
from fastai_ext.imaging.decoding import CHANNELS
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.models.architectures import ARCHITECTURES, build_from_spec
from fastai_ext.models.foreign import Segmenter, prepare_custom_model
from fastai_ext.models.spec import ModelSpec

__all__ = ["build_model", "choose_device", "preprocessing_of"]


def choose_device(name: str) -> torch.device:
    """Return the device for a config's name: under torchrun, this process's own GPU."""
    if not re.fullmatch(DEVICE_NAMES, name):
        raise ConfigError(f"device can't be {name!r}. Allowed: auto, cpu, cuda, cuda:N or mps.")
    device = default_device() if name == "auto" else torch.device(name)
    if device.type == "cuda" and (fault := cuda_fault(device.index)):
        raise ConfigError(f"device is {name}. {fault} Or set device=cpu.")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"device is {name}, but torch finds {count} GPU(s). Set device=auto.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConfigError("device is mps, but torch finds no Apple GPU. Set device=auto.")
    return local_device(device)


def _arguments(options: ModelConfig) -> dict[str, Any]:
    """Return the values of the keys that the architecture takes."""
    if options.architecture not in ARCHITECTURES:
        raise ConfigError(
            f"model.architecture can't be {options.architecture!r}. Allowed: auto, "
            f"{', '.join(ARCHITECTURES)}. For your own model, set model.custom."
        )
    own = ARCHITECTURES[options.architecture].keys
    for key in sorted({key for row in ARCHITECTURES.values() for key in row.keys} - set(own)):
        if getattr(options, key) != getattr(ModelConfig(), key):
            warnings.warn(f"model.{key} has no effect on {options.architecture}.", stacklevel=3)
    return {key: getattr(options, key) for key in own}


def build_model(config: Config, n_classes: int, *, download: bool = True) -> nn.Module:
    """Build a plan's model. Pass `download=False` if its weights will be loaded afterwards."""
    options = config.model
    if options.custom is None:
        pretrained = options.pretrained and download and options.weights is None
        spec = ModelSpec(options.architecture, n_classes, _arguments(options), config.model.bands)
        return build_from_spec(spec, pretrained=pretrained)
    offered = {"n_classes": n_classes, "num_classes": n_classes}
    if config.model.bands != CHANNELS:
        offered |= dict.fromkeys(("in_channels", "in_chans"), config.model.bands)
    return prepare_custom_model(call_import(options.custom, "model.custom", **offered))


def preprocessing_of(config: Config, model: nn.Module) -> Preprocessing:
    """Return the model's normalisation, with a resolved config's size, window, bands and levels."""
    size = config.data.size if isinstance(config.data.size, int) else None
    window = config.data.window if isinstance(config.data.window, int) else None
    own = Segmenter(model).preprocessing.for_bands(config.model.bands)
    levels = tuple(config.data.levels) if isinstance(config.data.levels, list) else own.levels
    return replace(
        own, size=size, window=window, levels=levels, rgb_only=config.model.in_channels == "rgb"
    )
