"""Callbacks that change how the model is run."""

import warnings
import weakref
from typing import Any

from fastai.basic_train import Learner
from fastai.callback import Callback
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastai_ext.errors import InputError
from fastai_ext.loop.fit import current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.loop.state_ids import stateless

__all__ = ["AddTargetClbk", "BnFreeze"]


@stateless
class BnFreeze(FitCallback):
    """Keep the running statistics of the batch norms that have nothing to train.

    Args:
        model: A module, a part of one, or a Learner.
        all_layers: Keep the statistics of every batch norm. Their weights go on training.
    """

    def __init__(self, model: nn.Module | Learner, *, all_layers: bool = False) -> None:
        if not isinstance(model, nn.Module | Learner):
            raise InputError(f"BnFreeze needs a module or a Learner, not a {type(model).__name__}.")
        self._source = weakref.ref(model) if isinstance(model, Learner) else model
        self.all_layers = all_layers

    @property
    def model(self) -> nn.Module:
        """The module whose batch norms are frozen."""
        return self._source if isinstance(self._source, nn.Module) else self._source().model  # type: ignore[union-attr]

    def _frozen_norms(self) -> list[_BatchNorm]:
        return [
            layer
            for layer in self.model.modules()
            if isinstance(layer, _BatchNorm)
            and (self.all_layers or not any(weight.requires_grad for weight in layer.parameters()))
        ]

    def on_train_begin(self, **kwargs: Any) -> None:
        if current_kind(kwargs).trains and not self._frozen_norms():
            warnings.warn(
                "BnFreeze froze nothing: there is no batch norm without trainable weights. fastai "
                "keeps them trainable unless train_bn=False. To freeze them all, pass "
                "all_layers=True.",
                stacklevel=2,
            )

    def on_epoch_begin(self, **kwargs: Any) -> None:
        for layer in self._frozen_norms():  # fastai has just called model.train()
            layer.eval()

    def get_state(self, minimal: bool = True) -> dict[str, Any]:
        return {"model": self.model, "all_layers": self.all_layers}


@stateless
class AddTargetClbk(Callback):
    """Pass the target to the model in training only, for a `forward(img, gt=None)`.

    Several targets arrive as one argument, and several inputs stay separate.
    """

    _order = Order.TARGET

    def __init__(self) -> None:
        """Take nothing. `load_learner` needs a constructor that is written in Python."""

    def on_batch_begin(
        self, last_input: Any, last_target: Any, train: bool, **kwargs: Any
    ) -> dict[str, Any] | None:
        if not train:
            return None
        inputs = last_input if isinstance(last_input, list | tuple) else [last_input]
        return {"last_input": [*inputs, last_target]}
