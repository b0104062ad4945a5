"""Suspend fastai's own distribution and mixed precision for one fit, which brings its own."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from fastai.basic_train import Learner
from fastai.callback import Callback
from fastai.callbacks import MixedPrecision
from fastai.torch_core import batch_to_half, model2half

__all__ = ["stock_callbacks_suspended"]


@contextmanager
def _in_float32(learn: Learner) -> Iterator[None]:
    learn.data.remove_tfm(batch_to_half)
    learn.model.float()
    if wrapper := vars(learn).get("opt"):
        own = set(learn.model.parameters())
        if all(own.issuperset(group["params"]) for group in wrapper.opt.param_groups):
            wrapper.opt.state.clear()  # it may be in half precision
        else:  # an earlier fit left it stepping fastai's copies of the weights
            learn.opt = wrapper.new(learn.layer_groups)
    try:
        yield
    finally:
        learn.data.add_tfm(batch_to_half)
        model2half(learn.model)


@contextmanager
def stock_callbacks_suspended(
    learn: Learner, own: list[Callback]
) -> Iterator[MixedPrecision | None]:
    """Suspend `to_distributed` and `to_fp16`, and yield the latter's callback.

    Afterwards the Learner keeps no reference to the callbacks that are in `own` by then.
    """
    stock = sys.modules.get("fastai.distributed")
    distributing = (stock.DistributedTrainer, stock.DistributedRecorder) if stock else ()
    suspended = (MixedPrecision, *distributing)
    attributes, callbacks, loss_func = dict(vars(learn)), learn.callbacks, learn.loss_func
    fp16 = next((callback for callback in callbacks if isinstance(callback, MixedPrecision)), None)
    learn.callbacks = [callback for callback in callbacks if not isinstance(callback, suspended)]
    try:
        with _in_float32(learn) if fp16 else nullcontext():
            yield fp16
    except BaseException:
        learn.loss_func = loss_func  # a fit that is refused as it starts would keep mixup's
        raise
    finally:
        learn.callbacks = callbacks
        for name, value in list(vars(learn).items()):  # a LearnerCallback sets itself as one
            if any(value is callback for callback in own):
                delattr(learn, name)
                if name in attributes:
                    setattr(learn, name, attributes[name])
