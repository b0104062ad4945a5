"""One pass of fastai's loop, as the pack's callbacks see it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

from fastai.basic_train import Recorder
from fastai.callback import Callback, CallbackHandler
from fastai.callbacks import LRFinder
from torch.amp import GradScaler

from fastai_ext.checkpoints.lengthening import Lengthening
from fastai_ext.checkpoints.table import distinct_columns
from fastai_ext.errors import InputError
from fastai_ext.loop.average import WeightAverage
from fastai_ext.loop.events import Event
from fastai_ext.loop.history import History

__all__ = ["Batch", "Fit", "Kind", "Position", "Request", "current_fit", "current_kind"]

T = TypeVar("T")


class Kind(Enum):
    """Why fastai is calling the callbacks."""

    FIT = auto()
    RATE_SEARCH = auto()  # `lr_find`
    VALIDATION = auto()  # `learn.validate`, which begins its training and never ends it
    PREDICTION = auto()  # `get_preds` and `predict`, which pass batches outside any epoch

    @property
    def trains(self) -> bool:
        """Whether the optimizer steps."""
        return self in (Kind.FIT, Kind.RATE_SEARCH)


class Request(Enum):
    """What one rank may want after a step, and all must then do."""

    SAVE = auto()
    END = auto()


class Position(NamedTuple):
    """An epoch, and the number of its training batches that are done. Both count from 0."""

    epoch: int
    batch: int


class Batch(NamedTuple):
    """The batch that the loop is working on."""

    input: Any
    target: Any
    train: bool


class Accumulation(Protocol):
    """Whatever decides how many batches make an optimizer step."""

    n_batches: int


class Scheduler(Protocol):
    """Whatever sets the learning rates."""

    schedule: Callable[[int, int], float]

    def begin_at(self, peaks: Sequence[float]) -> None:
        """Take these as the rates that the fit was given."""


class Fit:
    """What callbacks share during one fit, rate search, validation or prediction.

    Callbacks don't look for each other. One declares a fact here, and another reads it.
    """

    def __init__(self, handler: CallbackHandler, kind: Kind) -> None:
        # The handler owns the fit. A cycle would keep its last batch on the GPU after it.
        self._handler = weakref.ref(handler)
        self.kind = kind
        self.recorder: Recorder | None = self.find(Recorder)
        self.in_epoch = self.in_validation = False
        self.error: BaseException | None = None

        self.accumulation: Accumulation | None = None
        self.scheduler: Scheduler | None = None
        self.lengthening: Lengthening | None = None
        self.rate_factor = 1.0  # the schedule's, in this batch
        self.rate_factors: list[float] = []  # at each step so far, where a run is saved
        self.patience_from = 0  # the first epoch that counts for early stopping
        self.has_default_rates = False  # so a run that goes on keeps its own
        self.is_data_checked = False  # against the run's, by more than a few samples
        self.requested_seed: int | None = None
        self.seed: int | None = None  # None unless the batches are seeded
        self.scaler: GradScaler | None = None
        self.average: WeightAverage | None = None
        self.steps_optimizer = False  # in place of fastai
        self.took_own_step = False  # in this batch
        self.is_distributed = False
        self.has_empty_shard = False  # so this rank skips a validation that the others do
        self.requests: set[Request] = set()  # of all ranks, from `Event.BATCH_FINISHED` on
        self.checkpointed_runs: set[str] = set()

        self._subscribers: dict[Event, list[Callable[[], None]]] = defaultdict(list)
        self._cleanup = ExitStack()

    @property
    def handler(self) -> CallbackHandler:
        """fastai's handler, for use within `loop` alone."""
        return self._handler()

    @property
    def callbacks(self) -> list[Callback]:
        """Every callback, in order."""
        return list(self.handler.callbacks)

    def find(self, kind: type[T]) -> T | None:
        """Return the first of fastai's own callbacks of `kind`, which can't declare themselves."""
        return next((callback for callback in self.callbacks if isinstance(callback, kind)), None)

    @property
    def epochs(self) -> int:
        """The total number of epochs, those of earlier starts included."""
        return self.handler.state_dict["n_epochs"]

    @property
    def position(self) -> Position:
        """How far training has come."""
        return Position(self.handler.state_dict["epoch"], self.handler.state_dict["num_batch"])

    @property
    def iteration(self) -> int:
        """The number of training batches that are done, in all epochs."""
        return self.handler.state_dict["iteration"]

    @property
    def batch(self) -> Batch:
        """The current batch."""
        state = self.handler.state_dict
        return Batch(state["last_input"], state["last_target"], state["train"])

    @property
    def has_stepped(self) -> bool:
        """Whether this training batch has stepped the optimizer, from `on_step_end` on."""
        return self.took_own_step or not self.handler.state_dict["skip_step"]

    @property
    def keeps_gradients(self) -> bool:
        """Whether a callback carries this batch's gradients over to the next."""
        return bool(self.handler.state_dict["skip_zero"])

    @property
    def is_stopping(self) -> bool:
        """Whether a callback has asked to end the epoch or the fit."""
        state = self.handler.state_dict
        return bool(state["stop_epoch"] or state["stop_training"])

    @property
    def skips_validation(self) -> bool:
        """Whether a callback has called off this epoch's validation."""
        return bool(self.handler.state_dict["skip_validate"]) and not self.has_empty_shard

    @property
    def batches_per_step(self) -> int:
        """The number of batches in one optimizer step."""
        return 1 if self.accumulation is None else self.accumulation.n_batches

    def steps_per_epoch(self, loader: Sized) -> int:
        """Return the number of optimizer steps in an epoch over `loader`."""
        return math.ceil(len(loader) / self.batches_per_step)

    @property
    def columns(self) -> list[str]:
        """The table's header, from `Event.COLUMNS_KNOWN` on. It always ends with "time"."""
        if self.recorder is None:
            raise InputError("This callback needs a Recorder. Put it back in learn.callback_fns.")
        names = self.recorder.names[: -1 if self.recorder.add_time else None]
        return distinct_columns([*names, "time"])

    @cached_property
    def history(self) -> History:
        """The table at full precision. It is kept only once a callback has asked for it."""
        history = History(self.columns, self.recorder, self.handler.state_dict["metrics"])
        self.on(Event.EPOCH_STARTING, history.start_clock)
        self.on(Event.EPOCH_FINISHING, lambda: history.pad(self.handler.state_dict))
        self.on(Event.ROW_RECORDED, lambda: history.add_row(self.handler.state_dict))
        return history

    @property
    def smoother_state(self) -> dict[str, Any]:
        """The state of the running mean behind `train_loss`."""
        return dict(vars(self.handler.smoothener))

    def restore(self, iteration: int, smoother_state: Mapping[str, Any]) -> None:
        """Continue an earlier start's count of batches, and its `train_loss`."""
        self.handler.state_dict["iteration"] = iteration
        vars(self.handler.smoothener).update(smoother_state)

    def resume_epoch(self, batch: int) -> None:
        """From `on_epoch_begin`, count so many of the epoch's batches as done."""
        self.handler.state_dict.update(num_batch=batch, smooth_loss=self.handler.smoothener.smooth)
        self.emit(Event.EPOCH_RESUMED)

    def stop_epoch(self) -> None:
        """Leave the loop over the training or validation batches, after this one."""
        self.handler.state_dict["stop_epoch"] = True

    def skip_all_epochs(self) -> None:
        """From `on_train_begin`, make the loop end before its first epoch."""
        self.handler.state_dict["pbar"].main_bar.gen = ()

    def on(self, event: Event, action: Callable[[], None]) -> None:
        """Call `action` at every `event`, after those that subscribed before it."""
        self._subscribers[event].append(action)

    def emit(self, event: Event) -> None:
        """Call the subscribers of `event`."""
        for action in self._subscribers[event]:
            action()

    def enter(self, context: AbstractContextManager[T]) -> T:
        """Enter a context that lasts until the fit ends, however it ends."""
        return self._cleanup.enter_context(context)

    def on_end(self, action: Callable[[], Any]) -> None:
        """Call `action` when the fit ends, however it ends."""
        self._cleanup.callback(action)

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute until the fit ends."""
        self._cleanup.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def end(self, error: BaseException | None) -> None:
        """Leave the fit's contexts, last first, and show each the `error` that ended it."""
        self._subscribers.clear()
        self.error = None  # its traceback holds the batch
        self._cleanup.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Make `current_fit()` return this one."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @staticmethod
    def kind_of_start(pbar: Any, callbacks: Iterable[Callback]) -> Kind:
        """Return what is beginning. fastai doesn't say, but only training has a progress bar."""
        if pbar is None:
            return Kind.VALIDATION
        is_search = any(isinstance(callback, LRFinder) for callback in callbacks)
        return Kind.RATE_SEARCH if is_search else Kind.FIT


# Not a keyword of the hooks: users' subclasses and wrappers don't always pass those on.
_current: ContextVar[Fit | None] = ContextVar("current_fit", default=None)


def current_fit() -> Fit:
    """Return the fit that is calling the hooks."""
    if (fit := _current.get()) is None:
        raise InputError(
            "This callback needs fastai's loop. Create it before the fit begins, and pass it to "
            "learn.fit or fit_and_log."
        )
    return fit


def current_kind(keywords: Mapping[str, Any]) -> Kind:
    """Return the current fit's kind, or for a hook that is called by hand, go by its `keywords`."""
    fit = _current.get()
    return Fit.kind_of_start(keywords.get("pbar", True), ()) if fit is None else fit.kind
