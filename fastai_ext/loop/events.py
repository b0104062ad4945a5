"""The moments of a fit for which fastai has no hook."""

from enum import Enum, auto
from math import inf

from fastai_ext.loop.order import Order

__all__ = ["AFTER_ORDER", "BEFORE_HOOK", "Event"]


class Event(Enum):
    """What `Fit.on` subscribes to, in the order in which they happen."""

    COLUMNS_KNOWN = auto()  # the table has its header, and plain callbacks haven't begun
    EPOCH_STARTING = auto()
    EPOCH_RESUMED = auto()  # only if some of its batches were done by an earlier start
    EPOCH_STARTED = auto()
    BATCH_REQUESTED = auto()  # from here the loop waits for the loader
    BATCH_LOADED = auto()
    BATCH_STARTED = auto()
    GRADIENTS_READY = auto()
    STEP_TAKEN = auto()  # after every `on_step_end`, if this batch stepped the optimizer
    BATCH_FINISHED = auto()
    VALIDATION_STARTING = auto()  # before its loader is iterated
    VALIDATION_FINISHED = auto()
    EPOCH_FINISHING = auto()  # before `metrics=` report their values
    ROW_RECORDED = auto()
    EPOCH_FINISHED = auto()  # before it is saved and logged
    COMPLETED = auto()  # before any `on_train_end`, after neither an error nor Ctrl-C
    FAILED = auto()  # before any `on_train_end`; the exception is `Fit.error`


# The events that come before any metric's or callback's hook of this name.
BEFORE_HOOK = {
    "epoch_begin": Event.EPOCH_STARTING,
    "batch_begin": Event.BATCH_LOADED,
    "epoch_end": Event.EPOCH_FINISHING,
}
# Those that come once the callbacks up to an `_order` have run it.
AFTER_ORDER: dict[str, list[tuple[float, Event]]] = {
    "train_begin": [(Order.HEADER, Event.COLUMNS_KNOWN)],
    "epoch_begin": [(inf, Event.EPOCH_STARTED), (inf, Event.BATCH_REQUESTED)],
    "batch_begin": [(inf, Event.BATCH_STARTED)],
    "backward_end": [(Order.STEP, Event.GRADIENTS_READY)],
    "batch_end": [(Order.RANKS, Event.BATCH_FINISHED), (inf, Event.BATCH_REQUESTED)],
    "epoch_end": [(Order.ROW, Event.ROW_RECORDED), (Order.RANKS, Event.EPOCH_FINISHED)],
}
