"""End a run promptly on SIGTERM or Ctrl-C, and say how to go on."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from fastai_ext.distributed import is_main_process

__all__ = ["explained_interruption"]


class _Terminated(SystemExit):
    """SIGTERM, as an exception that unwinds the fit."""


def _terminate(number: int, frame: object) -> NoReturn:
    raise _Terminated(128 + number)


@contextmanager
def explained_interruption(advice: Callable[[], str]) -> Iterator[None]:
    """Print `advice()` if the block is interrupted. A SIGTERM handler of the user's own is kept."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    handles = on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if handles:
        signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    except (KeyboardInterrupt, _Terminated):
        if is_main_process():
            print(f"\nInterrupted. {advice()}", file=sys.stderr, flush=True)
        raise
    finally:
        if handles:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
