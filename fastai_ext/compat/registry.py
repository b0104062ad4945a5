"""The table of patch modules, and the loader that applies each patch with its fastai module."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fastai_ext.compat.patch import Patch, is_missing

__all__ = ["all_patches", "patch_imported_modules", "patch_states", "patching_spec", "state_of"]

# The modules of `compat` that are loaded with each part of fastai, and no sooner. Patches of one
# fastai module are applied in this order.
_SOURCES = {
    "fastai": "imports arrays optimizers pickles processes bars exports learners predictions "
    "connections",
    "fastai.vision": "showing interpretation",
    "fastai.tabular": "tabular",
    "fastai.text": "text",
}
_OPTIONAL_PACKAGES = {
    "fastai.text": "spacy",
    "fastai.gen_doc": "IPython nbconvert",
    "fastai.callbacks.mlflow": "mlflow",
}
_applied: set[str] = set()


def all_patches(parts: Iterable[str] = _SOURCES) -> list[Patch]:
    """Load the patches of these parts of fastai, without importing fastai."""
    patches = []
    for source in (source for part in parts for source in _SOURCES[part].split()):
        names = vars(import_module(f"fastai_ext.compat.{source}"))
        patches += [value for value in names.values() if isinstance(value, Patch)]
    return patches


def patch_states() -> dict[str, str]:
    """Return the `state_of` each patch, by its name."""
    return {patch.name: state_of(patch) for patch in all_patches()}


def state_of(patch: Patch) -> str:
    """Import the patch's module, and report "applied", "not needed" or "no PACKAGE"."""
    for part in _parts_with(patch.module, _OPTIONAL_PACKAGES):
        if missing := next(filter(is_missing, _OPTIONAL_PACKAGES[part].split()), None):
            return f"no {missing}"
    import_module(patch.module)
    return "applied" if patch.name in _applied else "not needed"


def patch_imported_modules() -> None:
    """Patch the modules that were imported before the hook was installed."""
    for patch in all_patches([part for part in _SOURCES if part in sys.modules]):
        spec = getattr(sys.modules.get(patch.module), "__spec__", None)
        is_due = spec and not getattr(spec, "_initializing", False) and patch.name not in _applied
        if is_due and patch.after_import(sys.modules[patch.module]):
            _applied.add(patch.name)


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


class _PatchingLoader:
    """Runs a module with the loader that found it and with its stubs, and then patches it."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        loaded = all_patches(_parts_with(module.__name__, _SOURCES))
        patches = [patch for patch in loaded if patch.module == module.__name__]
        with ExitStack() as cleanup:
            for patch in patches:
                if patch.stubs and patch.is_needed(module):
                    _install_stub(patch.stubs, patch.apply(module), cleanup)
                    _applied.add(patch.name)
            self.loader.exec_module(module)
        for patch in patches:
            if patch.after_import(module):
                _applied.add(patch.name)


def _install_stub(name: str, contents: dict[str, Any], cleanup: ExitStack) -> None:
    if (real := sys.modules.get(name)) is None:
        cleanup.callback(sys.modules.pop, name)
    else:
        cleanup.callback(sys.modules.update, {name: real})
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)


def _parts_with(module: str, parts: Iterable[str]) -> list[str]:
    return [part for part in parts if f"{module}.".startswith(f"{part}.")]
