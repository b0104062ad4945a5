"""Make parts of a fit's callbacks and its loss, also of those that have no `state_dict`.

One of the pack's own callbacks is saved only as far as it says. Instead of a `state_dict` it may
name attributes: `_epoch_sums`, which a save within an epoch keeps, and `_result_matrices`, the
confusion matrices that a script reads after the fit, also of a finished run.
"""

import copy
import inspect
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

import torch
from fastai.basic_train import Recorder
from fastai.callback import Callback
from fastai.torch_core import get_model
from torch import Tensor, nn, optim
from torch.utils._pytree import tree_leaves, tree_map_only

from fastai_ext.checkpoints.plain import NotPlainError, to_plain
from fastai_ext.compat.connections import loss_layers, with_submodules
from fastai_ext.loop.fit import Fit
from fastai_ext.metrics.confusion import ConfusionMatrix

__all__ = ["LossState", "register_callbacks"]

_COUNTERS, _WEIGHT = "fastai_ext counters", "fastai_ext weight"
_AS_GIVEN = "fastai_ext as given"  # stands for a setting, whose value isn't saved
_OF_EVERY_MODULE = vars(nn.Module()).keys()
_STATELESS_LOSSES = ("torch.nn.modules.loss", "fastai.", "fastai_ext.", "functools")  # by module


def register_callbacks(fit: Fit) -> None:
    """Register each callback under its class's name, and its number among those of that name."""
    seen = Counter[str]()
    for callback in fit.callbacks:
        kind, parts = type(callback), {}
        if hasattr(kind, "state_dict"):  # the instance forwards to `learn`
            parts[kind.__name__] = callback
        elif not (kind is Recorder or kind.__module__.startswith("fastai_ext.")):
            arguments = inspect.signature(kind.__init__).parameters
            parts[kind.__name__] = _Attributes(fit, callback, arguments)
        elif hasattr(kind, "_epoch_sums"):
            parts[f"fastai_ext {kind.__name__}"] = _EpochSums(fit, callback, ())
        if hasattr(kind, "_result_matrices"):
            parts[f"fastai_ext results of {kind.__name__}"] = _Results(fit, callback)
        seen.update(parts.keys())
        for name, part in parts.items():
            fit.register(f"{name} {seen[name]}", part)


def _is_setting(value: Any, *, is_argument: bool) -> bool:
    """Recognise a simple argument, and plain values with text among them, such as a token."""
    leaves = tree_leaves(value)
    if not all(isinstance(leaf, int | float | str | None) for leaf in leaves):
        return False
    is_simple = is_argument and isinstance(value, int | float | tuple | None)
    return is_simple or any(isinstance(leaf, str) for leaf in leaves)


def _counter_state(counter: Any) -> dict[str, Any]:
    """Return the attributes of an object such as an average meter, if all are plain."""
    if callable(counter) or isinstance(counter, Iterable | Enum):
        return {}
    if hasattr(type(counter), "__getitem__"):  # a data set
        return {}
    if isinstance(counter, ConfusionMatrix):
        _ = counter.matrix  # brings its counts from the device
    attributes = getattr(counter, "__dict__", {})
    with suppress(NotPlainError):
        return to_plain({name: item for name, item in attributes.items() if not callable(item)})
    return {}


def _counters_in(value: Any) -> dict[Any, dict[str, Any]]:
    """Return the state of the counters in a list or a dict, or under None that of `value`."""
    if isinstance(value, dict):
        members: Any = [item for item in value.items() if isinstance(item[0], int | str)]
    else:
        members = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
    return {key: state for key, member in members if (state := _counter_state(member))}


def _identity(tensor: Tensor) -> tuple:
    address = None if tensor.is_sparse else tensor.data_ptr()
    return type(tensor), tensor.device, address, tensor.shape


