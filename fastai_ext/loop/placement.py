"""Move a Learner between devices and memory layouts."""

from typing import Any

import torch
from fastai.basic_train import Learner
from torch import Tensor, nn

__all__ = ["KERNEL_OPTIONS", "move_learner", "settle_optimizer"]

KERNEL_OPTIONS = ("fused", "foreach")  # they belong to the machine, and not to the run


def _device_for(name: str, parameter: Tensor, group: dict[str, Any]) -> torch.device:
    """Return where a piece of state belongs. An unfused step reads its counter on the host."""
    is_read_on_host = "capturable" in group and not (group["capturable"] or group.get("fused"))
    return torch.device("cpu") if name == "step" and is_read_on_host else parameter.device


def settle_optimizer(learn: Learner) -> None:
    """Fit the optimizer's state to its own kernels, and to its parameters' device and layout.

    Loading a state brings the kernel options of the optimizer that saved it.
    """
    optimizer: Any = getattr(vars(learn).get("opt"), "opt", None)
    for group in optimizer.param_groups if optimizer is not None else ():
        defaults = getattr(optimizer, "defaults", {})
        group.update({option: defaults[option] for option in KERNEL_OPTIONS if option in defaults})
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if not isinstance(value, Tensor):
                    continue
                if name != "step" and value.ndim and value.shape == parameter.shape:
                    if (value.device, value.stride()) != (parameter.device, parameter.stride()):
                        state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                else:
                    state[name] = value.to(_device_for(name, parameter, group))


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
