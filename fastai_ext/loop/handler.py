"""Give each of fastai's `CallbackHandler`s a `Fit`, and emit its events round the hooks.

fastai tells a callback nothing of the others, skips `on_train_end` when a fit fails to start, and
reports Ctrl-C as success. A plain `learn.fit` makes its handler out of any callback's reach, so
the class itself is extended. A fit in which nothing subscribes runs as it would without this.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple

from fastai.callback import Callback, CallbackHandler

from fastai_ext.loop.events import AFTER_ORDER, BEFORE_HOOK, Event
from fastai_ext.loop.fit import Fit, Kind

__all__ = ["FitCallback"]

_ATTRIBUTE = "fastai_ext_fit"


class FitCallback(Callback):
    """The base of the callbacks that use `current_fit()`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "FitCallback":
        _extend_handler()  # here, since unpickling skips `__init__` and an import alters nothing
        return super().__new__(cls)

    def _join(self, fit: Fit) -> None:
        """Declare facts and subscribe to events, before any callback's `on_train_begin`."""


class _Attached(NamedTuple):
    fit: Fit
    earlier_error: BaseException | None  # the one being handled, if the fit is in an `except`


def _attach(handler: CallbackHandler, kind: Kind) -> Fit:
    fit = Fit(handler, kind)
    vars(handler)[_ATTRIBUTE] = _Attached(fit, sys.exception())
    return fit


def _attached(handler: CallbackHandler) -> _Attached:
    if _ATTRIBUTE not in vars(handler):
        state = handler.state_dict
        if "pbar" in state:  # it began before the first of our callbacks was made
            _attach(handler, Fit.kind_of_start(state["pbar"], handler.callbacks))
        else:
            _attach(handler, Kind.PREDICTION)
    return vars(handler)[_ATTRIBUTE]


@contextmanager
def _ending_on_error(fit: Fit) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        fit.end(error)
        raise


def _begin(
    stock: Callable[..., None], handler: CallbackHandler, epochs: int, pbar: Any, metrics: Any
) -> None:
    fit = _attach(handler, Fit.kind_of_start(pbar, handler.callbacks))
    with fit.as_current(), _ending_on_error(fit):
        for callback in fit.callbacks:
            if isinstance(callback, FitCallback):
                callback._join(fit)
        stock(handler, epochs, pbar, metrics)


def _end(stock: Callable[..., None], handler: CallbackHandler, exception: Any) -> None:
    fit, earlier_error = _attached(handler)
    in_flight = sys.exception()  # Ctrl-C too, for which `exception` is False
    with _ending_on_error(fit):
        if isinstance(exception, Exception):
            fit.error = exception
            fit.emit(Event.FAILED)
        elif in_flight is earlier_error:
            fit.emit(Event.COMPLETED)
        stock(handler, exception)
    fit.end(None if in_flight is earlier_error else in_flight)


def _set_loader(stock: Callable[..., None], handler: CallbackHandler, dl: Any) -> None:
    """fastai names the training loader before an epoch, and the validation loader within it."""
    stock(handler, dl)
    if (fit := _attached(handler).fit).in_epoch:
        fit.in_validation = True
        with fit.as_current():
            fit.emit(Event.VALIDATION_STARTING)


def _call_hooks(
    handler: CallbackHandler, cb_name: str, call_mets: bool = True, **kwargs: Any
) -> None:
    """Call the hook `cb_name` of the metrics and the callbacks, with the events round it."""
    fit = _attached(handler).fit
    with fit.as_current():
        if cb_name in ("epoch_begin", "epoch_end"):
            fit.in_epoch = cb_name == "epoch_begin"
            if fit.in_validation:
                fit.in_validation = False
                fit.emit(Event.VALIDATION_FINISHED)
        if cb_name in BEFORE_HOOK:
            fit.emit(BEFORE_HOOK[cb_name])
        if cb_name == "epoch_end":  # a rank that had no batch to validate now has the others' loss
            call_mets = call_mets or handler.state_dict["last_metrics"][0] is not None
        for metric in handler.metrics if call_mets else ():
            handler._call_and_update(metric, cb_name, **kwargs)
        waiting = deque(AFTER_ORDER.get(cb_name, ()))
        for callback in handler.callbacks:
            while waiting and waiting[0][0] < getattr(callback, "_order", 0):  # as fastai sorts
                fit.emit(waiting.popleft()[1])
            handler._call_and_update(callback, cb_name, **kwargs)
        for _, event in waiting:
            fit.emit(event)
        if cb_name == "step_end" and fit.has_stepped:
            fit.emit(Event.STEP_TAKEN)


def _wrap(name: str, wrapper: Callable[..., None]) -> None:
    stock = getattr(CallbackHandler, name)

    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> None:
        wrapper(stock, *args, **kwargs)

    setattr(CallbackHandler, name, method)


@cache
def _extend_handler() -> None:
    _wrap("on_train_begin", _begin)
    _wrap("on_train_end", _end)
    _wrap("set_dl", _set_loader)
    CallbackHandler.__call__ = _call_hooks
