"""Reach the tensors in a batch or in a model's output, whatever holds them."""

from collections.abc import Callable
from copy import copy
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["map_tensors", "tensors_in"]


def _field_names(holder: Any) -> list[str]:
    if is_dataclass(holder) and not isinstance(holder, type):
        return [field.name for field in fields(holder)]
    return list(vars(holder)) if isinstance(holder, SimpleNamespace) else []


def tensors_in(holder: Any) -> list[Tensor]:
    """Return the tensors in nested lists, dicts, dataclasses and namespaces."""
    found = []
    for leaf in tree_leaves(holder):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        for name in _field_names(leaf):
            found += tensors_in(getattr(leaf, name))
    return found


def map_tensors(function: Callable[..., Tensor], *holders: Any) -> Any:
    """Return the first holder, with `function` of the tensors that all have in each place."""

    def mapped(*leaves: Any) -> Any:
        if isinstance(first := leaves[0], Tensor):
            return function(*leaves)
        if not (names := _field_names(first)):
            return first
        result = copy(first)
        for name in names:  # it may be frozen
            values = (getattr(leaf, name) for leaf in leaves)
            object.__setattr__(result, name, map_tensors(function, *values))
        return result

    return tree_map(mapped, *holders)
