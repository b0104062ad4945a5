"""A Learner's optimizer: its step, its place on a device, and its state in a checkpoint."""

from typing import Any

import numpy as np
import torch
from fastai.basic_train import Learner
from fastai.callback import OptimWrapper
from torch import Tensor
from torch.amp import GradScaler
from torch.utils._pytree import tree_map_only

from fastai_ext.checkpoints.state import Gradients
from fastai_ext.models.layers import regrouped_state

__all__ = [
    "KERNEL_OPTIONS",
    "OptimizerStep",
    "gradient_state",
    "optimizer_state",
    "restore_optimizer",
    "settle_optimizer",
]

KERNEL_OPTIONS = ("fused", "foreach")  # they belong to the machine, and not to the run


class OptimizerStep:
    """Decay all trainable weights at once, and step. A `scaler` would skip fastai's own decay."""

    def __init__(self, learn: Learner, scaler: GradScaler | None = None) -> None:
        self.learn, self.scaler = learn, scaler
        self._settled_groups: list[dict[str, Any]] | None = None

    def __call__(self) -> None:
        wrapper = self.learn.opt
        if wrapper.opt.param_groups is not self._settled_groups:  # `learn.load` replaces the list
            settle_optimizer(self.learn)
            self._settled_groups = wrapper.opt.param_groups
        if wrapper.true_wd:
            _decay(wrapper)
        if self.scaler is None:
            wrapper.opt.step()
        else:
            self.scaler.step(wrapper.opt)
            self.scaler.update()


@torch.no_grad()
def _decay(wrapper: OptimWrapper) -> None:
    # A layer group is two parameter groups: its weights, then its norms and biases.
    for index, group in enumerate(wrapper.opt.param_groups):
        group["weight_decay"] = 0
        rate = float(wrapper._lr[index // 2] * wrapper._wd[index // 2])
        trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
        if rate and trainable and (wrapper.bn_wd or index % 2 == 0):
            torch._foreach_mul_(trainable, 1 - rate)


def settle_optimizer(learn: Learner) -> None:
    """Fit the optimizer's state to its own kernels, and to its parameters' device and layout.

    Loading a state brings the kernel options of the optimizer that saved it.
    """
    optimizer: Any = getattr(vars(learn).get("opt"), "opt", None)
    for group in optimizer.param_groups if optimizer is not None else ():
        defaults = getattr(optimizer, "defaults", {})
        group.update({option: defaults[option] for option in KERNEL_OPTIONS if option in defaults})
        counts_on_host = "capturable" in group and not (group["capturable"] or group.get("fused"))
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if not isinstance(value, Tensor):
                    continue
                if name == "step" or not value.ndim or value.shape != parameter.shape:
                    is_for_host = name == "step" and counts_on_host
                    state[name] = value.to("cpu" if is_for_host else parameter.device)
                elif (value.device, value.stride()) != (parameter.device, parameter.stride()):
                    state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def optimizer_state(learn: Learner) -> dict[str, Any]:
    """Return a copy of the optimizer's state dict on the CPU, without numpy scalars."""
    state = tree_map_only(Tensor, lambda it: it.to("cpu", copy=True), learn.opt.opt.state_dict())
    state = tree_map_only(np.generic, lambda scalar: scalar.item(), state)
    for group in state["param_groups"]:
        group.update({option: None for option in KERNEL_OPTIONS if option in group})
    return state


def gradient_state(learn: Learner) -> Gradients:
    """Return what decides the next step, beside the optimizer's state."""
    parameters = list(learn.model.parameters())
    return Gradients(
        trainable=[parameter.requires_grad for parameter in parameters],
        has_gradient=[parameter.grad is not None for parameter in parameters],
        wd=[float(wd) for wd in learn.opt._wd],
    )


def restore_optimizer(learn: Learner, state: dict[str, Any], gradients: Gradients | None) -> None:
    """Undo the last two. Without `gradients` the state is of another fit, so the rates stay."""
    rates, wd = learn.opt._lr, learn.opt._wd
    if gradients is not None:
        parameters, trainable = list(learn.model.parameters()), gradients["trainable"]
        has_changed = trainable != [parameter.requires_grad for parameter in parameters]
        flags = zip(parameters, trainable, gradients["has_gradient"], strict=True)
        for parameter, trains, has_gradient in flags:
            parameter.requires_grad_(trains)
            parameter.grad = torch.zeros_like(parameter) if has_gradient else None
        if has_changed:
            learn.create_opt(rates)
    learn.opt.opt.load_state_dict(regrouped_state(state, learn.opt.opt, learn.layer_groups))
    learn.opt.read_defaults()
    learn.opt.wd = wd if gradients is None else gradients["wd"]
    if gradients is None:
        learn.opt.lr = rates
    settle_optimizer(learn)
