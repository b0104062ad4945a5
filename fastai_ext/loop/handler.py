"""Give each of fastai's `CallbackHandler`s a `Fit`, and call its actions among the hooks.

fastai tells a callback nothing of the others, skips `on_train_end` when a fit fails to start, and
reports Ctrl-C as success. A plain `learn.fit` makes its handler out of any callback's reach, so
the class itself is extended, and `loss_batch` with it. A fit without actions runs as it would
without this.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partialmethod, wraps
from typing import Any

from fastai import basic_train
from fastai.callback import Callback, CallbackHandler

from fastai_ext.loop.fit import Fit, Hook, Kind
from fastai_ext.loop.order import Order

__all__ = ["FitCallback", "has_hook"]


class FitCallback(Callback):
    """The base of the callbacks that use `current_fit()`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "FitCallback":
        _extend_handler()  # here, since unpickling skips `__init__` and an import alters nothing
        return super().__new__(cls)

    def _join(self, fit: Fit) -> None:
        """Add actions and register parts, before any callback's `on_train_begin`."""


def has_hook(callback: Callback, hook: str) -> bool:
    """Return whether a callback does anything of its own at `hook`."""
    method = getattr(callback, f"on_{hook}")
    return getattr(method, "__func__", method) is not getattr(Callback, f"on_{hook}")


def _attach(handler: CallbackHandler, kind: Kind) -> Fit:
    handler.fastai_ext_fit = Fit(handler, kind)
    handler.fastai_ext_earlier_error = sys.exception()  # if the fit runs in an `except` block
    return handler.fastai_ext_fit


def _fit_of(handler: CallbackHandler) -> Fit:
    if fit := getattr(handler, "fastai_ext_fit", None):
        return fit
    if "pbar" in handler.state_dict:  # it began before the first of our callbacks was made
        return _attach(handler, Kind.of_start(handler.state_dict["pbar"], handler.callbacks))
    return _attach(handler, Kind.PREDICTION)


@contextmanager
def _ending_on_error(fit: Fit) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        fit.end(error)
        raise


def _hand_over(fit: Fit, hook: str, callback: Callback | None) -> None:
    fit.acting = callback
    if fit.observer is not None:
        fit.observer(hook, callback)


def _call_actions(fit: Fit, hook: Hook) -> None:
    with fit.as_current():
        for action in fit.take_actions(hook):
            _hand_over(fit, hook, action.owner)
            action.run()


def _begin(
    handler: CallbackHandler, stock: Callable[..., None], epochs: int, pbar: Any, metrics: Any
) -> None:
    fit = _attach(handler, Kind.of_start(pbar, handler.callbacks))
    with fit.as_current(), _ending_on_error(fit):
        for callback in fit.callbacks:
            if isinstance(callback, FitCallback):
                fit.acting = callback
                callback._join(fit)
        stock(handler, epochs, pbar, metrics)
        _call_actions(fit, "train_ready")


def _end(handler: CallbackHandler, stock: Callable[..., None], exception: Any) -> None:
    fit, in_flight = _fit_of(handler), sys.exception()  # Ctrl-C too, which `exception` misses
    fit.error = None if in_flight is handler.fastai_ext_earlier_error else in_flight
    with _ending_on_error(fit):
        stock(handler, exception)
    fit.end(fit.error)


def _set_loader(handler: CallbackHandler, stock: Callable[..., None], dl: Any) -> None:
    """fastai names the training loader before an epoch, and the validation loader within it."""
    stock(handler, dl)
    if (fit := _fit_of(handler)).in_epoch:
        _call_actions(fit, "validation_begin")


def _call_hooks(
    handler: CallbackHandler, cb_name: str, call_mets: bool = True, **kwargs: Any
) -> None:
    """Call the hook `cb_name` of the metrics and the callbacks, and the fit's actions."""
    fit, state = _fit_of(handler), handler.state_dict
    actions = fit.take_actions(cb_name)

    def act_before(order: float) -> None:
        while actions and actions[0].order < order:
            action = actions.popleft()
            _hand_over(fit, cb_name, action.owner)
            action.run()

    def call(callback: Callback) -> None:
        if fit.observer is None or has_hook(callback, cb_name):
            _hand_over(fit, cb_name, callback)
        if caller := fit.hook_callers.get(cb_name):
            caller(callback)
        else:
            handler._call_and_update(callback, cb_name, **kwargs)

    if cb_name in ("epoch_begin", "epoch_end"):
        fit.in_epoch = cb_name == "epoch_begin"
    with fit.as_current():
        act_before(Order.FIRST + 1)
        if cb_name == "epoch_end":  # a rank that had no batch to validate now has the others' loss
            call_mets = call_mets or state["last_metrics"][0] is not None
        for metric in handler.metrics if call_mets else ():
            call(metric)
        for callback in handler.callbacks:
            act_before(getattr(callback, "_order", 0))  # as fastai sorts them
            call(callback)
        act_before(Order.LAST + 1)
    _hand_over(fit, cb_name, None)
    if cb_name == "backward_end":
        fit.has_stepped = not state["skip_step"]
        if fit.has_stepped and fit.step is not None:
            fit.step()
            state["skip_step"] = True


def _routed(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Send fastai's `loss_batch` through the fit's `run_batch`, if it has one."""

    @wraps(stock)
    def loss_batch(
        model: Any, xb: Any, yb: Any, loss_func: Any = None, opt: Any = None, cb_handler: Any = None
    ) -> Any:
        def run(model: Any, loss_func: Any) -> Any:
            return stock(model, xb, yb, loss_func, opt, cb_handler)

        fit = getattr(cb_handler, "fastai_ext_fit", None)
        if fit and fit.run_batch:
            return fit.run_batch(run, model, loss_func)
        return run(model, loss_func)

    return loss_batch


@cache
def _extend_handler() -> None:
    basic_train.loss_batch = _routed(basic_train.loss_batch)
    CallbackHandler.on_train_begin = partialmethod(_begin, CallbackHandler.on_train_begin)
    CallbackHandler.on_train_end = partialmethod(_end, CallbackHandler.on_train_end)
    CallbackHandler.set_dl = partialmethod(_set_loader, CallbackHandler.set_dl)
    CallbackHandler.__call__ = _call_hooks
