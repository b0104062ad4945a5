"""Reach the fit that is calling a callback.

fastai tells a callback nothing of the others, skips `on_train_end` when a fit fails to start, and
reports Ctrl-C as success. Its `CallbackHandler` is the way round all three.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from fastai.basic_train import LearnerCallback
from fastai.callback import Callback, CallbackHandler
from fastai.callbacks import LRFinder, MixedPrecision

from fastai_ext.errors import InputError

__all__ = ["RunningFit", "is_fit", "is_prediction", "is_saved_fit", "refuse_to_fp16"]

T = TypeVar("T")


def is_fit(state: dict[str, Any]) -> bool:
    """Tell a fit from `learn.validate`, which has no progress bar and never ends its training."""
    return state.get("pbar", True) is not None


def is_prediction(state: dict[str, Any]) -> bool:
    """Recognise `get_preds` and `predict`, which pass batches to callbacks outside any epoch."""
    return "skip_validate" in state and "n_epochs" not in state


def is_saved_fit(state: dict[str, Any]) -> bool:
    """Tell a fit that leaves files from `validate` and `lr_find`."""
    return is_fit(state) and RunningFit.current().find(LRFinder) is None


def refuse_to_fp16(callback: LearnerCallback) -> None:
    """Refuse `learn.to_fp16()`, whose own copies of weights and gradients `callback` can't see."""
    if any(isinstance(it, MixedPrecision) for it in callback.learn.callbacks):
        raise InputError(
            f"{type(callback).__name__} doesn't work with learn.to_fp16(). Call learn.to_fp32(), "
            "and add Autocast(learn, 'fp16') or train through fit_and_log."
        )


class RunningFit:
    """The callbacks of one fit, and the changes to undo when it ends."""

    def __init__(self, handler: CallbackHandler) -> None:
        self.handler, self._undo = handler, ExitStack()
        self._handled_outside = sys.exception()
        call, end = handler._call_and_update, handler.on_train_end

        def call_and_update(callback: Callback, event: str, **state: Any) -> None:
            if event != "train_begin":
                return call(callback, event, **state)
            with self.ending_on_error():
                return call(callback, event, **state)

        def on_train_end(exception: Any) -> None:
            in_flight = sys.exception()
            with self.ending_on_error():
                end(exception)
            self._end(None if in_flight is self._handled_outside else in_flight)

        handler._call_and_update, handler.on_train_end = call_and_update, on_train_end

    @classmethod
    def current(cls) -> "RunningFit":
        """Return the fit whose handler is calling, directly or not."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code is CallbackHandler._call_and_update.__code__:
                handler = frame.f_locals["self"]
                if "running_fit" not in vars(handler):
                    handler.running_fit = cls(handler)
                return handler.running_fit
            frame = frame.f_back
        raise InputError("This callback needs fastai's loop. Pass it to learn.fit or fit_and_log.")

    def find(self, kind: type[T]) -> T | None:
        """Return the first callback of `kind`."""
        return next((it for it in self.handler.callbacks if isinstance(it, kind)), None)

    def add(self, callback: T) -> T:
        """Add a callback from within `on_train_begin`, and begin its training."""
        # A new list, because the handler is in the middle of the old one.
        callbacks = [*self.handler.callbacks, callback]
        self.handler.callbacks = sorted(callbacks, key=lambda it: getattr(it, "_order", 0))
        self.handler._call_and_update(callback, "train_begin")
        return callback

    def enter(self, change: AbstractContextManager[T]) -> T:
        """Enter a context that lasts until the fit ends, however it ends."""
        with self.ending_on_error():
            return self._undo.enter_context(change)

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute until the fit ends."""
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """End the fit's contexts if the block raises."""
        try:
            yield
        except BaseException as error:
            self._end(error)
            raise

    def _end(self, error: BaseException | None) -> None:
        self._undo.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]
