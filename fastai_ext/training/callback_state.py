"""Save and restore the state of a fit's callbacks."""

import inspect
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from fastai.torch_core import get_model
from torch import Tensor, nn, optim
from torch.utils._pytree import tree_map_only

from fastai_ext.checkpoints.plain import NotPlainError, from_plain, to_plain
from fastai_ext.errors import CheckpointError
from fastai_ext.loop.state_ids import counted_attributes, result_attributes, state_id
from fastai_ext.training.counters import counters_in, restore_counters
from fastai_ext.training.loss_state import LossState

__all__ = ["CallbackStates"]

_COUNTERS = "fastai_ext counters"


def _identity(tensor: Tensor) -> tuple:
    address = None if tensor.is_sparse else tensor.data_ptr()
    return type(tensor), tensor.device, address, tensor.shape


def _arguments(callback: Callback) -> dict[str, str]:
    """Return the attributes that are named as arguments of the constructor, and are immutable."""
    names = inspect.signature(type(callback).__init__).parameters.keys() & vars(callback).keys()
    values = {name: vars(callback)[name] for name in names}
    return {
        name: repr(value)
        for name, value in values.items()
        if isinstance(value, int | float | str | tuple | None)
    }


class _Declared:
    """The state of a callback that has a `state_dict` and a `load_state_dict`."""

    def __init__(self, callback: Callback) -> None:
        self.callback = callback

    def save(self, live: dict[str, Tensor], within_epoch: bool) -> Any:
        try:
            return to_plain(self.callback.state_dict())
        except NotPlainError as error:
            raise CheckpointError(
                f"{type(self.callback).__name__}.state_dict() can't be saved: {error}. "
                "Return only detached tensors, numbers, strings, lists and dicts."
            ) from None

    def load(self, state: Any, live: dict[str, Tensor]) -> None:
        self.callback.load_state_dict(state)


class _Attributes:
    """The state of a user's callback that doesn't declare one.

    Those attributes count that are plain values, tensors, arrays, random generators, or modules
    and optimizers apart from the Learner's. A constructor's argument counts only once it has
    changed, so a resumed run may be given another `patience`, say. Within an epoch, so do
    counter objects, and sums of tensors that weren't detached.
    """

    def __init__(self, callback: Callback, learn: Learner, only: tuple[str, ...] = ()) -> None:
        self.callback, self.learn, self.given = callback, learn, _arguments(callback)
        self.only = only  # of a stateless callback, which has them saved within an epoch

    def _own_parts(self) -> dict[str, Any]:
        """Return its own modules and optimizers, such as an averaged copy of the model."""
        shared = set(self.learn.model.modules())
        return {
            name: part
            for name, part in vars(self.callback).items()
            if (isinstance(part, nn.Module) and shared.isdisjoint(part.modules()))
            or (isinstance(part, optim.Optimizer) and part is not self.learn.opt.opt)
        }

    def save(self, live: dict[str, Tensor], within_epoch: bool) -> dict[str, Any]:
        if self.only and not within_epoch:
            return {}
        names = {_identity(tensor): name for name, tensor in live.items()}

        def stored(tensor: Tensor) -> Tensor | str:
            is_sum = within_epoch and tensor.grad_fn is not None
            return names.get(_identity(tensor), tensor.detach() if is_sum else tensor)

        unchanged = dict(_arguments(self.callback).items() & self.given.items())
        parts = {name: part.state_dict() for name, part in self._own_parts().items()}
        state, counters = {}, {}
        for name, value in (vars(self.callback) | parts).items():
            if name in (*unchanged, "exclude", "not_min") or (self.only and name not in self.only):
                continue
            try:
                state[name] = to_plain(tree_map_only(Tensor, stored, value))
            except NotPlainError:  # mostly references, such as the Learner or a file
                if within_epoch and (found := counters_in(value)):
                    counters[name] = found
        return state | ({_COUNTERS: counters} if counters else {})

    def load(self, state: dict[str, Any], live: dict[str, Tensor]) -> None:
        parts, attributes = self._own_parts(), vars(self.callback)
        for name, counters in state.pop(_COUNTERS, {}).items():
            if not restore_counters(attributes.get(name), counters):
                warnings.warn(
                    f"{type(self.callback).__name__}.{name} can't be restored within an epoch. "
                    "Create it by on_epoch_begin, or define state_dict and load_state_dict.",
                    stacklevel=2,
                )
        for name, value in tree_map_only(str, lambda text: live.get(text, text), state).items():
            own = attributes.get(name)
            if name in parts:
                parts[name].load_state_dict(value)
            elif type(own) is list and type(value) is list:
                own[:] = value  # in place, for whoever else holds the list
            elif isinstance(own, defaultdict) and isinstance(value, dict):
                attributes[name] = defaultdict(own.default_factory, value)
            else:
                attributes[name] = value


class _Results:
    """A callback's confusion matrices. Only their filled cells are kept: classes may be many."""

    def __init__(self, callback: Callback, names: tuple[str, ...]) -> None:
        self.callback, self.names = callback, names

    def save(self, live: dict[str, Tensor], within_epoch: bool) -> dict[str, Any]:
        state = {}
        for name in () if within_epoch else self.names:
            matrix = torch.from_numpy(vars(self.callback)[name].matrix)
            state[name] = len(matrix), matrix.nonzero(), matrix[matrix != 0]
        return state

    def load(self, state: dict[str, Any], live: dict[str, Tensor]) -> None:
        for name, (n_classes, cells, counts) in state.items():
            matrix = torch.zeros(n_classes, n_classes, dtype=torch.int64)
            vars(self.callback)[name].restore(matrix.index_put_(cells.unbind(1), counts).numpy())


class CallbackStates:
    """The state of a fit's loss and callbacks, each under its id and its number among those."""

    def __init__(self, learn: Learner, callbacks: list[Callback]) -> None:
        self.learn, seen = learn, Counter[str]()
        self._states: dict[str, _Declared | _Attributes | _Results | LossState] = {}
        self._states["fastai_ext loss"] = LossState(learn)
        for callback in callbacks:
            kind, counted = type(callback), counted_attributes(type(callback))
            if name := f"fastai_ext {kind.__name__}" if counted else state_id(kind):
                seen[name] += 1
                declares = hasattr(kind, "state_dict")  # the instance forwards to `learn`
                state = _Declared(callback) if declares else _Attributes(callback, learn, counted)
                self._states[f"{name} {seen[name]}"] = state
            if results := result_attributes(kind):
                seen[name := f"fastai_ext results of {kind.__name__}"] += 1
                self._states[f"{name} {seen[name]}"] = _Results(callback, results)

    def _live_tensors(self) -> dict[str, Tensor]:
        """Name the model's tensors. A callback that holds one must get it back, and not a copy."""
        tensors = get_model(self.learn.model).state_dict(keep_vars=True).items()
        return {
            f"fastai_ext {kind}: {name}": view
            for name, tensor in tensors
            if isinstance(tensor, Tensor) and tensor.numel()
            for kind, view in (("data", tensor.detach()), ("tensor", tensor))
        }

    def state_dict(self, *, within_epoch: bool = False) -> dict[str, Any]:
        """Return all their states, as tensors and plain values."""
        live = self._live_tensors()
        return {key: state.save(live, within_epoch) for key, state in self._states.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore the callbacks that `saved` has a state for."""
        live = self._live_tensors()
        for key, state in self._states.items():
            if key in saved:
                state.load(from_plain(saved[key], self.learn.data.device), live)
