"""What the commands print. Only here does text reach the terminal, and it is escaped."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Any

from fastai_ext.errors import printable

__all__ = ["say", "say_written", "short", "show", "stdout_kept_for_json"]

_LONGEST_NAME = 40


def say(text: object, *, aside: bool = False) -> None:
    """Print text that may hold the user's names. With `aside`, it goes to standard error."""
    print(printable(str(text), keep="\n"), file=sys.stderr if aside else sys.stdout, flush=True)


def stdout_kept_for_json(args: Namespace) -> AbstractContextManager[Any]:
    """Return a context in which, with --json, all that is printed goes to standard error."""
    return redirect_stdout(sys.stderr if args.json else sys.stdout)


def show(args: Namespace, values: dict[str, Any], text: str) -> None:
    """Print a command's result: its values with --json, and else its text."""
    say(json.dumps(values, indent=2) if args.json else text)


def say_written(args: Namespace, files: Iterable[Path]) -> None:
    """Name the files that a command wrote, unless it prints JSON."""
    if not args.json:
        say(f"\nWrote {' and '.join(map(str, files))}")


def short(name: object) -> str:
    """Return a class's name on one line, cut to fit a table."""
    return printable(str(name))[:_LONGEST_NAME]
