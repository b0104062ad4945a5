"""Patches for `OptimWrapper`, and for the optimizers within it that wrap yet another.

An optimizer may hold another and share its `param_groups`, as Lookahead and Ranger do. `learn.save`
and `fit_and_log` then store the inner optimizer's state, the wrapper's `state`, and its attributes
that are integers, tensors or lists of them, so a resumed run takes the same steps.

A checkpoint that was written without these patches lacks the wrapper's slow weights. Load it before
anything creates the optimizer, so that they start from the loaded weights.
"""

import inspect
import warnings
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from fastai_ext.compat.patch import patch, raises, wrap
from fastai_ext.models.layers import regrouped_state

_KEY = "fastai_ext_wrapper"


def _zero_grad_drops_gradients(callback: Any) -> bool:
    # A module's default is the optimizers', and a real optimizer would import torch._dynamo.
    inner = nn.ParameterList([torch.zeros(1)])
    inner[0].grad = torch.ones(1)
    wrapper = callback.OptimWrapper.__new__(callback.OptimWrapper)
    wrapper.opt = inner
    wrapper.zero_grad()
    return inner[0].grad is None


def _zero_grad(self: Any) -> None:
    """Clear optimizer gradients, keeping their tensors as torch 1 did."""
    if "set_to_none" in inspect.signature(self.opt.zero_grad).parameters:
        self.opt.zero_grad(set_to_none=False)
    else:  # an optimizer with its own method, written before the argument existed
        self.opt.zero_grad()


@patch("fastai.callback", needed=_zero_grad_drops_gradients)
def zero_grad(callback: Any) -> None:
    """zero_grad sets gradients to None, which crashes AccumulateScheduler and stops the momentum
    of unused branches."""
    callback.OptimWrapper.zero_grad = _zero_grad


def _load_or_warn(self: Any, state: dict[str, Any]) -> None:
    """Load the inner optimizer's state. Warn as well as raise: `Learner.load` hides errors."""
    if state.keys() == {"fastai_ext"}:  # a best model, which has no optimizer
        return
    try:
        self.opt.load_state_dict(regrouped_state(state, self.opt, vars(self).get("_layers", ())))
    except Exception as error:
        warnings.warn(
            f"The saved optimizer state doesn't fit, and was not loaded ({error}). Split and "
            "freeze the Learner as it was when saved, or pass with_opt=False.",
            stacklevel=3,
        )
        raise


@patch("fastai.callback")
def dropped_optimizer(callback: Any) -> None:
    """learn.load silently drops optimizer state that doesn't fit."""
    callback.OptimWrapper.load_state_dict = _load_or_warn

    @wrap(callback.OptimWrapper, "create")
    def create(
        original: Any, cls: type, opt_func: Any, lr: Any, layer_groups: Any, *args: Any, **kw: Any
    ) -> Any:
        wrapper = original(cls, opt_func, lr, layer_groups, *args, **kw)
        wrapper._layers = layer_groups
        return wrapper


class _Uninitialised(Optimizer):
    def __init__(self) -> None:
        self.param_groups = [{"params": [], "lr": 0.0, "weight_decay": 0.0}]


def _cannot_step(callback: Any) -> bool:
    # What torch puts around every step. Its other methods would import torch._dynamo.
    step = Optimizer.profile_hook_step(lambda optimizer: None)
    return raises(AttributeError, lambda: step(callback.OptimWrapper(_Uninitialised()).opt))


@patch("fastai.callback", needed=_cannot_step)
def wrapping_optimizers(callback: Any) -> None:
    """An optimizer that wraps another, as Lookahead does, can't step, save or load."""

    @wrap(callback.OptimWrapper, "__init__")
    def init(original: Any, self: Any, opt: Any, *args: Any, **kwargs: Any) -> None:
        _complete(opt)
        original(self, opt, *args, **kwargs)


def _wrapped_by(outer: Optimizer) -> Optimizer | None:
    held = (value for value in vars(outer).values() if isinstance(value, Optimizer))
    return next((inner for inner in held if inner.param_groups is outer.param_groups), None)


def _complete(outer: Any) -> None:
    """Give an optimizer that skipped `Optimizer.__init__` what it lacks."""
    if not isinstance(outer, Optimizer) or hasattr(outer, "_optimizer_state_dict_pre_hooks"):
        return
    inner = _wrapped_by(outer)
    _complete(inner)
    if not hasattr(outer, "defaults"):
        outer.defaults = {} if inner is None else inner.defaults
    if not hasattr(outer, "state"):
        outer.state = defaultdict(dict) if inner is None else inner.state
    Optimizer.__setstate__(outer, {})  # torch's own way to bring an old optimizer up to date
    if inner is not None:
        vars(outer).update(
            state_dict=partial(_state_dict, outer, inner),
            load_state_dict=partial(_load_state_dict, outer, inner),
        )


def _is_progress(value: Any) -> bool:
    """Return whether an attribute is a counter, or copies of weights."""
    if isinstance(value, list):
        return all(map(_is_progress, value))
    return isinstance(value, int | Tensor) and not isinstance(value, bool | nn.Parameter)


def _saves_itself(outer: Optimizer) -> bool:
    return type(outer).state_dict is not Optimizer.state_dict


def _state_dict(outer: Optimizer, inner: Optimizer) -> dict[str, Any]:
    """Return the wrapper's state dict, with all that it leaves out under one more key."""
    rest: dict[str, Any] = {
        "attributes": {name: value for name, value in vars(outer).items() if _is_progress(value)}
    }
    if outer.state is not inner.state:
        # A wrapper's own method drops its slow weights, or files them under id(parameter), which
        # torch no longer uses. torch's method knows nothing of the inner optimizer.
        saved = Optimizer.state_dict(outer) if _saves_itself(outer) else inner.state_dict()
        rest["state"] = saved["state"]
    return {**type(outer).state_dict(outer), _KEY: rest}


def _load_state_dict(outer: Optimizer, inner: Optimizer, state: dict[str, Any]) -> None:
    """Undo `_state_dict`. A state that lacks its key loads as far as it goes."""
    state, is_shared = dict(state), outer.state is inner.state
    rest = state.pop(_KEY, {})
    type(outer).load_state_dict(outer, state)
    if not _saves_itself(outer):
        inner.load_state_dict(state if is_shared else {**state, "state": rest.get("state", {})})
    elif "state" in rest:
        Optimizer.load_state_dict(outer, {**inner.state_dict(), "state": rest["state"]})
    # Loading makes new groups, after which the schedule would no longer reach the inner optimizer.
    vars(outer)["param_groups"] = inner.param_groups
    if is_shared:
        vars(outer)["state"] = inner.state
    device = next(weight.device for group in inner.param_groups for weight in group["params"])
    attributes = rest.get("attributes", {})
    vars(outer).update(tree_map_only(Tensor, lambda saved: saved.to(device, copy=True), attributes))
