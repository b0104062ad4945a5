"""Stand-ins for the modules that fastai imports and no longer gets."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from fastai_ext.compat.mend import Loan, is_missing

__all__ = ["MENDS"]


def _require(text: str) -> None:
    """Raise unless the requirement is installed: all that fastai asks of pkg_resources."""
    from importlib.metadata import version

    from packaging.requirements import Requirement

    requirement = Requirement(text)
    installed = version(requirement.name)
    if not requirement.specifier.contains(installed, prereleases=True):
        raise ImportError(f'fastai needs {text}, not {installed}. Run: pip install "{text}"')


def _pkg_resources() -> ModuleType:
    module = ModuleType("pkg_resources")
    vars(module)["require"] = _require
    return module


def _text_bunches() -> ModuleType:
    """Without spaCy no text DataBunch can exist, so empty classes answer `isinstance` rightly."""
    module = ModuleType("fastai.text")
    for name in ("TextLMDataBunch", "TextClasDataBunch"):
        setattr(module, name, type(name, (), {}))
    return module


def doc(elt: Any) -> None:
    """Show the signature and the documentation of `elt` in the notebook's pager."""
    import_module("fastai.gen_doc.nbdoc").doc(elt)


def _can_defer_doc() -> bool:
    return "fastai.gen_doc" not in sys.modules and not any(
        map(is_missing, ("IPython", "nbconvert"))
    )


def _deferred_doc() -> ModuleType:
    module = ModuleType("fastai.gen_doc.nbdoc")
    vars(module)["doc"] = doc
    return module


MENDS = [
    Loan(
        "pkg_resources",
        "Importing fastai fails, because setuptools no longer ships pkg_resources.",
        module="fastai.imports.core",
        needed=lambda: is_missing("pkg_resources"),
        lent="pkg_resources",
        stand_in=_pkg_resources,
    ),
    Loan(
        "distributed_without_spacy",
        "Importing fastai.distributed needs spaCy, for one isinstance check.",
        module="fastai.distributed",
        needed=lambda: is_missing("spacy"),
        lent="fastai.text",
        stand_in=_text_bunches,
    ),
    Loan(
        "deferred_doc",
        "Importing fastai also imports IPython and nbconvert, just to offer doc().",
        module="fastai.basics",
        needed=_can_defer_doc,
        lent="fastai.gen_doc.nbdoc",
        stand_in=_deferred_doc,
    ),
]
