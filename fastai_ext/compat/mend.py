"""What a mend is, and the tools that mends share."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType
from typing import Any

__all__ = [
    "LibraryView",
    "Loan",
    "Patch",
    "is_missing",
    "is_wrapped",
    "raises",
    "replace_everywhere",
]


@dataclass(frozen=True)
class Patch:
    """A change to one of fastai's modules, made right after it is imported.

    `needed` probes behaviour. It touches no files, draws no random numbers, and is false once
    `apply` has run, which makes a patch harmless twice.
    """

    name: str
    symptom: str
    module: str
    needed: Callable[[Any], bool]
    apply: Callable[[Any], None]


@dataclass(frozen=True)
class Loan:
    """A stand-in for the module `lent`, in its place only while fastai's `module` is imported."""

    name: str
    symptom: str
    module: str
    needed: Callable[[], bool]
    lent: str
    stand_in: Callable[[], ModuleType]


class LibraryView:
    """A library as one of fastai's modules sees it: the real one, but for a few names."""

    def __init__(self, library: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _library=library)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)


def is_missing(package: str) -> bool:
    """Return whether `package` can't be imported, without importing it."""
    return sys.modules.get(package) is None and find_spec(package) is None


def is_wrapped(function: Callable[..., Any]) -> bool:
    """Return whether a mend has wrapped `function`, for a symptom that a probe can't try."""
    return hasattr(function, "__wrapped__")


def raises(error: type[Exception] | tuple[type[Exception], ...], probe: Callable[[], Any]) -> bool:
    """Return whether calling `probe` raises `error`."""
    try:
        probe()
    except error:
        return True
    return False


def replace_everywhere(module: ModuleType, name: str, replacement: Any) -> None:
    """Replace a module's function, and the copies that star imports have made of it."""
    original = getattr(module, name)
    for holder in list(sys.modules.values()):
        if type(holder) is ModuleType and vars(holder).get(name) is original:
            setattr(holder, name, replacement)
