"""A table of classes, from a file, a format or the user's list."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fastai_ext.base.limits import LONGEST_NAME, MOST_CLASSES
from fastai_ext.base.tables import plain
from fastai_ext.errors import DataError, Fault

__all__ = [
    "BACKGROUNDS",
    "NO_TABLE",
    "SPARE_IDS",
    "VOID_NAMES",
    "ClassTable",
    "Colour",
    "background_of",
    "find_class",
]

Colour = tuple[int, int, int]
SPARE_IDS = frozenset({-100, -1, 255, 65535})  # the values that usually mark unlabelled pixels
VOID_NAMES = frozenset({"void", "ignore", "ignored"})
BACKGROUNDS = frozenset({"background", "bg"})


def background_of(names: Iterable[str]) -> int | None:
    """Return the first class that is named as a background, if there is one."""
    return next((label for label, name in enumerate(names) if plain(name) in BACKGROUNDS), None)


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", str(name)).strip().casefold())


def find_class(name: str, classes: Sequence[str]) -> int | None:
    """Return the class of that name, or else one that differs in case, spaces or underscores."""
    if name in classes:
        return classes.index(name)
    key = _folded(name)
    return next((label for label, other in enumerate(classes) if _folded(other) == key), None)


@dataclass(frozen=True)
class ClassTable:
    """Class names, with the stored value and the colour that stand for each.

    `ids` and `colours` map to an index into `names`, or to None for unlabelled pixels.
    """

    names: list[str]
    ids: dict[int, int | None]
    colours: dict[Colour, int | None] = field(default_factory=dict)
    source: str = "the classes given"  # for messages
    file: Path | None = None
    alternative: "ClassTable | None" = None  # a less likely reading of the same file
    is_exact: bool = False  # it says what every stored value means, so nothing is inferred

    def check_limits(self) -> None:
        """Raise a `DataError` if there are too many classes, or a name is too long."""
        if len(self.names) > MOST_CLASSES:
            finding = f"{len(self.names):,} classes are over the limit of {MOST_CLASSES:,}"
            raise DataError([Fault(self.source, finding, "Name classes, and not single objects.")])
        for name in (name for name in map(str, self.names) if len(name) > LONGEST_NAME):
            finding = f"the name {name[:30]!r}... is over the limit of {LONGEST_NAME:,} characters"
            raise DataError([Fault(self.source, finding, "Shorten it.")])

    @classmethod
    def from_ids(cls, names: Mapping[int, str], source: str, *, void: Iterable[int] = ()) -> Self:
        """Make a table from each class's stored value. Other values in `void` are unlabelled."""
        ids = dict.fromkeys(void) | {value: index for index, value in enumerate(names)}
        return cls(list(names.values()), ids, source=source)

    @classmethod
    def from_names(cls, names: Iterable[str], source: str, *, void: Iterable[int] = ()) -> Self:
        """Make a table whose classes are stored as 0, 1, 2 and so on."""
        return cls.from_ids(dict(enumerate(names)), source, void=void)


NO_TABLE = ClassTable([], {})
