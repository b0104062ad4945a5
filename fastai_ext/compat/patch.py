"""The two kinds of patch, and the tools that patches have in common."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

__all__ = [
    "AnyPatch",
    "ImportStub",
    "LibraryView",
    "Patch",
    "has_method",
    "is_a",
    "is_missing",
    "is_wrapped",
    "raises",
    "replace_everywhere",
]


def _shows_symptom(name: str, probe: Callable[[], bool]) -> bool:
    """Run a probe. One that fails in a new way has found fastai broken, and ends no import."""
    try:
        return probe()
    except Exception as error:  # another version of any library may fail in any way
        warnings.warn(
            f"fastai_ext's probe for the patch {name!r} failed ({error!r}), so it is applied "
            "unchecked. Please report this, with the output of `fastai-ext doctor`.",
            stacklevel=2,
        )
        return True


@dataclass(frozen=True)
class Patch:
    """A change to one of fastai's modules, made right after it is imported.

    Args:
        name: The id in `fastai-ext doctor`, the manual and the tests.
        symptom: What goes wrong without the patch.
        module: The name of the fastai module that `needed` and `apply` are given.
        needed: A probe for the symptom. It touches no files, draws no random numbers, and is false
            once `apply` has run, so that a patch is never applied twice.
        apply: Makes the change.
    """

    name: str
    symptom: str
    module: str
    needed: Callable[[Any], bool]
    apply: Callable[[Any], None]

    def before_import(self, cleanup: ExitStack) -> bool:
        return False

    def after_import(self, module: ModuleType) -> bool:
        """Apply the patch if the probe shows its symptom, and return whether it did."""
        if not _shows_symptom(self.name, partial(self.needed, module)):
            return False
        self.apply(module)
        return True


@dataclass(frozen=True)
class ImportStub:
    """A stub that replaces a module, only while one of fastai's modules is being imported.

    Args:
        name: The id in `fastai-ext doctor`, the manual and the tests.
        symptom: What goes wrong without the stub.
        module: The name of the fastai module that sees the stub.
        needed: A probe for the symptom, run before that import.
        replaces: The name under which the stub is put into `sys.modules`.
        build: Makes the stub.
    """

    name: str
    symptom: str
    module: str
    needed: Callable[[], bool]
    replaces: str
    build: Callable[[], ModuleType]

    def before_import(self, cleanup: ExitStack) -> bool:
        """Install the stub until `cleanup` closes if it is needed, and return whether it was."""
        if not _shows_symptom(self.name, self.needed):
            return False
        stub = self.build()  # first, as it may import the real module
        if (real := sys.modules.get(self.replaces)) is None:
            cleanup.callback(sys.modules.pop, self.replaces)
        else:
            cleanup.callback(sys.modules.update, {self.replaces: real})
        sys.modules[self.replaces] = stub
        return True

    def after_import(self, module: ModuleType) -> bool:
        return False


AnyPatch = Patch | ImportStub


class LibraryView:
    """A proxy for a library with a few names overridden, to give to one of fastai's modules."""

    def __init__(self, library: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _library=library)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)


def has_method(value: Any, name: str) -> bool:
    """Ask the class, since fastai's objects forward unknown attributes."""
    return hasattr(type(value), name)


def is_a(value: Any, *names: str) -> bool:
    """Go by the names of its classes, which a patch can't always import."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def is_missing(package: str) -> bool:
    """Return whether `package` can't be imported, without importing it."""
    return sys.modules.get(package) is None and find_spec(package) is None


def is_wrapped(function: Callable[..., Any]) -> bool:
    """Return whether a patch has wrapped `function`, for a symptom that a probe can't try."""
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
