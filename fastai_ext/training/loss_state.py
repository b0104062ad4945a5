"""Save and restore what a user's loss has learnt or counted."""

import inspect
from typing import Any

import torch
from fastai.basic_train import Learner
from torch import Tensor, nn

from fastai_ext.checkpoints.plain import NotPlainError, to_plain
from fastai_ext.compat.connections import loss_layers, with_submodules
from fastai_ext.training.counters import counters_in, restore_counters

__all__ = ["LossState"]

_COUNTERS = "fastai_ext counters"
_OF_EVERY_MODULE = vars(nn.Module()).keys()
_STATELESS = ("torch.nn.modules.loss", "fastai.", "fastai_ext.", "functools")  # their modules


def _values(part: Any) -> dict[str, Any]:
    """Return an object's own weights, buffers and other attributes, without its submodules."""
    values = {name: value for name, value in vars(part).items() if name not in _OF_EVERY_MODULE}
    if isinstance(part, nn.Module):
        values.update(part.named_parameters(recurse=False))
        values.update(part.named_buffers(recurse=False))
    return values


def _settings(part: Any) -> dict[str, Any]:
    kinds = int | float | str | None
    return {name: value for name, value in _values(part).items() if isinstance(value, kinds)}


class LossState:
    """The tensors and plain attributes of the loss, and of each module in it but the model's.

    A number counts only once it has changed, so a resumed run may be given another setting.
    """

    def __init__(self, learn: Learner) -> None:
        self.learn, shared = learn, set(map(id, learn.model.modules()))
        layers = [getattr(layer, "__self__", layer) for layer in loss_layers(learn.loss_func)]
        parts = [
            part
            for part in with_submodules(layers)
            if hasattr(part, "__dict__") and not inspect.isroutine(part) and id(part) not in shared
            if not type(part).__module__.startswith(_STATELESS)
        ]
        distinct = {id(part): part for part in parts}.values()
        self.parts = {f"{type(part).__name__} {n}": part for n, part in enumerate(distinct)}
        self.given = {key: _settings(part) for key, part in self.parts.items()}

    def save(self, live: dict[str, Tensor], within_epoch: bool) -> dict[str, Any]:
        of_model = set(map(id, live.values()))
        states: dict[str, dict[str, Any]] = {key: {} for key in self.parts}
        for key, part in self.parts.items():
            unchanged = dict(_settings(part).items() & self.given[key].items())
            for name, value in _values(part).items():
                if name not in unchanged and id(value) not in of_model:
                    try:
                        states[key][name] = to_plain(
                            value.detach() if torch.is_tensor(value) else value
                        )
                    except NotPlainError:  # a running mean, or a reference such as to a function
                        if counters := counters_in(value):
                            states[key][name] = {_COUNTERS: counters}
        return states

    def load(self, states: dict[str, Any], live: dict[str, Tensor]) -> None:
        for key in states.keys() & self.parts.keys():
            part = self.parts[key]
            for name, value in states[key].items():
                own = _values(part).get(name)
                if isinstance(value, dict) and _COUNTERS in value:
                    restore_counters(own, value[_COUNTERS])
                elif isinstance(own, Tensor) and own.requires_grad and own.is_leaf:
                    own.detach().copy_(value)  # in place, since an optimizer may hold it
                elif isinstance(own, nn.Parameter):
                    own.data = value.to(own.device)
                else:
                    setattr(part, name, value)
