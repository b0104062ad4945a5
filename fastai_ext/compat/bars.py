"""Patches for fastprogress's console bars, through which fastai prints."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import wraps
from typing import Any

from fastprogress import fastprogress

from fastai_ext.compat.patch import Patch

__all__ = ["PATCHES"]


@contextmanager
def _captured(*, force_bars: bool) -> Iterator[io.StringIO]:
    """Send fastprogress's output to a buffer, as a terminal or a log file would receive it."""
    names = ("stdout", "printing", "NO_BAR", "WRITER_FN", "SAVE_PATH", "IN_NOTEBOOK")
    before, buffer = {name: getattr(fastprogress, name) for name in names}, io.StringIO()
    vars(fastprogress).update(
        stdout=buffer, NO_BAR=False, WRITER_FN=print, SAVE_PATH=None, IN_NOTEBOOK=False
    )
    if force_bars:
        fastprogress.printing = lambda: True
    try:
        with redirect_stdout(buffer):
            yield buffer
    finally:
        vars(fastprogress).update(before)


def _write_row_after_early_stop() -> None:
    epochs = fastprogress.ConsoleMasterBar(range(1))
    fastprogress.ConsoleProgressBar(range(2), parent=epochs).update(0)
    epochs.write("row")


def _glues_rows(basic_train: Any) -> bool:
    with _captured(force_bars=True) as output:
        _write_row_after_early_stop()
    return "]row" in output.getvalue()


def _clear_bar_before_rows(basic_train: Any) -> None:
    original = fastprogress.ConsoleMasterBar.write

    @wraps(original)
    def write(self: Any, *args: Any, **kwargs: Any) -> None:
        bar = getattr(self, "child", None)
        if bar is not None and bar.last_v is not None and fastprogress.printing():
            print("\r" + " " * bar.max_len, end="\r")
        original(self, *args, **kwargs)

    fastprogress.ConsoleMasterBar.write = write


def _draws_bars_in_logs(basic_train: Any) -> bool:
    if "PYCHARM_HOSTED" in os.environ:  # its console draws bars without being a terminal
        return False
    with _captured(force_bars=False) as output:
        _write_row_after_early_stop()
    return output.getvalue() != "row\n"


def _printing() -> bool:
    """Return whether bars are on, and the output is a terminal or a notebook."""
    return not fastprogress.NO_BAR and (fastprogress.IN_NOTEBOOK or sys.stdout.isatty())


def _draw_only_on_terminals(basic_train: Any) -> None:
    original = fastprogress.ConsoleProgressBar.__init__

    @wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        # The constructor prints a block character, to try the encoding.
        with redirect_stdout(sys.stdout if fastprogress.printing() else io.StringIO()):
            original(self, *args, **kwargs)

    fastprogress.printing = _printing
    fastprogress.ConsoleProgressBar.__init__ = init


PATCHES = [
    Patch(
        "glued_rows",
        "After an early stop, the row of metrics is glued to the progress bar.",
        module="fastai.basic_train",
        needed=_glues_rows,
        apply=_clear_bar_before_rows,
    ),
    Patch(
        "bars_in_logs",
        "Redirected output fills with progress bars.",
        module="fastai.basic_train",
        needed=_draws_bars_in_logs,
        apply=_draw_only_on_terminals,
    ),
]
