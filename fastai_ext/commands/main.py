"""Run a command, and turn its errors and warnings into short messages."""

import ctypes
import gc
import io
import os
import platform
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from time import perf_counter

from fastai_ext.commands.arguments import parse_arguments
from fastai_ext.commands.output import say
from fastai_ext.errors import (
    DataError,
    FastaiExtError,
    MovedDataError,
    NoDataError,
    UntrustedCodeError,
)

__all__ = ["main"]

_USER_ERROR, _INTERRUPTED = 2, 130
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The words after the program's name. None takes them from `sys.argv`.

    Returns:
        The exit status: 0 for success, 1 if an image or a check failed, 2 for a mistake in the
        input, and 130 after Ctrl-C. With `--debug` the last two are raised instead.
    """
    args = parse_arguments(argv)
    args.start = perf_counter()
    # Only now, so that --help needn't wait for torch.
    if is_command := argv is None:  # and not within a user's own program
        gc.disable()  # collecting takes a third of the time of these imports
    command = import_module(f"fastai_ext.commands.{args.command.replace('-', '_')}")
    if is_command:
        gc.freeze()
        gc.enable()
        _keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    if args.debug:
        return command.run(args) or 0
    told: set[str] = set()

    def show_once(message: Warning | str, *details: object, **more: object) -> None:
        if str(message) not in told:
            told.add(str(message))
            say(f"warning: {message}", aside=True)

    with warnings.catch_warnings():
        warnings.showwarning = show_once
        try:
            return command.run(args) or 0
        except (FastaiExtError, OSError) as error:
            say(f"error: {error}\n{_advice(error, args)}".strip(), aside=True)
            return _USER_ERROR
        except KeyboardInterrupt:
            return _INTERRUPTED


def _advice(error: Exception, args: Namespace) -> str:
    """Say which flag does what an error asks for."""
    match error:
        case UntrustedCodeError():
            return "On the command line, add --trust."
        case MovedDataError() if not args.inline_settings:
            return (
                "If it has moved, tell the run once: fastai-ext train --out RUN --data DIR. For "
                "other data, add --data DIR here."
            )
        case MovedDataError() | NoDataError():
            return "To say where the data is, add --data DIR."
        case DataError():
            flag = "" if args.inline_settings else "--set "
            has_options = args.inline_settings or "split" in args
            return (
                f"To set an option, add it to the command as {flag}data.NAME=VALUE." * has_options
            )
    return ""


def _keep_freed_memory() -> None:
    """By default glibc returns large blocks to the system, and each step faults them in again.

    It acts on the whole process, so only the command calls it. The user's own settings win.
    """
    is_set = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
