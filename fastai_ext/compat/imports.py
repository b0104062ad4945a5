"""Stand-ins for the modules that fastai imports and no longer gets."""

import sys
from importlib.util import find_spec
from types import ModuleType

from fastai_ext.compat.mend import Loan

__all__ = ["MENDS"]


def _missing(name: str) -> bool:
    return sys.modules.get(name) is None and find_spec(name) is None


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


MENDS = [
    Loan(
        "pkg_resources",
        "Importing fastai fails, because setuptools no longer ships pkg_resources.",
        module="fastai.imports.core",
        needed=lambda: _missing("pkg_resources"),
        lent="pkg_resources",
        stand_in=_pkg_resources,
    ),
    Loan(
        "distributed_without_spacy",
        "Importing fastai.distributed needs spaCy, for one isinstance check.",
        module="fastai.distributed",
        needed=lambda: _missing("spacy"),
        lent="fastai.text",
        stand_in=_text_bunches,
    ),
]
