"""Read whole-object pickles, and bring the objects of 2020 up to date. Such files run code."""

import inspect
import pickle
import warnings
from collections.abc import Iterator
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from fastai_ext.compat.patch import LibraryView

__all__ = ["load_objects"]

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
