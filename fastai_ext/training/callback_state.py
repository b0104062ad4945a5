"""Save and restore the state of a fit's callbacks."""

import inspect
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from fastai.basic_train import Learner, Recorder
from fastai.callback import Callback
from fastai.torch_core import get_model
from torch import Tensor, nn, optim
from torch.utils._pytree import tree_map_only

from fastai_ext.errors import CheckpointError
from fastai_ext.training.plain import NotPlainError, from_plain, to_plain

__all__ = ["CallbackStates"]


def _identity(tensor: Tensor) -> tuple:
    address = None if tensor.is_sparse else tensor.data_ptr()
    return type(tensor), tensor.device, address, tensor.shape


class CallbackStates:
    """The state of the callbacks: their `state_dict()` if they have one, or else their attributes.

    Of the attributes, those count that are plain values, tensors, arrays, random generators, or
    modules and optimizers apart from the Learner's. A constructor's argument counts only once it
    has changed, so a resumed run may be given another `patience`, say.
    """

    def __init__(self, learn: Learner, callbacks: list[Callback]) -> None:
        self.learn, self.callbacks, seen = learn, {}, Counter[str]()
        for callback in callbacks:
            kind = type(callback)
            is_stateless = kind.__module__.startswith("fastai_ext.") or kind is Recorder
            if hasattr(kind, "state_dict") or not is_stateless:
                seen[kind.__name__] += 1
                self.callbacks[f"{kind.__name__} {seen[kind.__name__]}"] = callback
        self.settings = {key: self._arguments(it) for key, it in self.callbacks.items()}

    @staticmethod
    def _arguments(callback: Callback) -> dict[str, str]:
        names = inspect.signature(type(callback).__init__).parameters.keys() & vars(callback).keys()
        values = {name: vars(callback)[name] for name in names}
        return {
            name: repr(it)
            for name, it in values.items()
            if isinstance(it, int | float | str | tuple | None)
        }

    def _own_parts(self, callback: Callback) -> dict[str, Any]:
        """Return a callback's own modules and optimizers, such as an averaged copy of the model."""
        shared = set(self.learn.model.modules())
        return {
            name: it
            for name, it in vars(callback).items()
            if (isinstance(it, nn.Module) and shared.isdisjoint(it.modules()))
            or (isinstance(it, optim.Optimizer) and it is not self.learn.opt.opt)
        }

    def _live_tensors(self) -> dict[str, Tensor]:
        """Name the model's tensors. A callback that holds one must get it back, and not a copy."""
        tensors = get_model(self.learn.model).state_dict(keep_vars=True).items()
        return {
            f"fastai_ext {kind}: {name}": view
            for name, it in tensors
            if isinstance(it, Tensor) and it.numel()
            for kind, view in (("data", it.detach()), ("tensor", it))
        }

    def state_dict(self) -> dict[str, Any]:
        states = {}
        names = {_identity(it): name for name, it in self._live_tensors().items()}
        for key, callback in self.callbacks.items():
            if hasattr(type(callback), "state_dict"):
                try:
                    states[key] = to_plain(callback.state_dict())
                except NotPlainError as error:
                    raise CheckpointError(
                        f"{type(callback).__name__}.state_dict() can't be saved: {error}. "
                        "Return only detached tensors, numbers, strings, lists and dicts."
                    ) from None
                continue
            unchanged = dict(self._arguments(callback).items() & self.settings[key].items())
            parts = {name: it.state_dict() for name, it in self._own_parts(callback).items()}
            states[key] = {}
            for name, value in (vars(callback) | parts).items():
                if name not in (*unchanged, "exclude", "not_min"):
                    with suppress(NotPlainError):  # references, such as the Learner or a file
                        named = tree_map_only(
                            Tensor, lambda it: names.get(_identity(it), it), value
                        )
                        states[key][name] = to_plain(named)
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        live = self._live_tensors()
        for key, callback in self.callbacks.items():
            if key not in states:
                continue
            state = from_plain(states[key], self.learn.data.device)
            if hasattr(type(callback), "state_dict"):
                callback.load_state_dict(state)
                continue
            parts = self._own_parts(callback)
            for name, value in tree_map_only(str, lambda it: live.get(it, it), state).items():
                own = vars(callback).get(name)
                if name in parts:
                    parts[name].load_state_dict(value)
                elif type(own) is list and type(value) is list:
                    own[:] = value  # in place, for whoever else holds the list
                elif isinstance(own, defaultdict) and isinstance(value, dict):
                    vars(callback)[name] = defaultdict(own.default_factory, value)
                else:
                    vars(callback)[name] = value
