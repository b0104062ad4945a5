"""End a run promptly on SIGTERM or Ctrl-C, and say how to go on."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import NoReturn

from fastai_ext.base.distributed import group_rank, group_size, leads_group
from fastai_ext.loop.history import say

__all__ = ["Termination", "explained_interruption"]

_GRACE_SECONDS = 10
# torchrun passes on a signal that a scheduler has sent to the ranks too. That is no second one.
_ECHO_SECONDS = 1
_watched = threading.Event()


class _Terminated(SystemExit):
    """SIGTERM, as an exception that unwinds the fit."""


class Termination:
    """Handles SIGTERM. While the fit `can_wait`, the first one gives it some seconds to save."""

    def __init__(self) -> None:
        self.can_wait = self.is_requested = False
        self._echoes_until = 0.0
        self._timer: threading.Timer | None = None

    def handle(self, number: int, frame: object) -> None:
        """Note a first signal, and end the fit at a second."""
        if os.name == "posix":  # the workers often get it too, and torch would blame their death
            signal.signal(signal.SIGCHLD, lambda number, frame: None)
        if time.monotonic() < self._echoes_until:
            return
        if self.is_requested or not self.can_wait:
            self.end()
        self.is_requested = True
        if group_size() > 1:
            self._echoes_until = time.monotonic() + _ECHO_SECONDS
        second_signal = (threading.get_ident(), signal.SIGTERM)
        self._timer = threading.Timer(_GRACE_SECONDS, signal.pthread_kill, second_signal)
        self._timer.start()

    def cancel_timer(self) -> None:
        """Keep the deadline from interrupting a fit that is ending anyway."""
        if self._timer is not None:
            self._timer.cancel()

    def end(self) -> NoReturn:
        """Unwind the fit, and exit with the status that SIGTERM gives."""
        self.cancel_timer()
        raise _Terminated(128 + signal.SIGTERM)


@cache
def _keep_children_from_reporting() -> None:
    """Without this, a signal to a forked child would pass for one to this process."""
    os.register_at_fork(after_in_child=lambda: _watched.is_set() and signal.set_wakeup_fd(-1))


def _outlasts_deadline(reader: socket.socket, numbers: set[int]) -> int | None:
    """Return the signal whose time has run out, or None once the other end is shut."""
    first, since, deadline = None, 0.0, 0.0
    with suppress(TimeoutError):
        while received := reader.recv(1):
            now = time.monotonic()
            if received[0] in numbers and first is None:
                first, since, deadline = received[0], now, now + _GRACE_SECONDS
            elif received[0] in numbers and now > since + _ECHO_SECONDS:
                deadline = min(deadline, now + 1)
            if first is not None:
                reader.settimeout(max(deadline - now, 0.001))
        return None
    return first


@contextmanager
def _deadline_after(numbers: set[int], message: Callable[[], str]) -> Iterator[None]:
    """Exit with `message()` unless the block ends soon after one of these signals.

    Python runs a handler only between its own instructions, so never while a rank waits in a
    collective. The wake-up socket is written at once, and a thread can read that.
    """
    reader, writer = socket.socketpair()
    reader.settimeout(None)
    writer.setblocking(False)

    def watch() -> None:
        if number := _outlasts_deadline(reader, numbers):
            say(message(), interrupts=True)
            os._exit(128 + number)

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
        with reader, writer:
            writer.shutdown(socket.SHUT_WR)  # workers may hold copies, so closing wouldn't do
            watcher.join()


@contextmanager
def explained_interruption(advice: Callable[[], str]) -> Iterator[Termination]:
    """Print `advice()` if the block is interrupted. A handler of the user's own is kept."""

    def stuck() -> str:
        return (
            f"Rank {group_rank()} was told to end, and its step took too long, or another rank "
            f"doesn't answer. End the others too. {advice()}"
        )

    termination = Termination()
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, termination.handle)
                undo.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
                undo.callback(termination.cancel_timer)
            if group_size() > 1 and os.name == "posix":
                ending = (termination.handle, signal.default_int_handler)
                numbers = (signal.SIGTERM, signal.SIGINT)
                fatal = {int(number) for number in numbers if signal.getsignal(number) in ending}
                undo.enter_context(_deadline_after(fatal, stuck))
        try:
            yield termination
            termination.can_wait = False
            if termination.is_requested:  # in the last epoch's last moments
                termination.end()
        except (KeyboardInterrupt, _Terminated):
            if leads_group():
                say(f"Interrupted. {advice()}", interrupts=True)
            raise
