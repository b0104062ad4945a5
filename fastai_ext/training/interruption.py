"""End a run promptly on SIGTERM or Ctrl-C, and say how to go on."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NoReturn

from fastai_ext.distributed import get_rank, get_world_size, is_main_process

__all__ = ["explained_interruption"]

_GRACE_SECONDS = 10
_watched = threading.Event()


class _Terminated(SystemExit):
    """SIGTERM, as an exception that unwinds the fit."""


def _terminate(number: int, frame: object) -> NoReturn:
    if os.name == "posix":  # the workers often get it too, and torch would blame their death
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
    raise _Terminated(128 + number)


@cache
def _keep_children_from_reporting() -> None:
    """Without this, a signal to a forked child would pass for one to this process."""
    os.register_at_fork(after_in_child=lambda: _watched.is_set() and signal.set_wakeup_fd(-1))


@contextmanager
def _deadline_after(numbers: set[int], message: Callable[[], str]) -> Iterator[None]:
    """Exit with `message()` unless the block ends soon after one of these signals.

    Python runs a handler only between its own instructions, so never while a rank waits in a
    collective. The wake-up socket is written at once, and a thread can read that.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    ended = threading.Event()

    def watch() -> None:
        while received := reader.recv(1):
            if received[0] in numbers and not ended.wait(_GRACE_SECONDS):
                print(message(), file=sys.stderr, flush=True)
                os._exit(128 + received[0])

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    _keep_children_from_reporting()
    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    _watched.set()
    try:
        yield
    finally:
        _watched.clear()
        signal.set_wakeup_fd(before)
        ended.set()
        with reader, writer:
            writer.shutdown(socket.SHUT_WR)  # workers may hold copies, so closing wouldn't do
            watcher.join()


@contextmanager
def explained_interruption(advice: Callable[[], str]) -> Iterator[None]:
    """Print `advice()` if the block is interrupted. A handler of the user's own is kept."""

    def stuck() -> str:
        return (
            f"\nRank {get_rank()} was told to end while it waited for another rank, which doesn't "
            f"answer. End that one too. {advice()}"
        )

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, _terminate)
                undo.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
            if get_world_size() > 1 and os.name == "posix":
                ending = (_terminate, signal.default_int_handler)
                numbers = (signal.SIGTERM, signal.SIGINT)
                fatal = {int(number) for number in numbers if signal.getsignal(number) in ending}
                undo.enter_context(_deadline_after(fatal, stuck))
        try:
            yield
        except (KeyboardInterrupt, _Terminated):
            if is_main_process():
                print(f"\nInterrupted. {advice()}", file=sys.stderr, flush=True)
            raise
