"""Wait for fastai 1.0.61 to be imported, and hand its modules to `fastai_ext.compat`.

A .pth file imports this at every start of Python, so it loads nothing that `site` hasn't loaded.
Installed .pth files call `arm` by name. `compat` never imports this module.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from typing import Any

FASTAI_VERSION = "1.0.61"


def enabled() -> bool:
    """Return whether patching is on, which it is unless FASTAI_EXT_COMPAT=0."""
    return os.environ.get("FASTAI_EXT_COMPAT") != "0"


def arm() -> None:
    """Install the import hook, and patch what is imported already. A second call is harmless."""
    if not enabled():
        return
    if FastaiFinder not in sys.meta_path:
        sys.meta_path.insert(0, FastaiFinder)
    if _our_fastai_is_imported():
        from fastai_ext.compat.registry import patch_imported_modules

        patch_imported_modules()


def _our_fastai_is_imported() -> bool:
    """Return whether fastai 1.0.61 is imported. Its version file is read, and not run."""
    for folder in getattr(sys.modules.get("fastai"), "__path__", ()):
        path = os.path.join(folder, "version.py")
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return f"'{FASTAI_VERSION}'".encode() in file.read().replace(b'"', b"'")
    return False


class FastaiFinder:
    """A meta path finder that gives fastai 1.0.61's modules a loader that patches them."""

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if not (name.startswith("fastai.") and _our_fastai_is_imported()):
            return None
        from fastai_ext.compat.registry import patching_spec

        others = [finder for finder in sys.meta_path if finder is not cls]
        return patching_spec(others, name, path, target)
