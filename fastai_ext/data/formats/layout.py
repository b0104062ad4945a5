"""What a reader returns, and the names of splits and their folders."""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from fastai_ext.data.classes import ClassTable
from fastai_ext.data.listing import holds_only_runs, is_hidden
from fastai_ext.data.manifest import PairingRule, Source
from fastai_ext.data.pair import Pair
from fastai_ext.data.words import words_in
from fastai_ext.errors import DataError, Fault

__all__ = [
    "TRAINING",
    "Layout",
    "Pairing",
    "other_splits",
    "split_folders",
    "split_name",
    "split_word",
    "subfolders",
]

TRAINING = re.compile("(?is)(.*)(?:training|train|trn)(.*)")  # a path that names that split
_SPLITS = {
    "train": ("train", "training", "trn"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}


@dataclass
class Pairing:
    """The pairs that were found in a split, and the files that were left over."""

    pairs: list[Pair] = field(default_factory=list)
    lone_images: list[Path] = field(default_factory=list)
    lone_masks: list[Path] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    rule: PairingRule | None = None  # how the names in two folders were matched
    has_spare_files: bool = False  # whether the masks' folder has files that are in no pair

    def only(self, files: list[Path]) -> Path:
        """Return the first of the files of one name, and note a fault if there is another."""
        if len(files) > 1:
            finding = f"has the same name as {files[1].name}"
            self.faults.append(Fault(str(files[0]), finding, "Remove or rename one of the two."))
        return files[0]


@dataclass
class Layout:
    """The pairs of each split, and what is known about their labels."""

    source: Source  # reading it gives these pairs again
    root: Path
    splits: dict[str, Pairing]
    table: ClassTable | None = None  # the format's own classes
    ids_are_known: bool = False  # the masks hold exactly that table's ids, so nothing is inferred
    overlapping: bool | None = None  # whether the classes overlap, if the files say so
    notes: list[str] = field(default_factory=list)  # what was decided
    warnings: list[str] = field(default_factory=list)  # notes that the user is also warned of
    faults: list[Fault] = field(default_factory=list)
    unreadable: list[Path] = field(default_factory=list)  # DICOM, NIfTI and HEIC files
    files: list[Path] = field(default_factory=list)  # the annotation and class files that were read

    @property
    def pairs(self) -> list[Pair]:
        """The pairs of all splits."""
        return [pair for pairing in self.splits.values() for pair in pairing.pairs]

    @property
    def lone_files(self) -> list[Path]:
        """The images and the masks that are in no pair."""
        return [
            file for each in self.splits.values() for file in each.lone_images + each.lone_masks
        ]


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


def other_splits(root: Path, name: str) -> dict[str, str]:
    """Return the paths in `root` that are named as one for training is, but for another split."""
    if not (match := TRAINING.fullmatch(name)):
        return {}
    head, tail = match.groups()
    paths = sorted(glob.glob(f"{glob.escape(head)}*{glob.escape(tail)}", root_dir=root))
    splits = {split_name(path[len(head) : len(path) - len(tail)]): path for path in paths}
    return {split: path for split, path in splits.items() if split and split != "train"}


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
    # The listing of the data's files names any folder that can't be read.
    visible = (folder / n for n in names if not is_hidden(n) and os.access(folder / n, os.R_OK))
    return {path.name.lower(): path for path in visible if not holds_only_runs(path)}
