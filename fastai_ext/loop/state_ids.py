"""What a checkpoint keeps of the pack's own callbacks.

A declaration covers one class. A user's subclass may hold more, and is saved like any other
callback of theirs.
"""

from collections.abc import Callable
from typing import TypeVar

from fastai.basic_train import Recorder

__all__ = [
    "counted_attributes",
    "counts_training_in",
    "keeps_results_in",
    "result_attributes",
    "saved_as",
    "state_id",
    "stateless",
]

C = TypeVar("C", bound=type)
_IDS: dict[type, str | None] = {Recorder: None}
_COUNTED: dict[type, tuple[str, ...]] = {}
_RESULTS: dict[type, tuple[str, ...]] = {}


def saved_as(name: str) -> Callable[[C], C]:
    """Declare the key under which checkpoints keep a callback's `state_dict()`, for good."""

    def declare(kind: C) -> C:
        _IDS[kind] = name
        return kind

    return declare


def stateless(kind: C) -> C:
    """Declare that a callback carries nothing from one epoch to the next."""
    _IDS[kind] = None
    return kind


def counts_training_in(*attributes: str) -> Callable[[C], C]:
    """Declare the attributes of a stateless callback that a save within an epoch must keep."""

    def declare(kind: C) -> C:
        _COUNTED[kind] = attributes
        return kind

    return declare


def keeps_results_in(*attributes: str) -> Callable[[C], C]:
    """Declare the confusion matrices that a script reads after the fit, also of a finished run."""

    def declare(kind: C) -> C:
        _RESULTS[kind] = attributes
        return kind

    return declare


def result_attributes(kind: type) -> tuple[str, ...]:
    """Return what `keeps_results_in` has declared, for this class or one of its bases."""
    return next((_RESULTS[base] for base in kind.__mro__ if base in _RESULTS), ())


def counted_attributes(kind: type) -> tuple[str, ...]:
    """Return what `counts_training_in` has declared."""
    return _COUNTED.get(kind, ())


def state_id(kind: type) -> str | None:
    """Return the declared key, None for a stateless callback, or a user's class by its name."""
    return _IDS.get(kind, kind.__name__)
