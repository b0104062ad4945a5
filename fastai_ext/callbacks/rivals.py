"""Refuse, before the first batch, two callbacks that would undo each other's work."""

from pathlib import Path
from typing import Any

from fastai.basic_train import LearnerCallback
from fastai.callbacks import MixedPrecision

from fastai_ext.errors import InputError
from fastai_ext.loop.fit import Fit, current_fit

__all__ = ["refuse_a_second", "refuse_other_writers", "refuse_to_fp16"]


def _rivals(fit: Fit, callback: LearnerCallback, *stock: type) -> list[Any]:
    """Return the fit's other callbacks of this one's kind, or of fastai's own for the same job."""
    own = next(kind for kind in type(callback).__mro__ if kind.__module__.startswith("fastai_ext."))
    others = [other for other in fit.callbacks if other is not callback]
    return [other for other in others if isinstance(other, (own, *stock))]


def refuse_a_second(callback: LearnerCallback, job: str, *stock: type, remedy: str) -> None:
    """Refuse a fit in which another callback sets the same thing, which `job` names."""
    fit = current_fit()
    if fit.kind.trains and (rivals := _rivals(fit, callback, *stock)):
        raise InputError(
            f"{type(callback).__name__} and {type(rivals[0]).__name__} both set the {job}. Remove "
            f"one; fit_and_log adds its own {remedy}."
        )


def refuse_other_writers(
    fit: Fit, callback: LearnerCallback, folder: Path, save: str, stock: type
) -> None:
    """Refuse a callback that writes the files of the run `save` in `folder` too."""
    for rival in _rivals(fit, callback, stock):
        name = next(vars(rival)[key] for key in ("save", "name", "filename") if key in vars(rival))
        paths = {str((folder / file).resolve()).casefold() for file in (name, save)}  # as on a Mac
        if len(paths) == 1:
            raise InputError(
                f"{type(rival).__name__} and the run's {type(callback).__name__} both write "
                f"{save!r}, and would overwrite each other's files. Remove the first, since "
                "fit_and_log does its job, or give one of them another name."
            )


def refuse_to_fp16(callback: LearnerCallback) -> None:
    """Refuse `learn.to_fp16()`, whose own copies of weights and gradients `callback` can't see."""
    if any(isinstance(other, MixedPrecision) for other in callback.learn.callbacks):
        raise InputError(
            f"{type(callback).__name__} doesn't work with learn.to_fp16(). Call learn.to_fp32(), "
            "and add Autocast(learn, 'fp16') or train through fit_and_log."
        )
