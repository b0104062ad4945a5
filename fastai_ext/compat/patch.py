"""How a patch is declared, and the tools that patches have in common."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from importlib.util import find_spec
from inspect import getattr_static
from types import ModuleType
from typing import Any

__all__ = ["LibraryView", "Patch", "is_missing", "patch", "raises", "replace_everywhere", "wrap"]


@dataclass(frozen=True)
class Patch:
    """A change to one of fastai's modules, made once, as it is imported.

    Args:
        name: The id in `fastai-ext doctor`, the manual and the tests.
        symptom: What goes wrong without the patch.
        module: The name of the fastai module that `apply` and `needed` are given.
        apply: Makes the change, right after the import.
        needed: A probe, for a symptom that depends on another library's version. It touches no
            files and draws no random numbers. Without one, the patch is always applied.
        stubs: A module that is replaced, only while `module` is being imported. Then `apply` runs
            before that import, and returns the stub's contents.
    """

    name: str
    symptom: str
    module: str
    apply: Callable[[Any], Any]
    needed: Callable[[Any], bool] | None = None
    stubs: str | None = None

    def is_needed(self, module: ModuleType) -> bool:
        """Run the probe. One that itself fails has found fastai broken, and ends no import."""
        try:
            return self.needed is None or self.needed(module)
        except Exception as error:  # another version of any library may fail in any way
            warnings.warn(
                f"fastai_ext's probe for the patch {self.name!r} failed ({error!r}), so it is "
                "applied unchecked. Please report this, with the output of `fastai-ext doctor`.",
                stacklevel=2,
            )
            return True

    def after_import(self, module: ModuleType) -> bool:
        """Change the imported `module` if it needs that, and return whether it did."""
        if is_due := self.stubs is None and self.is_needed(module):
            self.apply(module)
        return is_due


def patch(
    module: str, *, needed: Callable[[Any], bool] | None = None, stubs: str | None = None
) -> Callable[[Callable[[Any], Any]], Patch]:
    """Make a function a `Patch` of its own name, whose symptom is its docstring."""

    def declare(apply: Callable[[Any], Any]) -> Patch:
        symptom = " ".join((apply.__doc__ or "").split())
        return Patch(apply.__name__, symptom, module, apply, needed, stubs)

    return declare


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Send calls of a module's function, or a class's method, to `wrapper(original, ...)`."""

    def install(wrapper: Callable[..., Any]) -> None:
        found = getattr_static(owner, name)
        original = found.__func__ if isinstance(found, classmethod) else found

        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        if isinstance(owner, ModuleType):
            replace_everywhere(owner, name, call)
        else:
            setattr(owner, name, call if original is found else classmethod(call))

    return install


def replace_everywhere(module: ModuleType, name: str, replacement: Any) -> None:
    """Replace a module's function, and the copies that star imports have made of it."""
    original = getattr(module, name)
    for holder in list(sys.modules.values()):
        if type(holder) is ModuleType and vars(holder).get(name) is original:
            setattr(holder, name, replacement)


class LibraryView:
    """A proxy for a library with a few names overridden, to give to one of fastai's modules."""

    def __init__(self, library: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _library=library)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)


def is_missing(package: str) -> bool:
    """Return whether `package` can't be imported, without importing it."""
    return sys.modules.get(package) is None and find_spec(package) is None


def raises(error: type[Exception] | tuple[type[Exception], ...], probe: Callable[[], Any]) -> bool:
    """Return whether calling `probe` raises `error`."""
    try:
        probe()
    except error:
        return True
    return False
