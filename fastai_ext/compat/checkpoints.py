"""Patches for `Learner.load`."""

import io
import warnings
from functools import wraps
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from fastai_ext.base.files import load_tensors
from fastai_ext.compat.patch import LibraryView, Patch, raises
from fastai_ext.models.layers import regrouped_state

__all__ = ["PATCHES", "allow_numpy_scalars", "rejects_numpy_scalars", "saved"]


def saved(value: Any) -> io.BytesIO:
    """Return a file in memory that holds `value`, for probes."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def rejects_numpy_scalars(module: Any) -> bool:
    """Return whether the `torch.load` that `module` sees refuses numpy scalars."""
    return raises(UnpicklingError, lambda: module.torch.load(saved(np.float64(1))))


def allow_numpy_scalars(module: Any) -> None:
    """Let `module` load numpy scalars as well as tensors, and still no other objects."""
    torch_before = module.torch

    def load(file: Any, **options: Any) -> Any:
        if options.get("weights_only", True):
            return load_tensors(file, **options)
        return torch_before.load(file, **options)

    module.torch = LibraryView(torch_before, load=load)


def _drops_state_silently(callback: Any) -> bool:
    def refuse(state: Any) -> None:
        raise ValueError("a probe")

    wrapper = callback.OptimWrapper.__new__(callback.OptimWrapper)
    wrapper.opt = SimpleNamespace(load_state_dict=refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return raises(ValueError, lambda: wrapper.load_state_dict({})) and not caught


def _load_state_dict(self: Any, state: dict[str, Any]) -> None:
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


def _keep_state(callback: Any) -> None:
    original = callback.OptimWrapper.create.__func__

    @wraps(original)
    def create(cls: type, opt_func: Any, lr: Any, layer_groups: Any, *args: Any, **kw: Any) -> Any:
        wrapper = original(cls, opt_func, lr, layer_groups, *args, **kw)
        wrapper._layers = layer_groups
        return wrapper

    callback.OptimWrapper.create = classmethod(create)
    callback.OptimWrapper.load_state_dict = _load_state_dict


PATCHES = [
    Patch(
        "numpy_scalars",
        "learn.load fails after one-cycle, and with it lr_find and SaveModelCallback.",
        module="fastai.basic_train",
        needed=rejects_numpy_scalars,
        apply=allow_numpy_scalars,
    ),
    Patch(
        "dropped_optimizer",
        "learn.load silently drops optimizer state that doesn't fit.",
        module="fastai.callback",
        needed=_drops_state_silently,
        apply=_keep_state,
    ),
]
