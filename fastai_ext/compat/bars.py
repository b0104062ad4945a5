"""Patches for fastprogress's console bars, through which fastai prints."""

import io
import os
import sys
from contextlib import redirect_stdout
from typing import Any

from fastprogress import fastprogress

from fastai_ext.compat.patch import patch, wrap


def _row_after_early_stop(**settings: Any) -> str:
    """Return what fastprogress then writes to a log file, with these of its globals changed."""
    output = io.StringIO()
    settings.update(stdout=output, NO_BAR=False, WRITER_FN=print, SAVE_PATH=None, IN_NOTEBOOK=False)
    before = {name: getattr(fastprogress, name) for name in settings}
    vars(fastprogress).update(settings)
    try:
        with redirect_stdout(output):
            epochs = fastprogress.ConsoleMasterBar(range(1))
            fastprogress.ConsoleProgressBar(range(2), parent=epochs).update(0)
            epochs.write("row")
    finally:
        vars(fastprogress).update(before)
    return output.getvalue()


def _glues_rows(basic_train: Any) -> bool:
    return "]row" in _row_after_early_stop(printing=lambda: True)


@patch("fastai.basic_train", needed=_glues_rows)
def glued_rows(basic_train: Any) -> None:
    """After an early stop, the row of metrics is glued to the progress bar."""

    @wrap(fastprogress.ConsoleMasterBar, "write")
    def write(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        bar = getattr(self, "child", None)
        if bar is not None and bar.last_v is not None and fastprogress.printing():
            print("\r" + " " * bar.max_len, end="\r")
        original(self, *args, **kwargs)


def _draws_bars_in_logs(basic_train: Any) -> bool:
    # PyCharm's console draws bars without being a terminal.
    return "PYCHARM_HOSTED" not in os.environ and _row_after_early_stop() != "row\n"


def _printing() -> bool:
    """Return whether bars are on, and the output is a terminal or a notebook."""
    return not fastprogress.NO_BAR and (fastprogress.IN_NOTEBOOK or sys.stdout.isatty())


@patch("fastai.basic_train", needed=_draws_bars_in_logs)
def bars_in_logs(basic_train: Any) -> None:
    """Redirected output fills with progress bars."""
    fastprogress.printing = _printing

    @wrap(fastprogress.ConsoleProgressBar, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        # The constructor prints a block character, to try the encoding.
        with redirect_stdout(sys.stdout if fastprogress.printing() else io.StringIO()):
            original(self, *args, **kwargs)
