"""Where the mends are, and when each is applied."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

from fastai_ext.compat.mend import Loan, Patch, is_missing

__all__ = ["all_mends", "mend_imported_modules", "mend_states", "mending"]

# The modules of `compat` that are loaded with each part of fastai, and no sooner.
_SOURCES = {
    "fastai": (
        *("imports", "tensors", "checkpoints", "optimizers", "pickles", "loaders"),
        *("processes", "arrays", "bars", "exports", "learners", "predictions"),
    ),
    "fastai.vision": ("top_losses", "showing", "interpretation", "unet"),
    "fastai.tabular": ("tabular", "dates"),
    "fastai.text": ("text_data", "text_models"),
    "fastai.text.models.qrnn": ("qrnn",),
    "fastai.gen_doc": ("notebooks",),
    "fastai.callbacks.mlflow": ("tracking",),
}
_OPTIONAL_PACKAGES = {
    "fastai.text": ("spacy",),
    "fastai.gen_doc": ("IPython", "nbconvert"),
    "fastai.callbacks.mlflow": ("mlflow",),
}
_applied: set[str] = set()


def all_mends() -> list[Loan | Patch]:
    """Load every mend. None of fastai is imported for it."""
    return [mend for part in _SOURCES for mend in _mends_of_part(part)]


@contextmanager
def mending(module: str) -> Iterator[None]:
    """Surround the import of one of fastai's modules with its loans, then patch it."""
    with ExitStack() as loans:
        for loan in _mends_of_module(module):
            if isinstance(loan, Loan) and loan.needed():
                loans.enter_context(_lending(loan))
                _applied.add(loan.name)
        yield
    _patch(module)


def mend_imported_modules() -> None:
    """Patch the modules that were imported before the hook was armed."""
    mends = [mend for part in _SOURCES if part in sys.modules for mend in _mends_of_part(part)]
    for name in dict.fromkeys(mend.module for mend in mends):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is not None and not getattr(spec, "_initializing", False):
            _patch(name)


def mend_states() -> dict[str, str]:
    """Import every mended module, and say if each mend was applied, or which package it lacks."""
    states = {}
    for mend in all_mends():
        if missing := _missing_packages(mend.module):
            states[mend.name] = f"no {missing[0]}"
        else:
            import_module(mend.module)
            states[mend.name] = "applied" if mend.name in _applied else "not needed"
    return states


def _is_within(module: str, part: str) -> bool:
    return f"{module}.".startswith(f"{part}.")


def _missing_packages(module: str) -> list[str]:
    parts = [part for part in _OPTIONAL_PACKAGES if _is_within(module, part)]
    return [name for part in parts for name in _OPTIONAL_PACKAGES[part] if is_missing(name)]


def _mends_of_part(part: str) -> list[Loan | Patch]:
    sources = [import_module(f"fastai_ext.compat.{name}") for name in _SOURCES[part]]
    return [mend for source in sources for mend in source.MENDS]


def _mends_of_module(module: str) -> list[Loan | Patch]:
    parts = [part for part in _SOURCES if _is_within(module, part)]
    return [mend for part in parts for mend in _mends_of_part(part) if mend.module == module]


@contextmanager
def _lending(loan: Loan) -> Iterator[None]:
    stand_in = loan.stand_in()  # first, as it may import the real module
    real = sys.modules.get(loan.lent)
    sys.modules[loan.lent] = stand_in
    try:
        yield
    finally:
        if real is None:
            del sys.modules[loan.lent]
        else:
            sys.modules[loan.lent] = real


def _patch(name: str) -> None:
    module = sys.modules[name]
    for patch in _mends_of_module(name):
        if isinstance(patch, Patch) and patch.needed(module):
            patch.apply(module)
            _applied.add(patch.name)
