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
from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Fit, Kind, current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.loop.state_ids import stateless

__all__ = ["AveragedWeights"]


@stateless  # a checkpoint keeps `Fit.average`, once for all ranks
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
        _Updates(fit, average, torch.device(self.learn.data.device))
        fit.on(Event.VALIDATION_STARTING, average.apply)
        fit.on(Event.EPOCH_FINISHING, average.apply)  # where there was no validation
        fit.on(Event.EPOCH_FINISHED, average.restore)
        fit.on(Event.COMPLETED, average.apply_for_good)
        fit.on_end(average.restore)

    def on_train_end(self, **kwargs: Any) -> None:
        if (average := current_fit().average) is not None:
            average.restore()  # now, or it would undo a callback's loading of its best model


class _Updates:
    """Updates an average after each optimizer step that the gradient scaler didn't skip."""

    def __init__(self, fit: Fit, average: WeightAverage, device: torch.device) -> None:
        self.fit, self.average, self.device = fit, average, device
        self._scale_before: Tensor | None = None
        fit.on(Event.BATCH_STARTED, self._prepare)
        fit.on(Event.STEP_TAKEN, self._update)

    def _scale(self) -> Tensor | None:
        scaler = self.fit.scaler  # its `get_scale` would wait for the GPU
        return None if scaler is None else scaler.scale(torch.ones((), device=self.device))

    def _prepare(self) -> None:
        if self.fit.batch.train:
            self.average.track()
            self._scale_before = self._scale()

    def _update(self) -> None:
        before, now = self._scale_before, self._scale()  # an overflow lowers the scale
        self.average.update(None if before is None or now is None else now >= before)
