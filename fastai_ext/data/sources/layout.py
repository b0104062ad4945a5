"""What a reader is given and what it returns, and the names of splits."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from fastai_ext.data.labels.classes import ClassTable
from fastai_ext.data.pairing import Pairing, is_hidden

__all__ = ["Layout", "Search", "split_name", "subfolders"]

_SPLITS = {
    "train": ("train", "training", "trn"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}


@dataclass(frozen=True)
class Search:
    """The folder in which to look, and what the user has said about its files."""

    root: Path
    mask_suffix: str | None = None
    images: str | None = None  # the name of the folder, within the set or within each split
    masks: str | None = None


@dataclass
class Layout:
    """The pairs of each split, and what the reader knows about their labels."""

    name: str
    splits: dict[str, Pairing] = field(default_factory=dict)
    table: ClassTable | None = None  # the format's own classes
    ids_are_known: bool = False  # the masks hold exactly that table's ids, so nothing is inferred
    lone_images_are_normal: bool = False

    def __post_init__(self) -> None:
        if self.ids_are_known and self.table is None:
            raise ValueError(f"The {self.name} reader sets ids_are_known, so it must give a table.")


def split_name(name: str) -> str | None:
    """Return "train", "val" or "test" for any of their usual names."""
    word = re.sub(r"[ _-]?(set|20\d\d)$", "", name.lower())
    return next((split for split, names in _SPLITS.items() if word in names), None)


def subfolders(folder: Path) -> dict[str, Path]:
    """Return a folder's visible subfolders, by their names in lower case."""
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir())
    return {name.lower(): folder / name for name in names if not is_hidden(name)}
