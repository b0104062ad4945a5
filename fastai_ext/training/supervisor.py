"""What `fit_and_log` adds to every fit, beside the public callbacks."""

from typing import Any

from fastai.basic_train import Learner

from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Fit, current_fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.loop.seeding import seed_batches
from fastai_ext.loop.state_ids import stateless
from fastai_ext.loop.step import take_over_step
from fastai_ext.training.failures import BatchSizes

__all__ = ["Supervisor"]


@stateless
class Supervisor(FitCallback):
    """Seed the batches, step the optimizer, and note each batch's sizes for error messages."""

    _order = Order.SUPERVISOR

    def __init__(self, learn: Learner, seed: int | None, sizes: BatchSizes) -> None:
        self.learn, self.seed, self.sizes = learn, seed, sizes

    def _join(self, fit: Fit) -> None:
        fit.requested_seed = None if self.seed is None else int(self.seed)
        fit.on(Event.BATCH_LOADED, lambda: self.sizes.note(fit.batch))

    def on_train_begin(self, **kwargs: Any) -> None:
        seed_batches(current_fit(), self.learn)
        take_over_step(current_fit(), self.learn)
