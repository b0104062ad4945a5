"""Wait for fastai 1.0.61 to be imported, and hand its modules to `fastai_ext.compat`.

A .pth file imports this at every start of Python, so it loads nothing that `site` hasn't loaded.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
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
    if _our_fastai_is_imported():
        from fastai_ext.compat.registry import mend_imported_modules

        mend_imported_modules()


def _our_fastai_is_imported() -> bool:
    """Read the version from the package's files, without running any of them."""
    for folder in getattr(sys.modules.get("fastai"), "__path__", ()):
        path = os.path.join(folder, "version.py")
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return f"'{FASTAI_VERSION}'".encode() in file.read().replace(b'"', b"'")
    return False


class FastaiFinder:
    """Have the modules of our fastai, and no others, found by `mending_spec`."""

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if not (name.startswith("fastai.") and _our_fastai_is_imported()):
            return None
        from fastai_ext.compat.loading import mending_spec

        return mending_spec(name, path, target)
