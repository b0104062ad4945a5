"""One pass of fastai's loop, as the pack's callbacks see it."""

import weakref
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from fastai.basic_train import Learner, LearnerCallback, Recorder
from fastai.callback import Callback, CallbackHandler
from fastai.callbacks import LRFinder

from fastai_ext.errors import InputError
from fastai_ext.loop.average import WeightAverage
from fastai_ext.loop.history import History
from fastai_ext.loop.optimizer import OptimizerStep
from fastai_ext.loop.order import Order
from fastai_ext.loop.rates import Rates
from fastai_ext.loop.writes import Writes

__all__ = ["Fit", "Hook", "Kind", "Part", "Position", "current_fit", "current_kind"]

T = TypeVar("T")
Hook = Literal[
    "train_begin",
    "train_ready",  # ours: after every `on_train_begin` and `jump_to_epoch`
    "epoch_begin",
    "batch_begin",
    "loss_begin",
    "backward_begin",
    "backward_end",
    "step_end",
    "batch_end",
    "validation_begin",  # ours: before its loader is iterated
    "epoch_end",
    "train_end",
]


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

    @classmethod
    def of_start(cls, pbar: Any, callbacks: Iterable[Callback] = ()) -> "Kind":
        """Return what is beginning. fastai doesn't say, but only training has a progress bar."""
        if pbar is None:
            return cls.VALIDATION
        is_search = any(isinstance(callback, LRFinder) for callback in callbacks)
        return cls.RATE_SEARCH if is_search else cls.FIT


class Position(NamedTuple):
    """An epoch, and the number of its training batches that are done. Both count from 0."""

    epoch: int
    batch: int


class Part(Protocol):
    """Something whose state a checkpoint keeps, as tensors and plain values."""

    def state_dict(self) -> Any:
        """Return the state. `Fit.in_epoch` tells whether an epoch's sums belong in it."""

    def load_state_dict(self, state: Any, /) -> None:
        """Restore what `state_dict` returned."""


class _Action(NamedTuple):
    order: int
    run: Callable[[], Any]
    once: bool
    owner: Callback | None


