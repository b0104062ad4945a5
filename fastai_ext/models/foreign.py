"""One interface to any torch module, ours or not. No other code inspects a user's model."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastai_ext.base.targets import logits_in
from fastai_ext.errors import ConfigError
from fastai_ext.imaging.preprocessing import IMAGENET, Preprocessing
from fastai_ext.models.architectures import ARCHITECTURES
from fastai_ext.models.defaults import Defaults
from fastai_ext.models.layers import leaves, with_norms_marked
from fastai_ext.models.spec import ModelSpec

__all__ = [
    "Segmenter",
    "prepare_custom_model",
    "trained_preprocessing",
    "unwrap_logits",
]

_LOGITS_KEYS = ("out", "logits")  # torchvision's and transformers'


class Segmenter:
    """What training and prediction ask of a model. What the model lacks gets a default.

    It refers to the model and doesn't replace it. The model itself is what is trained, saved and
    handed to the user, so its attributes and state-dict keys stay as they are.

    Attributes:
        spec: What rebuilds the model, or None if only the user's code can, as for a subclass.
        preprocessing: The normalisation that the model expects.
        backbone: The part that a file of backbone weights is loaded into, if there is one.
        defaults: The rates for a fit that is given none, if the backbone can't take the head's.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        is_ours = type(model) in {row.network for row in ARCHITECTURES.values()}
        self.spec: ModelSpec | None = model.spec if is_ours else None
        self.preprocessing: Preprocessing = getattr(model, "preprocessing", IMAGENET)
        self._backbone: Any = getattr(model, "backbone", None)
        self.backbone: nn.Module | None = getattr(self._backbone, "body", None)
        defaults = getattr(model, "training_defaults", None)
        self.defaults = defaults if isinstance(defaults, Defaults) else None

    def logits(self, images: Tensor, *, coarse: bool = False) -> Tensor:
        """Map normalised `(B,bands,H,W)` images to `(B,C,h,w)` logits.

        With `coarse`, the model may skip its last upsampling, which the caller then does.
        """
        # Coarse logits bypass `forward`, and would miss what a hook does to its output.
        if self.spec and not self.model._forward_hooks:
            can_skip = coarse and hasattr(self.model, "coarse_logits")
            return self.model.coarse_logits(images) if can_skip else self.model(images)
        with _LastSigmoid() as sigmoid:
            output = logits_in(self.model(images))
        has_one_channel = output.ndim > 1 and output.shape[1] == 1
        return sigmoid.input if has_one_channel and output is sigmoid.output else output

    def classifiers(self, n_classes: int) -> list[nn.Module]:
        """Return the layers that have one or several rows of weights for each class, in order."""
        if self.spec and hasattr(self.model, "class_layers"):
            return self.model.class_layers()
        kinds = nn.Conv2d, nn.Linear
        layers = (layer for layer in self.model.modules() if isinstance(layer, kinds))
        found: list[nn.Module] = [layer for layer in layers if len(layer.weight) == n_classes]
        return found[-1:]

    def layer_groups(self) -> list[nn.Sequential]:
        """Return flat groups for `Learner(layer_groups=...)`, with the head in the last one."""
        if getattr(self.model, "layer_groups", None) is None:
            return [with_norms_marked(leaves(self.model, own_last=True), self.model)]
        return self.model.layer_groups()

    def freeze_stages(self, n: int) -> None:
        """Stop training the stem and the first `n` of the backbone's four stages."""
        if not hasattr(self._backbone, "freeze_stages"):
            raise ConfigError(
                "model.frozen_stages needs a UPerNet, or a model with backbone.freeze_stages(n). "
                f"Freeze your {type(self.model).__name__} in its own code."
            )
        self._backbone.freeze_stages(n)


def trained_preprocessing(model: nn.Module) -> Preprocessing:
    """Return how the model's Learner prepared its images, or else what the model expects."""
    if noted := vars(model).get("trained_input"):
        return Preprocessing(**noted | {name: tuple(noted[name]) for name in ("mean", "std")})
    own = Segmenter(model).preprocessing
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
