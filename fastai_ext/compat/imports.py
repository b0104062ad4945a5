"""Stubs for modules that fastai imports, and that are missing or slow to import."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from fastai_ext.compat.patch import ImportStub, is_missing

__all__ = ["PATCHES"]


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


PATCHES = [
    ImportStub(
        "pkg_resources",
        "Importing fastai fails, because setuptools no longer ships pkg_resources.",
        module="fastai.imports.core",
        needed=lambda: is_missing("pkg_resources"),
        replaces="pkg_resources",
        build=_pkg_resources,
    ),
    ImportStub(
        "distributed_without_spacy",
        "Importing fastai.distributed needs spaCy, for one isinstance check.",
        module="fastai.distributed",
        needed=lambda: is_missing("spacy"),
        replaces="fastai.text",
        build=_text_bunches,
    ),
    ImportStub(
        "deferred_doc",
        "Importing fastai also imports IPython and nbconvert, just to offer doc().",
        module="fastai.basics",
        needed=_can_defer_doc,
        replaces="fastai.gen_doc.nbdoc",
        build=_deferred_doc,
    ),
]
