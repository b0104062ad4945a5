"""Wait for fastai 1.0.61 to be imported, and hand its modules to `fastai_ext.compat`.

A .pth file imports this at every start of Python, so it loads nothing that `site` hasn't loaded.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

FASTAI_VERSION = "1.0.61"


def enabled() -> bool:
    """Return whether the user has left the hook on."""
    return os.environ.get("FASTAI_EXT_COMPAT") != "0"


def arm() -> None:
    """Watch for fastai's import, and mend what is imported already. Harmless twice."""
    if not enabled():
        return
    if FastaiFinder not in sys.meta_path:
        sys.meta_path.insert(0, FastaiFinder)
    if _is_our_fastai(getattr(sys.modules.get("fastai"), "__path__", ())):
        from fastai_ext.compat.registry import mend_imported_modules

        mend_imported_modules()


def _is_our_fastai(folders: "Sequence[str]") -> bool:
    """Read the version from the package's files, without running any of them."""
    for folder in folders:
        path = os.path.join(folder, "version.py")
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return f"'{FASTAI_VERSION}'".encode() in file.read().replace(b'"', b"'")
    return False


class FastaiFinder:
    """Find fastai's modules as usual, and have them loaded by a `MendingLoader`."""

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if not name.startswith("fastai."):
            return None
        if not _is_our_fastai(getattr(sys.modules.get("fastai"), "__path__", ())):
            return None
        for finder in sys.meta_path:
            if finder is cls or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = MendingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class MendingLoader:
    """Run a module with the loader that found it, then apply that module's mends."""

    def __init__(self, loader: "Any") -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def exec_module(self, module: "Any") -> None:
        from fastai_ext.compat.registry import mending

        module.__loader__ = module.__spec__.loader = self.loader
        with mending(module.__name__):
            self.loader.exec_module(module)