class _Attributes:
    """The state of a user's object that doesn't declare one.

    Those attributes count that are plain values, tensors, arrays, random generators, or weights,
    modules and optimizers apart from the Learner's. A setting counts only once it has changed: a
    resumed run may be given another `patience`, and a token stays out of the file. While the
    object `_is_summing`, so do counter objects, and sums of tensors that weren't detached.
    """

    def __init__(self, fit: Fit, owner: Any, arguments: Collection[str]) -> None:
        self.fit, self.owner = fit, owner
        self._given = {
            name: copy.deepcopy(value)
            for name, value in self._values().items()
            if _is_setting(value, is_argument=name in arguments)
        }

    def _is_summing(self) -> bool:
        return self.fit.in_epoch or not isinstance(self.owner, Callback)

    def _values(self) -> dict[str, Any]:
        owner, left_out = self.owner, {"exclude", "not_min"}  # fastai's own bookkeeping
        values = dict(vars(owner))
        if isinstance(owner, nn.Module):
            left_out = set(_OF_EVERY_MODULE)
            values.update([*owner.named_parameters("", False), *owner.named_buffers("", False)])
        return {name: value for name, value in values.items() if name not in left_out}

    def _model_tensors(self) -> dict[str, Tensor]:
        """Name the model's tensors. Whoever holds one must get it back, and not a copy."""
        return {
            f"fastai_ext {kind}: {name}": view
            for name, tensor in get_model(self.fit.learn.model).state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and tensor.numel()
            for kind, view in (("data", tensor.detach()), ("tensor", tensor))
        }

    def _is_own(self, value: Any) -> bool:
        """Return whether this is a weight, a module or an optimizer, and not the Learner's."""
        learn = self.fit.learn
        if isinstance(value, nn.Module):
            return set(learn.model.modules()).isdisjoint(value.modules())
        if isinstance(value, Tensor):
            is_weight = isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf)
            return is_weight and value not in set(learn.model.parameters())
        return isinstance(value, optim.Optimizer) and value is not learn.opt.opt

    def _is_as_given(self, name: str, value: Any) -> bool:
        return name in self._given and repr(value) == repr(self._given[name])

    def state_dict(self) -> dict[str, Any]:
        names = {_identity(tensor): name for name, tensor in self._model_tensors().items()}

        def stored(tensor: Tensor) -> Tensor | str:
            is_sum = tensor.grad_fn is not None and self._is_summing()
            return names.get(_identity(tensor), tensor.detach() if is_sum else tensor)

        state = {}
        for name, value in self._values().items():
            if self._is_as_given(name, value):
                value = _AS_GIVEN
            elif self._is_own(value):
                value = {_WEIGHT: value.detach()} if torch.is_tensor(value) else value.state_dict()
            try:
                state[name] = to_plain(tree_map_only(Tensor, stored, value))
            except NotPlainError:  # mostly references, such as the Learner or a file
                if self._is_summing() and (counters := _counters_in(value)):
                    state[name] = {_COUNTERS: counters}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        values, tensors = self._values(), self._model_tensors()
        for name, value in tree_map_only(str, lambda text: tensors.get(text, text), state).items():
            present: Any = values.get(name)
            if isinstance(value, str) and value == _AS_GIVEN:
                if name in self._given and not self._is_as_given(name, present):
                    setattr(self.owner, name, copy.deepcopy(self._given[name]))
                continue
            self._given.pop(name, None)  # it has changed, also if this object began the run
            if isinstance(value, dict) and _WEIGHT in value:
                value = nn.Parameter(value[_WEIGHT])
            if isinstance(value, dict) and _COUNTERS in value:
                self._restore_counters(name, present, value[_COUNTERS])
            elif self._is_own(present) and isinstance(present, Tensor):
                present.data = value.to(present.device)  # an optimizer may hold it
            elif self._is_own(present):
                present.load_state_dict(value)
            elif type(present) is list and type(value) is list:
                present[:] = value  # in place, for whoever else holds the list
            elif isinstance(present, defaultdict) and isinstance(value, dict):
                setattr(self.owner, name, defaultdict(present.default_factory, value))
            else:
                setattr(self.owner, name, value)

    def _restore_counters(self, name: str, holder: Any, states: dict[Any, Any]) -> None:
        try:
            for key, state in states.items():
                vars(holder if key is None else holder[key]).update(state)
        except (LookupError, TypeError):
            warnings.warn(
                f"{type(self.owner).__name__}.{name} can't be restored. Create it before the first "
                "batch, or give a callback state_dict and load_state_dict.",
                stacklevel=2,
            )


class _EpochSums(_Attributes):
    """What one of our callbacks has counted of an unfinished epoch."""

    def _values(self) -> dict[str, Any]:
        names = self.owner._epoch_sums if self.fit.in_epoch else ()
        return {name: vars(self.owner)[name] for name in names}


class _Results:
    """A callback's confusion matrices. Only their filled cells are kept: classes may be many."""

    def __init__(self, fit: Fit, callback: Any) -> None:
        self.fit, self.callback = fit, callback

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name in () if self.fit.in_epoch else self.callback._result_matrices:
            matrix = torch.from_numpy(vars(self.callback)[name].matrix)
            state[name] = len(matrix), matrix.nonzero(), matrix[matrix != 0]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, (n_classes, cells, counts) in state.items():
            matrix = torch.zeros(n_classes, n_classes, dtype=torch.int64)
            vars(self.callback)[name].restore(matrix.index_put_(cells.unbind(1), counts).numpy())


class LossState:
    """What a user's loss has learnt or counted, in itself and in each of its modules."""

    def __init__(self, fit: Fit) -> None:
        of_model = set(map(id, fit.learn.model.modules()))
        layers = [getattr(layer, "__self__", layer) for layer in loss_layers(fit.learn.loss_func)]
        owners = {
            id(owner): owner
            for owner in with_submodules(layers)
            if hasattr(owner, "__dict__") and not inspect.isroutine(owner)
            if id(owner) not in of_model
            and not type(owner).__module__.startswith(_STATELESS_LOSSES)
        }
        self._parts = {  # each of its numbers may be a setting
            f"{type(owner).__name__} {number}": _Attributes(fit, owner, vars(owner))
            for number, owner in enumerate(owners.values())
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the attributes of each."""
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""
        for name in state.keys() & self._parts.keys():
            self._parts[name].load_state_dict(state[name])
