"""Keep the statistics of frozen batch norms."""

import warnings
import weakref
from typing import Any

from fastai.basic_train import Learner
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastai_ext.compat.connections import running_learner
from fastai_ext.errors import InputError
from fastai_ext.loop.fit import Fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order

__all__ = ["BnFreeze"]


def _weights_of_frozen_groups(groups: list[nn.Module], model: nn.Module) -> set[nn.Parameter]:
    """Return the weights of the layer groups in which only batch norms still train."""
    norms = nn.ModuleList(layer for layer in model.modules() if isinstance(layer, _BatchNorm))
    of_norms, frozen = set(norms.parameters()), set[nn.Parameter]()
    for group in groups:
        others = set(group.parameters()) - of_norms
        if others and not any(weight.requires_grad for weight in others):
            frozen.update(group.parameters())
    return frozen


class BnFreeze(FitCallback):
    """Keep the running statistics of the frozen batch norms.

    A norm is frozen if it has nothing to train, or if `learn.freeze()` or `freeze_to` froze its
    layer group. Under fastai's default `train_bn=True`, its weights then go on training.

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
        learn = running_learner()
        groups = [] if learn is None else learn.layer_groups
        frozen = _weights_of_frozen_groups(groups, learn.model if groups else self.model)
        return [
            layer
            for layer in self.model.modules()
            if isinstance(layer, _BatchNorm)
            and (
                self.all_layers
                or all(
                    not weight.requires_grad or weight in frozen for weight in layer.parameters()
                )
            )
        ]

    def on_train_begin(self, **kwargs: Any) -> None:
        if current_kind(kwargs).trains and not self._frozen_norms():
            warnings.warn(
                "BnFreeze froze nothing: no batch norm is frozen. Call learn.freeze() first, or "
                "pass all_layers=True to freeze them all.",
                stacklevel=2,
            )

    def _join(self, fit: Fit) -> None:
        norms: list[_BatchNorm] = []

        def find() -> None:
            norms[:] = self._frozen_norms()

        def hold() -> None:  # any callback may have called model.train()
            for layer in norms:
                layer.training = False

        fit.at("epoch_begin", Order.LAST, find)
        fit.at("batch_begin", Order.LAST, hold)

    def on_epoch_begin(self, **kwargs: Any) -> None:
        for layer in self._frozen_norms():  # fastai has just called model.train()
            layer.eval()

    def get_state(self, minimal: bool = True) -> dict[str, Any]:
        return {"model": self.model, "all_layers": self.all_layers}
