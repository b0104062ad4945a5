"""The list of mends, and when each is applied."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fastai_ext.compat import (
    arrays,
    bars,
    checkpoints,
    exports,
    imports,
    loaders,
    pickles,
    processes,
    tabular,
    tensors,
)
from fastai_ext.compat.mend import Loan, Patch

__all__ = ["MENDS", "mend_imported_modules", "mend_states", "mending"]

MENDS: list[Loan | Patch] = [
    *imports.MENDS,
    *tensors.MENDS,
    *checkpoints.MENDS,
    *pickles.MENDS,
    *loaders.MENDS,
    *processes.MENDS,
    *arrays.MENDS,
    *tabular.MENDS,
    *bars.MENDS,
    *exports.MENDS,
]
_applied: set[str] = set()


@contextmanager
def mending(module: str) -> Iterator[None]:
    """Surround the import of one of fastai's modules with its loans, then patch it."""
    with ExitStack() as loans:
        for loan in MENDS:
            if isinstance(loan, Loan) and loan.module == module and loan.needed():
                sys.modules[loan.lent] = loan.stand_in()
                loans.callback(sys.modules.pop, loan.lent)
                _applied.add(loan.name)
        yield
    _patch(module)


def mend_imported_modules() -> None:
    """Patch the modules that were imported before the hook was armed."""
    for name in dict.fromkeys(mend.module for mend in MENDS):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is not None and not getattr(spec, "_initializing", False):
            _patch(name)


def mend_states() -> dict[str, str]:
    """Import every mended module, and say for each mend whether it was applied."""
    for mend in MENDS:
        importlib.import_module(mend.module)
    return {mend.name: "applied" if mend.name in _applied else "not needed" for mend in MENDS}


def _patch(name: str) -> None:
    module = sys.modules[name]
    for patch in MENDS:
        if isinstance(patch, Patch) and patch.module == name and patch.needed(module):
            patch.apply(module)
            _applied.add(patch.name)
