"""The moments of a fit for which fastai has no hook."""

from enum import Enum, auto

__all__ = ["AFTER_HOOK", "AFTER_RECORDER", "BEFORE_HOOK", "Event"]


class Event(Enum):
    """What `Fit.on` subscribes to, in the order in which they happen."""

    COLUMNS_KNOWN = auto()  # the table has its header, and plain callbacks haven't begun
    EPOCH_STARTING = auto()
    EPOCH_STARTED = auto()
    BATCH_REQUESTED = auto()  # from here the loop waits for the loader
    BATCH_LOADED = auto()
    BATCH_STARTED = auto()
    GRADIENTS_READY = auto()
    BATCH_FINISHED = auto()
    VALIDATION_STARTING = auto()  # before its loader is iterated
    VALIDATION_FINISHED = auto()
    EPOCH_FINISHING = auto()  # before `metrics=` report their values
    ROW_RECORDED = auto()
    EPOCH_FINISHED = auto()
    FAILED = auto()  # before any `on_train_end`; the exception is `Fit.error`


# The events that come before every callback's hook of this name, and after every one.
BEFORE_HOOK = {
    "epoch_begin": [Event.EPOCH_STARTING],
    "batch_begin": [Event.BATCH_LOADED],
    "epoch_end": [Event.EPOCH_FINISHING],
}
AFTER_HOOK = {
    "epoch_begin": [Event.EPOCH_STARTED, Event.BATCH_REQUESTED],
    "batch_begin": [Event.BATCH_STARTED],
    "backward_end": [Event.GRADIENTS_READY],
    "batch_end": [Event.BATCH_FINISHED, Event.BATCH_REQUESTED],
    "epoch_end": [Event.EPOCH_FINISHED],
}
AFTER_RECORDER = {"train_begin": [Event.COLUMNS_KNOWN], "epoch_end": [Event.ROW_RECORDED]}
