"""Mend `fastai.gen_doc`, which `doc` and `show_doc` come from."""

from importlib import import_module
from types import ModuleType

from fastai_ext.compat.mend import Loan, is_missing

__all__ = ["MENDS"]

_OLD_HOME = "IPython.core.display"


def _display_has_moved() -> bool:
    return not is_missing("IPython") and not hasattr(import_module(_OLD_HOME), "display")


def _with_display() -> ModuleType:
    module = ModuleType(_OLD_HOME)
    vars(module).update(
        vars(import_module(_OLD_HOME)), display=import_module("IPython.display").display
    )
    return module


MENDS = [
    Loan(
        "show_doc",
        "doc and show_doc are missing, because IPython has moved display.",
        module="fastai.gen_doc",
        needed=_display_has_moved,
        lent=_OLD_HOME,
        stand_in=_with_display,
    )
]