class Fit:
    """What callbacks share during one fit, rate search, validation or prediction."""

    def __init__(self, handler: CallbackHandler, kind: Kind) -> None:
        # The handler owns the fit. A cycle would keep its last batch on the GPU after it.
        self._handler = weakref.ref(handler)
        self.kind = kind
        self.recorder: Recorder | None = self.find(Recorder)
        self.parts: dict[str, Part] = {}
        self.shared_parts: dict[str, Part] = {}
        self._actions: dict[str, list[_Action]] = defaultdict(list)
        self._cleanup = ExitStack()
        self.writes = Writes()  # a checkpoint, and what must not be on the disk before it

        # The handler keeps these up to date.
        self.in_epoch = False
        self.has_stepped = False  # in this training batch, from `on_step_end` on
        self.error: BaseException | None = None  # in `on_train_end`; Ctrl-C counts
        self.acting: Callback | None = None  # whose hook or action is running

        # One callback sets each of these, and others read it.
        self.batches_per_step = 1
        self.batches_per_epoch: int | None = None  # of each rank, in place of one pass
        self.requested_seed: int | None = None
        self.step: OptimizerStep | None = None  # in place of fastai's
        self.average: WeightAverage | None = None
        self.is_distributed = False
        self.requests: set[Any] = set()  # all ranks get each one's, at `Order.RANKS` of a batch
        # `run_batch(run, model, loss_func)` calls `run(model, loss_func)`: fastai's `loss_batch`.
        self.run_batch: Callable[..., Any] | None = None
        self.hook_callers: dict[str, Callable[[Callback], None]] = {}  # in place of the handler
        # It is told of each callback that begins to act in a hook, and with None of the hook's end.
        self.observer: Callable[[str, Callback | None], None] | None = None

    @property
    def handler(self) -> CallbackHandler:
        """fastai's handler, for use within `loop` alone."""
        return self._handler()

    @property
    def state(self) -> dict[str, Any]:
        """The keywords that fastai passes to each hook."""
        return self.handler.state_dict

    @property
    def callbacks(self) -> list[Callback]:
        """Every callback, in order."""
        return list(self.handler.callbacks)

    def find(self, kind: type[T]) -> T | None:
        """Return the first callback of `kind`."""
        return next((callback for callback in self.callbacks if isinstance(callback, kind)), None)

    @property
    def learn(self) -> Learner:
        """The Learner."""
        return (self.recorder or self.find(LearnerCallback)).learn  # type: ignore[union-attr]

    @property
    def epochs(self) -> int:
        """The total number of epochs, those of earlier starts included."""
        return self.state["n_epochs"]

    @property
    def position(self) -> Position:
        """How far training has come."""
        return Position(self.state["epoch"], self.state["num_batch"])

    @property
    def is_last_batch(self) -> bool:
        """Whether this training batch is the last of its epoch."""
        return self.position.batch + 1 == len(self.learn.data.train_dl)

    @cached_property
    def history(self) -> History:
        """The table at full precision, from `Order.HEADER` on. It is kept only if asked for."""
        if self.recorder is None:
            raise InputError("This callback needs a Recorder. Put it back in learn.callback_fns.")
        history = History(self.recorder, self.state["metrics"])
        self.register("history", history, shared=True)
        self.at("epoch_begin", Order.FIRST, history.set_clock)
        self.at("epoch_end", Order.FIRST, lambda: history.pad(self.state))
        self.at("epoch_end", Order.RECORDER - 1, history.blank_next_row)
        self.at("epoch_end", Order.ROW, lambda: history.add_row(self.state))
        return history

    @cached_property
    def rates(self) -> Rates:
        """The schedule, and its factor at each step so far. They are kept only if asked for."""
        rates = Rates()
        self.register("rates", rates, shared=True)
        self.at("step_end", Order.FIRST, lambda: rates.count_step() if self.has_stepped else None)
        return rates

    def register(self, name: str, part: Part, *, shared: bool = False) -> None:
        """Have checkpoints keep `part` under `name`, for good. The first part of a name stays.

        Each rank saves its own. A `shared` part is the same on all, and only rank 0's is saved.
        A callback that has a `state_dict` is registered by itself.
        """
        (self.shared_parts if shared else self.parts).setdefault(name, part)

    def at(self, hook: Hook, order: int, action: Callable[[], Any], *, once: bool = False) -> None:
        """Call `action` at each `hook`, after the callbacks and earlier actions up to `order`."""
        entry = _Action(order, action, once, self.acting)
        insort(self._actions[hook], entry, key=lambda other: other.order)

    def take_actions(self, hook: str) -> deque[_Action]:
        """Return the actions that are due at `hook`, in order."""
        due = self._actions[hook]
        self._actions[hook] = [action for action in due if not action.once]
        return deque(due)

    def skip_all_epochs(self) -> None:
        """From `on_train_begin`, make the loop end before its first epoch."""
        self.state["pbar"].main_bar.gen = ()

    def enter(self, context: AbstractContextManager[T]) -> T:
        """Enter a context that lasts until the fit ends, however it ends."""
        return self._cleanup.enter_context(context)

    def on_end(self, action: Callable[..., Any], *args: Any) -> None:
        """Call `action(*args)` when the fit ends, however it ends."""
        self._cleanup.callback(action, *args)

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute until the fit ends."""
        self.on_end(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def end(self, error: BaseException | None) -> None:
        """Leave the fit's contexts, last first, and show each the `error` that ended it."""
        for references in (self._actions, self.parts, self.shared_parts, self.hook_callers):
            references.clear()
        self.acting = self.run_batch = self.observer = None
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
    return Kind.of_start(keywords.get("pbar", True)) if fit is None else fit.kind
