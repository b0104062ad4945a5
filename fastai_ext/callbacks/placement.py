"""Move a Learner between devices and memory layouts."""

from typing import Any

import torch
from fastai.basic_train import Learner
from torch import Tensor, nn

__all__ = ["move_learner", "settle_optimizer"]


def settle_optimizer(learn: Learner) -> None:
    """Give the optimizer's state its parameters' device and layout, as fused steps require."""
    optimizer: Any = getattr(vars(learn).get("opt"), "opt", None)
    for group in optimizer.param_groups if optimizer is not None else ():
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if not isinstance(value, Tensor):
                    continue
                if value.ndim and value.shape == parameter.shape:
                    if (value.device, value.stride()) != (parameter.device, parameter.stride()):
                        state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                elif name != "step" or group.get("fused"):
                    state[name] = value.to(parameter.device)


def move_learner(learn: Learner, device: torch.device) -> None:
    """Put the model, the loss, the optimizer's state and the coming batches on `device`."""
    learn.model.to(device)
    for loss in (learn.loss_func, getattr(learn.loss_func, "func", None)):
        if isinstance(loss, nn.Module):
            loss.to(device)
    for holder in (learn.data, *learn.data.dls, learn.data.valid_dl):
        if holder is not None:
            holder.device = device
    settle_optimizer(learn)
