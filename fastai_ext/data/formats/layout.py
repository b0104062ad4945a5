"""What a reader is given and what it returns, and the names of splits."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fastai_ext.base.files import PathLike
from fastai_ext.data.discover.labels.classes import ClassTable
from fastai_ext.data.discover.pairing import Pairing
from fastai_ext.data.listing import holds_only_runs, is_hidden
from fastai_ext.data.words import words_in
from fastai_ext.errors import DataError, Fault

__all__ = ["Layout", "Search", "split_folders", "split_name", "split_word", "subfolders"]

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
    classes: PathLike | Sequence[str] | None = None
    threshold: int | None = None
    skip_unpaired: bool = False
    run_classes: list[str] | None = None  # set if a run has begun on this very data

    def names_other_folders(self, images: str, masks: str) -> bool:
        """Return whether the user has named other folders than these, which are in lower case."""
        named = ((self.images, images), (self.masks, masks))
        return any(own is not None and Path(own.lower()) != Path(usual) for own, usual in named)


@dataclass
class Layout:
    """The pairs of each split, and what the reader knows about their labels."""

    name: str
    splits: dict[str, Pairing] = field(default_factory=dict)
    table: ClassTable | None = None  # the format's own classes
    ids_are_known: bool = False  # the masks hold exactly that table's ids, so nothing is inferred
    lone_images_are_normal: bool = False
    applies_threshold: bool = False  # to each file of a composed mask, so the rules must not
    notes: list[str] = field(default_factory=list)  # what the reader decided
    doubts: list[str] = field(default_factory=list)  # notes that the user is also warned of
    root: Path = Path()
    search: Search = Search(Path())

    def __post_init__(self) -> None:
        if self.ids_are_known and self.table is None:
            raise ValueError(f"The {self.name} reader sets ids_are_known, so it must give a table.")


def split_name(name: str) -> str | None:
    """Return "train", "val" or "test" for any of their usual names."""
    word = re.sub(r"[ _-]?(set|20\d\d)$", "", name.lower())
    return next((split for split, names in _SPLITS.items() if word in names), None)


def split_word(name: str) -> tuple[str | None, str]:
    """Return the split in a name such as `train_frames`, or None, and the other words."""
    words = words_in(name)
    splits = set(filter(None, map(split_name, words)))
    others = "_".join(word for word in words if not split_name(word))
    return splits.pop() if len(splits) == 1 else None, others


def split_folders(folder: Path) -> dict[str, Path]:
    """Return the subfolders that are named as splits, or raise if two are the same split."""
    found: dict[str, Path] = {}
    for name, path in subfolders(folder).items():
        if (split := split_name(name)) and found.setdefault(split, path) != path:
            finding = f"and {found[split].name} are both the {split} split"
            raise DataError([Fault(str(path), finding, "Merge them, or rename one.")])
    return found


def subfolders(folder: Path) -> dict[str, Path]:
    """Return a folder's visible subfolders, except runs, by their names in lower case."""
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir())
    visible = (folder / name for name in names if not is_hidden(name))
    return {path.name.lower(): path for path in visible if not holds_only_runs(path)}
