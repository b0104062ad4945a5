"""When each callback runs. A plain callback is at 0."""

from enum import IntEnum

__all__ = ["Order"]


class Order(IntEnum):
    """The `_order` of every callback in the pack, and of the actions that come among them."""

    FIRST = -(10**9)  # before `metrics=` too
    PROCESSES = -100  # moves and wraps the model, before anything holds on to it
    SUPERVISOR = -90  # replaces the loaders, before a schedule counts their batches
    UNLABELLED = -88  # completes the batch, before anything weighs or keeps it
    GUARD = -85
    ACCUMULATION = -80  # decides whether this batch steps, before gradients are unscaled
    PRECISION = -70  # unscales gradients, before anything clips them
    AVERAGE = -60
    SCHEDULE = -30  # sets the rate, before the Recorder notes it
    COUNTS = -25  # sums over ranks, before a column reads the counts
    COLUMNS = -15  # after fastai's own column callbacks at -20, and before the Recorder prints
    RECORDER = -10
    HEADER = -9  # once the Recorder has the columns, and before plain callbacks begin
    ROW = -5
    STOPPING = 100
    TARGET = 900  # after the callbacks that expect the plain input
    RANKS = 10_100  # after everything that may ask to stop
    CHECKPOINT = 10_200
    LOG = 10_300  # only what the checkpoint has committed is logged
    PROFILE = 10_400  # times the loader that the other callbacks have left in place
    LAST = 10**9
