"""Load a module of fastai's as Python would, with its mends around it."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from _fastai_ext_hook import FastaiFinder
from fastai_ext.compat.registry import mending

__all__ = ["mending_spec"]


class _MendingLoader:
    """Run a module with the loader that found it, then apply that module's mends."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        with mending(module.__name__):
            self.loader.exec_module(module)


def mending_spec(
    name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    """Return what the other finders find, with a loader that mends it."""
    for finder in sys.meta_path:
        if finder is FastaiFinder or not hasattr(finder, "find_spec"):
            continue
        if (spec := finder.find_spec(name, path, target)) is not None:
            if spec.loader is not None:
                spec.loader = _MendingLoader(spec.loader)  # type: ignore[assignment]
            return spec
    return None
