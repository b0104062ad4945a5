"""Import a library that only some models need."""

from importlib import import_module
from types import ModuleType

from fastai_ext.errors import InputError

__all__ = ["import_extra"]


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    """Return `module`, or name the extra that has it and the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{needed_by} needs the {extra} extra ({error}). Run: pip install "
            f'{module.replace("_", "-")}, or in fastai_ext\'s folder: pip install ".[{extra}]"'
        ) from error
