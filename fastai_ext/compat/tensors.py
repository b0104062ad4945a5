"""Patches for torch functions that were removed or changed their defaults."""

import inspect
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastai_ext.compat.patch import Patch, raises, replace_everywhere

__all__ = ["PATCHES"]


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


def _holds_double_arrays(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_double_arrays, value))
    if isinstance(value, Tensor):
        return value.dtype is torch.float64
    return isinstance(value, np.ndarray) and value.dtype == np.float64


def _read_scalars_as_floats(torch_core: Any) -> None:
    original = torch_core.tensor

    @wraps(original)
    def tensor(x: Any, *rest: Any) -> Tensor:
        result = original(x, *rest)
        # torch 1.4 took np.float64 for a Python float. Only arrays and tensors kept their type.
        if result.dtype is torch.float64 and not _holds_double_arrays((x, rest)):
            return result.to(torch.get_default_dtype())
        return result

    replace_everywhere(torch_core, "tensor", tensor)


PATCHES = [
    Patch(
        "tensor_from_scalars",
        "tensor() makes float64 from numpy scalars, which breaks warps, statistics and models.",
        module="fastai.torch_core",
        needed=lambda core: core.tensor([np.float64(1)]).dtype != core.tensor([1.0]).dtype,
        apply=_read_scalars_as_floats,
    ),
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
