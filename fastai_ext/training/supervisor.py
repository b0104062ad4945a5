"""What `fit_and_log` adds to every fit, beside the public callbacks."""

from typing import Any

from fastai.basic_train import Learner

from fastai_ext.callbacks.checkpointer import Checkpointer
from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Fit, Kind, current_fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.loop.seeding import seed_batches
from fastai_ext.loop.state_ids import stateless
from fastai_ext.loop.step import take_over_step
from fastai_ext.training.failures import BatchSizes

__all__ = ["Supervisor"]


@stateless
class Supervisor(FitCallback):
    """Load weights early, seed the batches, step the optimizer, and note sizes for errors."""

    _order = Order.SUPERVISOR

    def __init__(
        self,
        learn: Learner,
        checkpointer: Checkpointer,
        seed: int | None,
        sizes: BatchSizes,
        *,
        has_default_rates: bool,
    ) -> None:
        self.learn, self.checkpointer, self.seed, self.sizes = learn, checkpointer, seed, sizes
        self.has_default_rates = has_default_rates

    def _join(self, fit: Fit) -> None:
        fit.requested_seed = None if self.seed is None else int(self.seed)
        fit.has_default_rates = self.has_default_rates
        if fit.kind is Kind.FIT:  # before other callbacks open files or copy the model
            fit.on(Event.COLUMNS_KNOWN, self.checkpointer.prepare)
        fit.on(Event.BATCH_LOADED, lambda: self.sizes.note(fit.batch))

    def on_train_begin(self, **kwargs: Any) -> None:
        seed_batches(current_fit(), self.learn)
        take_over_step(current_fit(), self.learn)
