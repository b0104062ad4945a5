"""Stubs for modules that fastai imports, and that are missing, changed or slow to import.

`doc` and `show_doc` need IPython and nbconvert, which are imported at their first call.
"""

import sys
from importlib import import_module
from typing import Any

from fastai_ext.compat.patch import is_missing, patch

_OLD_DISPLAY = "IPython.core.display"


def _require(text: str) -> None:
    """Raise unless the requirement is installed: all that fastai asks of pkg_resources."""
    from importlib.metadata import version

    from packaging.requirements import Requirement

    requirement = Requirement(text)
    installed = version(requirement.name)
    if not requirement.specifier.contains(installed, prereleases=True):
        raise ImportError(f'fastai needs {text}, not {installed}. Run: pip install "{text}"')


@patch("fastai.imports.core", stubs="pkg_resources", needed=lambda _: is_missing("pkg_resources"))
def pkg_resources(core: Any) -> dict[str, Any]:
    """Importing fastai fails, because setuptools no longer ships pkg_resources."""
    return {"require": _require}


@patch("fastai.distributed", stubs="fastai.text", needed=lambda _: is_missing("spacy"))
def distributed_without_spacy(distributed: Any) -> dict[str, Any]:
    """Importing fastai.distributed needs spaCy, for one isinstance check."""
    # Without spaCy no text DataBunch can exist, so empty classes answer it rightly.
    return {name: type(name, (), {}) for name in ("TextLMDataBunch", "TextClasDataBunch")}


def doc(elt: Any) -> None:
    """Show the signature and the documentation of `elt` in the notebook's pager."""
    import_module("fastai.gen_doc.nbdoc").doc(elt)


def _can_defer_doc(basics: Any) -> bool:
    is_imported = "fastai.gen_doc" in sys.modules
    return not (is_imported or is_missing("IPython") or is_missing("nbconvert"))


@patch("fastai.basics", stubs="fastai.gen_doc.nbdoc", needed=_can_defer_doc)
def deferred_doc(basics: Any) -> dict[str, Any]:
    """Importing fastai also imports IPython and nbconvert, just to offer doc()."""
    return {"doc": doc}


def _display_has_moved(gen_doc: Any) -> bool:
    return not is_missing("IPython") and not hasattr(import_module(_OLD_DISPLAY), "display")


@patch("fastai.gen_doc", stubs=_OLD_DISPLAY, needed=_display_has_moved)
def show_doc(gen_doc: Any) -> dict[str, Any]:
    """doc and show_doc are missing, because IPython has moved display."""
    return vars(import_module(_OLD_DISPLAY)) | {"display": import_module("IPython.display").display}
