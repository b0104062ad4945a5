"""Refuse fastai's own mixed precision, where a callback can't work beside it."""

from fastai.basic_train import LearnerCallback
from fastai.callbacks import MixedPrecision

from fastai_ext.errors import InputError

__all__ = ["refuse_to_fp16"]


def refuse_to_fp16(callback: LearnerCallback) -> None:
    """Refuse `learn.to_fp16()`, whose own copies of weights and gradients `callback` can't see."""
    if any(isinstance(other, MixedPrecision) for other in callback.learn.callbacks):
        raise InputError(
            f"{type(callback).__name__} doesn't work with learn.to_fp16(). Call learn.to_fp32(), "
            "and add Autocast(learn, 'fp16') or train through fit_and_log."
        )
