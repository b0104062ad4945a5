"""Find and load one of fastai's modules as Python would, and apply its patches."""

from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fastai_ext.compat.registry import patching

__all__ = ["patching_spec"]


class _PatchingLoader:
    """Run a module with the loader that found it, then apply that module's patches."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        with patching(module.__name__):
            self.loader.exec_module(module)


def patching_spec(
    finders: Iterable[Any], name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    """Return the first spec that `finders` find, with a loader that patches the module."""
    for finder in finders:
        if not hasattr(finder, "find_spec"):  # Python 3.11 still allows the older protocol
            continue
        if (spec := finder.find_spec(name, path, target)) is not None:
            if spec.loader is not None:
                spec.loader = _PatchingLoader(spec.loader)
            return spec
    return None
