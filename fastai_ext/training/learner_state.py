"""The weights and the optimizer of a Learner, to and from a checkpoint."""

from typing import Any

import numpy as np
import torch
from fastai.basic_train import Learner
from fastai.torch_core import get_model
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastai_ext.checkpoints.state import Gradients
from fastai_ext.loop.placement import KERNEL_OPTIONS, settle_optimizer
from fastai_ext.models.layers import regrouped_state

__all__ = [
    "gradient_state",
    "non_finite_weights",
    "optimizer_state",
    "restore_optimizer",
    "weights",
]


def weights(learn: Learner) -> dict[str, Tensor]:
    """Return a copy of the model's state on the CPU, in the plain memory layout."""
    state = get_model(learn.model).state_dict()
    for key, value in state.items():
        if isinstance(value, Tensor):
            state[key] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return state


def non_finite_weights(learn: Learner) -> list[str]:
    """Name the parameters and running statistics that hold a NaN or an infinity."""
    model = get_model(learn.model)
    statistics = [(name, value) for name, value in model.named_buffers() if "running_" in name]
    tensors = [*model.named_parameters(), *statistics]
    return [name for name, tensor in tensors if not tensor.isfinite().all()]


def optimizer_state(learn: Learner) -> dict[str, Any]:
    """Return the optimizer's state dict on the CPU, without numpy scalars."""
    state = tree_map_only(Tensor, Tensor.cpu, learn.opt.opt.state_dict())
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
    """Undo `optimizer_state` and `gradient_state`."""
    wd = learn.opt._wd if gradients is None else gradients.wd
    if gradients is not None:
        parameters = list(learn.model.parameters())
        changed = gradients.trainable != [parameter.requires_grad for parameter in parameters]
        flags = zip(parameters, gradients.trainable, gradients.has_gradient, strict=True)
        for parameter, trainable, has_gradient in flags:
            parameter.requires_grad_(trainable)
            parameter.grad = torch.zeros_like(parameter) if has_gradient else None
        if changed:
            learn.create_opt(learn.opt._lr)
    optimizer = learn.opt.opt
    optimizer.load_state_dict(regrouped_state(state, optimizer, learn.layer_groups))
    learn.opt.read_defaults()
    learn.opt.wd = wd
    settle_optimizer(learn)
