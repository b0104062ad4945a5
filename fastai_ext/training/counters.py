"""The small objects in which callbacks count an epoch's batches, such as an average meter."""

from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

from fastai_ext.checkpoints.plain import NotPlainError, to_plain
from fastai_ext.metrics.confusion import ConfusionMatrix

__all__ = ["counters_in", "restore_counters"]


def _members(value: Any) -> dict[Any, Any]:
    """Return a list's or a dict's items by their keys, or else the value itself under None."""
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if isinstance(key, int | str)}
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {None: value}


def _state(counter: Any) -> dict[str, Any]:
    """Return an object's attributes, if all but its functions are plain."""
    if callable(counter) or isinstance(counter, Iterable | Enum):
        return {}
    if hasattr(type(counter), "__getitem__"):  # a data set
        return {}
    if isinstance(counter, ConfusionMatrix):
        _ = counter.matrix  # brings its counts from the device
    attributes = getattr(counter, "__dict__", {})
    with suppress(NotPlainError):
        return to_plain({name: item for name, item in attributes.items() if not callable(item)})
    return {}


def counters_in(value: Any) -> dict[Any, dict[str, Any]]:
    """Return the plain state of the counters that an attribute is, or holds in a list or a dict."""
    return {key: state for key, member in _members(value).items() if (state := _state(member))}


def restore_counters(value: Any, states: dict[Any, dict[str, Any]]) -> bool:
    """Undo `counters_in`, in place. Return whether all those counters were there."""
    try:
        counters = [vars(value if key is None else value[key]) for key in states]
    except (LookupError, TypeError):
        return False
    for attributes, state in zip(counters, states.values(), strict=True):
        attributes.update(state)
    return True
