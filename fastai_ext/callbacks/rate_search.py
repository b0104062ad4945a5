"""Try rising learning rates for a few steps, and suggest one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from fastai.basic_train import Learner, Recorder
from fastai.callback import Callback
from fastai.callbacks import LRFinder
from matplotlib.figure import Figure
from torch import Tensor

from fastai_ext.base.devices import Precision, precision_on
from fastai_ext.callbacks.gradients import GradientAccumulation, GradientNormClipping
from fastai_ext.callbacks.precision import Autocast
from fastai_ext.errors import InputError
from fastai_ext.loop.acceleration import accelerated
from fastai_ext.loop.failures import explained_failures
from fastai_ext.loop.fit import Fit, current_fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.loader import seed_batches
from fastai_ext.loop.optimizer import OptimizerStep
from fastai_ext.loop.order import Order

__all__ = ["RateSearch", "sweep_rates"]

_LOWEST, _HIGHEST = 1e-5, 10.0
_BLUR = 0.25  # of the smoothing, in powers of ten
_LEVEL = 0.1  # the fraction of its fall that is left where the curve counts as level
_CLEAR_FALL = 2  # times the scatter of the losses
_DIVERGED = 4  # times the first losses


@dataclass(frozen=True)
class RateSearch:
    """The rate of the last layer group at each optimizer step, and the loss before that step."""

    rates: list[float]
    losses: list[float]
    configured: float

    def smoothed(self) -> np.ndarray:
        """Average each loss with those on both sides, so that the curve doesn't lag."""
        powers = np.log10(self.rates)
        weights = (np.exp(-0.5 * ((powers - power) / _BLUR) ** 2) for power in powers)
        return np.array([np.average(self.losses, weights=weight) for weight in weights])

    def suggestion(self) -> float | None:
        """Return the rate at which the curve levels out, or None if it never fell clearly.

        The lowest point itself wanders over a plateau, whose far end is already unstable.
        """
        curve = self.smoothed()
        lowest = int(curve.argmin())
        fall = curve[: lowest + 1].max() - curve[lowest]
        noise = np.median(np.abs(self.losses - curve)[: lowest + 1])
        if fall <= _CLEAR_FALL * noise + 1e-6:
            return None
        top = int(curve[: lowest + 1].argmax())
        level = top + int(np.argmax(curve[top:] <= curve[lowest] + _LEVEL * fall))
        return float(f"{self.rates[level]:.2g}")

    def plot(self) -> Figure:
        """Plot the loss against the rate."""
        figure, curve = Figure((6.4, 4), layout="constrained"), self.smoothed()
        ax = figure.add_subplot(xscale="log", xlabel="optimizer.lr", ylabel="training loss")
        ax.plot(self.rates, self.losses, ".", color="0.7", label="each step")
        ax.plot(self.rates, curve, label="smoothed")
        ax.axvline(self.configured, color="0.4", ls=":", label=f"configured: {self.configured:g}")
        if (rate := self.suggestion()) is not None:
            ax.axvline(rate, color="tab:red", label=f"suggested: {rate:g}")
        low = min(self.losses)
        ax.set_ylim(top=min(ax.get_ylim()[1], low + 2 * (curve[0] - low) + 1e-6))
        ax.set_ylim(bottom=low - 0.05 * (ax.get_ylim()[1] - low))
        ax.legend(frameon=False)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
        return figure


class _Sweep(FitCallback, LRFinder):
    """Note each step's loss. As an `LRFinder`, it tells the other callbacks that this is no fit."""

    def __init__(
        self, learn: Learner, rates: Sequence[float], lr: Sequence[float], seed: int | None
    ) -> None:
        super(LRFinder, self).__init__(learn)
        self.rates, self.ratios, self.seed = rates, [rate / lr[-1] for rate in lr], seed
        self.step_losses: list[float] = []
        self._batch_losses: list[float] = []

    def _join(self, fit: Fit) -> None:
        fit.requested_seed, fit.step = self.seed, OptimizerStep(self.learn)
        fit.at("batch_begin", Order.LAST, self._set_rates)

    def _set_rates(self) -> None:
        self.learn.opt.lr = [ratio * self.rates[len(self.step_losses)] for ratio in self.ratios]

    def on_train_begin(self, **kwargs: Any) -> dict[str, bool]:
        seed_batches(current_fit())
        return {"skip_validate": True}

    def on_backward_begin(self, last_loss: Tensor, **kwargs: Any) -> None:
        self._batch_losses.append(last_loss.item())

    def on_batch_end(self, **kwargs: Any) -> dict[str, bool] | None:
        if not current_fit().has_stepped:
            return None
        loss, losses = float(np.mean(self._batch_losses)), self.step_losses
        self._batch_losses.clear()
        if math.isfinite(loss):
            losses.append(loss)
            first = np.mean(losses[:10])
            has_diverged = len(losses) > 10 and loss - first > (_DIVERGED - 1) * abs(first)
            if not has_diverged and len(losses) < len(self.rates):
                return None
        return {"stop_epoch": True, "stop_training": True}

    def on_epoch_end(self, **kwargs: Any) -> None:
        pass

    def on_train_end(self, **kwargs: Any) -> None:
        pass  # fastai's would load the weights that it had saved


def sweep_rates(
    learn: Learner,
    steps: int,
    *,
    lr: Sequence[float],
    seed: int | None,
    accumulate: int,
    clip: float | None,
    precision: Precision,
    channels_last: bool,
) -> RateSearch:
    """Train `learn` at a rate that rises with each of `steps` steps. It is of no use afterwards.

    The layer groups keep the ratios of `lr`. The other options are those of `fit_and_log`.
    """
    rates = np.geomspace(_LOWEST, _HIGHEST, steps).tolist()
    sweep = _Sweep(learn, rates, lr, seed)
    callbacks: list[Callback] = [sweep]
    if accumulate != 1:
        callbacks.append(GradientAccumulation(learn, accumulate))
    if clip is not None:
        callbacks.append(GradientNormClipping(learn, clip))
    if (precision := precision_on(learn.data.device, precision)) != "fp32":
        callbacks.append(Autocast(learn, precision))
    epochs = math.ceil(steps / math.ceil(len(learn.data.train_dl) / accumulate))
    learn.callback_fns = [partial(Recorder, silent=True)]  # the rows would say nothing
    with (
        explained_failures(learn) as sizes,
        accelerated(learn, channels_last=channels_last, compile=False),
    ):
        learn.fit(epochs, lr, callbacks=[*callbacks, sizes])
    if not sweep.step_losses:
        raise InputError("The very first loss is NaN or infinite. Check the loss and the model.")
    return RateSearch(rates[: len(sweep.step_losses)], sweep.step_losses, lr[-1])
