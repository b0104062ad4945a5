"""Make any torch module a `Segmenter`. No other code inspects a user's model."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastai_ext.base.targets import logits_in
from fastai_ext.errors import ConfigError
from fastai_ext.imaging.preprocessing import IMAGENET, Preprocessing
from fastai_ext.models.architectures import SEGMENTERS
from fastai_ext.models.defaults import Defaults
from fastai_ext.models.layers import last_layer_of_width, with_norms_marked
from fastai_ext.models.spec import ModelSpec, Segmenter

__all__ = [
    "ForeignSegmenter",
    "as_segmenter",
    "prepare_custom_model",
    "trained_preprocessing",
    "unwrap_logits",
]

_LOGITS_KEYS = ("out", "logits")  # torchvision's and transformers'


def as_segmenter(model: nn.Module) -> Segmenter:
    """Return the `Segmenter` for `model`, which is left unchanged.

    A subclass of one of our architectures counts as foreign, because no spec rebuilds it.
    """
    if type(model) not in SEGMENTERS:
        return ForeignSegmenter(model)
    segmenter = SEGMENTERS[type(model)](model)
    # Coarse logits bypass `forward`, and would miss what a hook does to its output.
    return ForeignSegmenter(model, segmenter.spec) if model._forward_hooks else segmenter


def trained_preprocessing(model: nn.Module) -> Preprocessing:
    """Return how the model's Learner prepared its images, or else what the model expects."""
    if noted := vars(model).get("trained_input"):
        return Preprocessing(**noted | {name: tuple(noted[name]) for name in ("mean", "std")})
    own = as_segmenter(model).preprocessing
    if "trained_input" in vars(model):
        warnings.warn(
            "The Learner's images were prepared by code of your own, so the Predictor takes them "
            f"to be unscaled, with the mean {own.mean} and the std {own.std}. To say how they "
            "were, pass preprocessing=.",
            stacklevel=3,
        )
    return own


def prepare_custom_model(model: object) -> nn.Module:
    """Return the result of `model.custom`, hooked so that calling it gives bare logits."""
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model.custom returned a {type(model).__name__}. It must return a torch module."
        )
    model.register_forward_hook(unwrap_logits)
    return model


def unwrap_logits(model: nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook that replaces a dict of outputs with its logits, for a Learner's loss."""
    if not isinstance(output, Mapping):
        return output
    return next((output[key] for key in _LOGITS_KEYS if key in output), output)


def _flat_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers in the order of fastai's `flatten_model`, which saved optimizers follow."""
    children = list(module.children())
    if not children:
        yield module
        return
    for child in children:
        yield from _flat_layers(child)
    in_children = {weight for child in children for weight in child.parameters()}
    for weight in module.parameters(recurse=False):
        if weight not in in_children:
            yield nn.ParameterList([weight])


class _LastSigmoid(TorchFunctionMode):
    """Notes the last sigmoid of a forward pass, which a model for a BCE loss may end in."""

    input: Any = None
    output: Any = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if args and func in (torch.sigmoid, Tensor.sigmoid):
            self.input, self.output = args[0], result
        return result


class ForeignSegmenter:
    """The `Segmenter` for a model that isn't ours.

    It uses the model's `preprocessing`, `layer_groups`, `backbone.body` and
    `backbone.freeze_stages`, where the model has them.
    """

    def __init__(self, model: nn.Module, spec: ModelSpec | None = None) -> None:
        self.model, self.spec = model, spec
        backbone = getattr(model, "backbone", None)
        self.preprocessing: Preprocessing = getattr(model, "preprocessing", IMAGENET)
        self.backbone: nn.Module | None = getattr(backbone, "body", None)
        defaults = getattr(model, "training_defaults", None)  # a subclass of ours has them
        self.defaults = defaults if isinstance(defaults, Defaults) else None
        self._layer_groups = getattr(model, "layer_groups", None)
        self._freeze_stages = getattr(backbone, "freeze_stages", None)

    def logits(self, images: Tensor, *, coarse: bool = False) -> Tensor:
        with _LastSigmoid() as sigmoid:
            output = logits_in(self.model(images))
        has_one_channel = output.ndim > 1 and output.shape[1] == 1
        return sigmoid.input if has_one_channel and output is sigmoid.output else output

    def classifiers(self, n_classes: int) -> list[nn.Module]:
        return last_layer_of_width(self.model, n_classes)

    def layer_groups(self) -> list[nn.Sequential]:
        if self._layer_groups is None:
            return [with_norms_marked(_flat_layers(self.model), self.model)]
        return self._layer_groups()

    def freeze_stages(self, n: int) -> None:
        if self._freeze_stages is None:
            raise ConfigError(
                "model.frozen_stages needs a UPerNet, or a model with backbone.freeze_stages(n). "
                f"Freeze your {type(self.model).__name__} in its own code."
            )
        self._freeze_stages(n)
