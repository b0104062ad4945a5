"""Validate and keep a moving average of the weights."""

from numbers import Real
from typing import Any

import torch
from fastai.basic_train import Learner, LearnerCallback
from fastai.torch_core import get_model
from torch import Tensor

from fastai_ext.callbacks.rivals import refuse_to_fp16
from fastai_ext.errors import InputError
from fastai_ext.loop.average import WeightAverage
from fastai_ext.loop.fit import Fit, Kind, current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order

__all__ = ["AveragedWeights"]


class AveragedWeights(FitCallback, LearnerCallback):
    """Keep an exponential moving average (EMA) of the weights, and validate that.

    The model holds the average from each validation until every `on_epoch_end` has run, and after
    a fit that ends without an error. Batch norms' running statistics are averaged too.

    Args:
        learn: The Learner. It must not use `to_fp16()`; `Autocast` works.
        decay: The share of the average that an optimizer step leaves. It warms up: at step `n` it
            is at most `(n - 1) / (n + 8)`, so short runs needn't choose a smaller one.

    Raises:
        InputError: `decay` isn't between 0 and 1, or the fit already has an average.
    """

    _order = Order.AVERAGE

    def __init__(self, learn: Learner, decay: float = 0.999) -> None:
        if not (isinstance(decay, Real) and 0 < decay < 1):
            raise InputError(
                f"The decay of the averaged weights (ema) must be above 0 and below 1, such as "
                f"0.999, not {decay!r}."
            )
        super().__init__(learn)
        self.decay: float = float(decay)

    def on_train_begin(self, **kwargs: Any) -> None:
        if current_kind(kwargs) is not Kind.FIT:
            return
        refuse_to_fp16(self)
        if (fit := current_fit()).average is not None:
            raise InputError("The fit averages its weights twice. Use ema or one AveragedWeights.")
        fit.average = average = WeightAverage(get_model(self.learn.model), self.decay)
        _update_after_steps(fit, average)
        fit.register("average", average, shared=True)
        fit.at("validation_begin", Order.FIRST, average.apply)
        fit.at("epoch_end", Order.FIRST, average.apply)  # where there was no validation
        fit.at("epoch_end", Order.RANKS, average.restore)
        # First, or it would undo a callback's loading of its best model.
        fit.at("train_end", Order.FIRST, lambda: average.finish(keep=fit.error is None))


def _update_after_steps(fit: Fit, average: WeightAverage) -> None:
    """Update `average` after each optimizer step that the gradient scaler didn't skip."""
    before: Tensor | None = None

    def scale() -> Tensor | None:
        if fit.step is None or fit.step.scaler is None:
            return None
        one = torch.ones((), device=fit.learn.data.device)
        return fit.step.scaler.scale(one)  # its `get_scale` would wait for the GPU

    def prepare() -> None:
        nonlocal before
        if fit.state["train"] and fit.position.epoch >= average.first_epoch:
            average.track()
            before = scale()

    def update() -> None:
        if fit.has_stepped and fit.position.epoch >= average.first_epoch:
            now = scale()  # an overflow lowers it
            average.update(None if before is None or now is None else now >= before)

    fit.at("batch_begin", Order.LAST, prepare)
    fit.at("step_end", Order.LAST, update)
