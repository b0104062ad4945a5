"""Patch `fastai.gen_doc`, which `doc` and `show_doc` come from."""

from importlib import import_module
from types import ModuleType

from fastai_ext.compat.patch import ImportStub, is_missing

__all__ = ["PATCHES"]

_OLD_HOME = "IPython.core.display"


def _display_has_moved() -> bool:
    return not is_missing("IPython") and not hasattr(import_module(_OLD_HOME), "display")


def _with_display() -> ModuleType:
    module = ModuleType(_OLD_HOME)
    vars(module).update(
        vars(import_module(_OLD_HOME)), display=import_module("IPython.display").display
    )
    return module


PATCHES = [
    ImportStub(
        "show_doc",
        "doc and show_doc are missing, because IPython has moved display.",
        module="fastai.gen_doc",
        needed=_display_has_moved,
        replaces=_OLD_HOME,
        build=_with_display,
    )
]
