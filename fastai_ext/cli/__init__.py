"""The `fastai-ext` command."""

import io
import sys
import warnings
from collections.abc import Sequence

from fastai_ext.cli.arguments import parse_arguments
from fastai_ext.errors import DataError, FastaiExtError, printable

__all__ = ["main"]

_USER_ERROR, _INTERRUPTED = 2, 130
_OPTION_HINT = "To set an option, add it to the command as data.NAME=VALUE."


def _tell(text: str) -> None:
    print(printable(text, keep="\n"), file=sys.stderr)


def _show_briefly(message: Warning | str, *details: object, **more: object) -> None:
    _tell(f"warning: {message}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The words after the program's name. None takes them from `sys.argv`.

    Returns:
        The exit status: 0 for success, 1 if an image or a check failed, 2 for a mistake in the
        input, and 130 after Ctrl-C. With `--debug` the last two are raised instead.
    """
    args = parse_arguments(argv)
    # Only now, so that --help needn't wait for torch.
    from fastai_ext.cli.allocator import keep_freed_memory
    from fastai_ext.cli.commands import COMMANDS

    if argv is None:  # and not within a user's own program
        keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    command = COMMANDS[args.command]
    if args.debug:
        return command(args) or 0
    with warnings.catch_warnings():
        warnings.showwarning = _show_briefly
        try:
            return command(args) or 0
        except DataError as error:
            _tell(f"error: {error}")
            if args.inline_settings:
                print(_OPTION_HINT, file=sys.stderr)
            return _USER_ERROR
        except (FastaiExtError, OSError) as error:
            _tell(f"error: {error}")
            return _USER_ERROR
        except KeyboardInterrupt:
            return _INTERRUPTED
