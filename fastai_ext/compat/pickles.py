"""Let fastai's four readers of whole-object pickles, and nothing else, load them again."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from pathlib import PurePath
from pickle import UnpicklingError
from typing import Any

from fastai_ext.compat.checkpoints import saved
from fastai_ext.compat.legacy import load_objects
from fastai_ext.compat.patch import LibraryView, Patch, raises, replace_everywhere

__all__ = ["PATCHES"]

_trusted = ContextVar("trusted", default=False)


def _trusting(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        token = _trusted.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            _trusted.reset(token)

    return call


def _refuses_objects(module: Any) -> bool:
    return raises(UnpicklingError, partial(_trusting(module.torch.load), saved(PurePath())))


def _honour_trust(module: Any) -> None:
    torch_before = module.torch

    def load(file: Any, **options: Any) -> Any:
        return (load_objects if _trusted.get() else torch_before.load)(file, **options)

    module.torch = LibraryView(torch_before, load=load)


def _trust_learners(basic_train: Any) -> None:
    _honour_trust(basic_train)
    basic_train.Learner.purge = _trusting(basic_train.Learner.purge)
    replace_everywhere(basic_train, "load_learner", _trusting(basic_train.load_learner))


def _trust_data(basic_data: Any) -> None:
    _honour_trust(basic_data)
    replace_everywhere(basic_data, "load_data", _trusting(basic_data.load_data))


def _trust_empty_data(data_block: Any) -> None:
    _honour_trust(data_block)
    lists = data_block.LabelLists
    lists.load_empty = classmethod(_trusting(lists.load_empty.__func__))


PATCHES = [
    Patch(
        "load_learner",
        "load_learner and purge can't read their pickles, new or written by torch 1.4.",
        module="fastai.basic_train",
        needed=_refuses_objects,
        apply=_trust_learners,
    ),
    Patch(
        "load_data",
        "load_data can't read what DataBunch.save wrote.",
        module="fastai.basic_data",
        needed=_refuses_objects,
        apply=_trust_data,
    ),
    Patch(
        "load_empty",
        "DataBunch.load_empty can't read what DataBunch.export wrote.",
        module="fastai.data_block",
        needed=_refuses_objects,
        apply=_trust_empty_data,
    ),
]
