"""Let fastai read its own files again, although `torch.load` now takes only tensors.

`learn.load`, `load_encoder` and `load_pretrained` keep `weights_only=True`, and allow numpy scalars
besides. Only `load_learner`, `load_data`, `load_empty` and `purge` get to run a file's code.
Modules that torch 1.4 pickled get the attributes that torch has added since, and MobileNetV2's
classes are found in their new place.
"""

import inspect
import io
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from fastai_ext.base.files import load_tensors
from fastai_ext.compat.patch import LibraryView, patch, raises, wrap

__all__ = ["allow_numpy_scalars", "load_objects", "refuses_numpy_scalars"]

_CONV_BLOCK = ("torchvision.ops.misc", "Conv2dNormActivation")
_MOVED = {
    ("torchvision.models.mobilenet", "ConvBNReLU"): _CONV_BLOCK,
    ("torchvision.models.mobilenetv2", "ConvBNActivation"): _CONV_BLOCK,
    ("torchvision.models.mobilenet", "InvertedResidual"): (
        "torchvision.models.mobilenetv2",
        "InvertedResidual",
    ),
    ("pandas.core.indexes.numeric", "Int64Index"): ("pandas", "Index"),
    ("pandas.core.indexes.numeric", "Float64Index"): ("pandas", "Index"),
}
_trusted = ContextVar("trusted", default=False)


def _refuses(load: Callable[..., Any], value: Any) -> bool:
    file = io.BytesIO()
    torch.save(value, file)
    return raises(pickle.UnpicklingError, lambda: load(io.BytesIO(file.getvalue())))


def refuses_numpy_scalars(module: Any) -> bool:
    """Return whether the `torch.load` that `module` sees refuses numpy scalars."""
    return _refuses(module.torch.load, np.float64(1))


def allow_numpy_scalars(module: Any) -> None:
    """Let `module` load numpy scalars as well as tensors, and still no other objects."""
    torch_before = module.torch

    def load(file: Any, **options: Any) -> Any:
        if options.get("weights_only", True):
            return load_tensors(file, **options)
        return torch_before.load(file, **options)

    module.torch = LibraryView(torch_before, load=load)


@patch("fastai.basic_train", needed=refuses_numpy_scalars)
def numpy_scalars(basic_train: Any) -> None:
    """learn.load fails after one-cycle, and with it lr_find and SaveModelCallback."""
    allow_numpy_scalars(basic_train)


def _refuses_objects(module: Any) -> bool:
    return _refuses(module.torch.load, PurePath())


def _trust(module: Any, *readers: tuple[Any, str]) -> None:
    """Let `module` load whole objects, but only within the `readers`: each an owner and a name."""
    torch_before = module.torch

    def load(file: Any, **options: Any) -> Any:
        return (load_objects if _trusted.get() else torch_before.load)(file, **options)

    def trusting(original: Any, *args: Any, **kwargs: Any) -> Any:
        token = _trusted.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _trusted.reset(token)

    module.torch = LibraryView(torch_before, load=load)
    for reader in readers:
        wrap(*reader)(trusting)


@patch("fastai.basic_train", needed=_refuses_objects)
def load_learner(basic_train: Any) -> None:
    """load_learner and purge can't read their pickles, new or written by torch 1.4."""
    _trust(basic_train, (basic_train, "load_learner"), (basic_train.Learner, "purge"))


@patch("fastai.basic_data", needed=_refuses_objects)
def load_data(basic_data: Any) -> None:
    """load_data can't read what DataBunch.save wrote."""
    _trust(basic_data, (basic_data, "load_data"))


@patch("fastai.data_block", needed=_refuses_objects)
def load_empty(data_block: Any) -> None:
    """DataBunch.load_empty can't read what DataBunch.export wrote."""
    _trust(data_block, (data_block.LabelLists, "load_empty"))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*_MOVED.get((module, name), (module, name)))


def load_objects(file: Any, **options: Any) -> Any:
    """Load a file as `torch.load` did before `weights_only`."""
    reader = LibraryView(pickle, Unpickler=_Unpickler)
    with warnings.catch_warnings():
        # torch 1.4 stored each module's source, and every module has changed since.
        warnings.simplefilter("ignore", torch.serialization.SourceChangeWarning)
        state = torch.load(file, weights_only=False, pickle_module=reader, **options)
    for module in _modules_in(state):
        _add_newer_attributes(module)
    return state


def _modules_in(root: Any) -> Iterator[nn.Module]:
    """Find modules wherever they are held: in the model, the loss, a callback or a partial."""
    pending, seen = [root], set()
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType | torch.Tensor):
            continue
        seen.add(id(item))
        if isinstance(item, nn.Module):
            yield item
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list | tuple | set):
            pending += item
        elif isinstance(item, partial):
            pending += [item.func, item.args, item.keywords]
        else:
            pending += getattr(item, "__dict__", {}).values()


def _add_newer_attributes(module: nn.Module) -> None:
    kind: type = type(module)
    for name, default in _option_defaults(kind).items():
        if not hasattr(module, name):
            setattr(module, name, default)
    if isinstance(module, nn.modules.conv._ConvNd) and not isinstance(module.padding, str):
        both_sides = [pad for pad in reversed(module.padding) for _ in range(2)]
        vars(module).setdefault("_reversed_padding_repeated_twice", both_sides)


@cache
def _option_defaults(kind: type) -> dict[str, Any]:
    """Return the defaults of a torch layer's options. A new option defaults to the old way."""
    return {
        name: parameter.default
        for base in reversed(kind.__mro__)
        if base.__module__.startswith("torch.nn")
        for name, parameter in inspect.signature(base).parameters.items()
        if name in getattr(base, "__constants__", ()) and parameter.default is not parameter.empty
    }
