"""The `fastai-ext` command."""

import sys
import warnings
from collections.abc import Sequence

from fastai_ext.cli.arguments import parse_arguments
from fastai_ext.errors import DataError, FastaiExtError

__all__ = ["main"]

_USER_ERROR, _INTERRUPTED = 2, 130


def _show_briefly(message: Warning | str, *details: object, **more: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = parse_arguments(argv)
    from fastai_ext.cli import commands  # only now, so that --help needn't wait for torch

    with warnings.catch_warnings():
        if not args.debug:
            warnings.showwarning = _show_briefly
        try:
            return getattr(commands, args.command)(args) or 0
        except (FastaiExtError, OSError) as error:
            if args.debug:
                raise
            print(f"error: {error}", file=sys.stderr)
            if isinstance(error, DataError) and args.command in ("check", "train"):
                print(
                    "To set an option, add it to the command as data.NAME=VALUE.", file=sys.stderr
                )
            return _USER_ERROR
        except KeyboardInterrupt:
            if args.debug:
                raise
            return _INTERRUPTED
