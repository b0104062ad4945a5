"""Save and restore the state of a fit's callbacks."""

import inspect
from collections import Counter
from contextlib import suppress
from typing import Any

from fastai.basic_train import Learner, Recorder
from fastai.callback import Callback
from torch import nn

from fastai_ext.errors import CheckpointError
from fastai_ext.training.plain import NotPlainError, from_plain, to_plain

__all__ = ["CallbackStates"]


class CallbackStates:
    """The state of the callbacks: their `state_dict()` if they have one, or else their attributes.

    Of the attributes, those count that are plain values, tensors, arrays, random generators, or
    modules apart from the model. A constructor's argument counts only once it has changed, so a
    resumed run may be given another `patience`, say.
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

    def _own_modules(self, callback: Callback) -> dict[str, nn.Module]:
        """Return a callback's modules that aren't part of the model, such as an averaged copy."""
        modules = {name: it for name, it in vars(callback).items() if isinstance(it, nn.Module)}
        shared = set(self.learn.model.modules()) if modules else set()
        return {name: it for name, it in modules.items() if shared.isdisjoint(it.modules())}

    def state_dict(self) -> dict[str, Any]:
        states = {}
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
            modules = {name: it.state_dict() for name, it in self._own_modules(callback).items()}
            states[key] = {}
            for name, value in (vars(callback) | modules).items():
                if name not in (*unchanged, "exclude", "not_min"):
                    with suppress(NotPlainError):  # references, such as the Learner or a file
                        states[key][name] = to_plain(value)
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for key, callback in self.callbacks.items():
            if key not in states:
                continue
            state = from_plain(states[key], self.learn.data.device)
            if hasattr(type(callback), "state_dict"):
                callback.load_state_dict(state)
                continue
            modules = self._own_modules(callback)
            for name, value in state.items():
                if name in modules:
                    modules[name].load_state_dict(value)
                elif type(own := vars(callback).get(name)) is list and type(value) is list:
                    own[:] = value  # in place, for whoever else holds the list
                else:
                    vars(callback)[name] = value
