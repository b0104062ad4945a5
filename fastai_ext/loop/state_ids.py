"""Declare what a checkpoint keeps of those of the pack's callbacks that have no `state_dict`."""

from collections.abc import Callable
from typing import TypeVar

__all__ = ["counts_training_in", "keeps_results_in", "stateless"]

C = TypeVar("C", bound=type)


def _declaring(name: str, attributes: tuple[str, ...]) -> Callable[[C], C]:
    def declare(kind: C) -> C:
        setattr(kind, name, attributes)
        return kind

    return declare


def stateless(kind: C) -> C:
    """Do nothing: the pack's own callbacks are saved only as far as they say."""
    return kind


def counts_training_in(*attributes: str) -> Callable[[C], C]:
    """Declare the attributes that a save within an epoch must keep."""
    return _declaring("_epoch_sums", attributes)


def keeps_results_in(*attributes: str) -> Callable[[C], C]:
    """Declare the confusion matrices that a script reads after the fit, also of a finished run."""
    return _declaring("_result_matrices", attributes)
