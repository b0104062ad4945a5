"""The table of patch modules, and when each patch is applied."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

from fastai_ext.compat.patch import AnyPatch, is_missing

__all__ = ["all_patches", "patch_imported_modules", "patch_states", "patching"]

# The modules of `compat` that are loaded with each part of fastai, and no sooner.
_SOURCES = {
    "fastai": (
        *("imports", "tensors", "checkpoints", "optimizers", "pickles", "loaders"),
        *("processes", "arrays", "bars", "exports", "learners", "predictions"),
        "connections",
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
_patched: set[tuple[str, int]] = set()  # a probe that fails can't tell that its patch is there


def all_patches() -> list[AnyPatch]:
    """Load every patch, without importing fastai."""
    return [patch for part in _SOURCES for patch in _patches_of_part(part)]


@contextmanager
def patching(module: str) -> Iterator[None]:
    """Install a fastai module's import stubs while the block imports it, then patch it."""
    with ExitStack() as cleanup:
        for patch in _patches_of_module(module):
            if patch.before_import(cleanup):
                _applied.add(patch.name)
        yield
    _patch_module(module)


def patch_imported_modules() -> None:
    """Patch the modules that were imported before the hook was installed."""
    imported = [part for part in _SOURCES if part in sys.modules]
    targets = [patch.module for part in imported for patch in _patches_of_part(part)]
    for name in dict.fromkeys(targets):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is not None and not getattr(spec, "_initializing", False):
            _patch_module(name)


def patch_states() -> dict[str, str]:
    """Import each patch's module, and report "applied", "not needed" or "no PACKAGE"."""
    states = {}
    for patch in all_patches():
        if missing := _missing_packages(patch.module):
            states[patch.name] = f"no {missing[0]}"
        else:
            import_module(patch.module)
            states[patch.name] = "applied" if patch.name in _applied else "not needed"
    return states


def _is_within(module: str, part: str) -> bool:
    return f"{module}.".startswith(f"{part}.")


def _missing_packages(module: str) -> list[str]:
    parts = [part for part in _OPTIONAL_PACKAGES if _is_within(module, part)]
    return [name for part in parts for name in _OPTIONAL_PACKAGES[part] if is_missing(name)]


def _patches_of_part(part: str) -> list[AnyPatch]:
    sources = [import_module(f"fastai_ext.compat.{name}") for name in _SOURCES[part]]
    return [patch for source in sources for patch in source.PATCHES]


def _patches_of_module(module: str) -> list[AnyPatch]:
    parts = [part for part in _SOURCES if _is_within(module, part)]
    return [patch for part in parts for patch in _patches_of_part(part) if patch.module == module]


def _patch_module(name: str) -> None:
    module = sys.modules[name]
    for patch in _patches_of_module(name):
        if (patch.name, id(module)) not in _patched and patch.after_import(module):
            _patched.add((patch.name, id(module)))
            _applied.add(patch.name)
