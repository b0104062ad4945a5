"""Mends for torch functions that were removed or changed their defaults."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fastai_ext.compat.mend import Patch, raises

__all__ = ["MENDS"]


def _solve_is_gone(transform: Any) -> bool:
    return raises(RuntimeError, lambda: transform._solve_func(torch.ones(1, 1), torch.ones(1, 1)))


def _solve(right: Tensor, left: Tensor) -> tuple[Tensor]:
    return (torch.linalg.solve(left, right),)


def _zero_grad_drops_gradients(callback: Any) -> bool:
    # A module's default is the optimizers', and a real optimizer would import torch._dynamo.
    inner = torch.nn.ParameterList([torch.zeros(1)])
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


MENDS = [
    Patch(
        "solve",
        "get_transforms() calls the removed torch.solve.",
        module="fastai.vision.transform",
        needed=_solve_is_gone,
        apply=lambda transform: setattr(transform, "_solve_func", _solve),
    ),
    Patch(
        "zero_grad",
        "zero_grad sets gradients to None, which crashes AccumulateScheduler and stops the "
        "momentum of unused branches.",
        module="fastai.callback",
        needed=_zero_grad_drops_gradients,
        apply=lambda callback: setattr(callback.OptimWrapper, "zero_grad", _zero_grad),
    ),
]
