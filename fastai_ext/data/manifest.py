"""What was guessed about a data set, stored so that it is never guessed again."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict

from fastai_ext.base.limits import LABEL_VALUES
from fastai_ext.data.held_out import group_pattern, parse_fold
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.errors import InputError

__all__ = [
    "DataOptions",
    "Decoder",
    "Layers",
    "Manifest",
    "PairingRule",
    "Side",
    "Sides",
    "Source",
    "name_within",
]

Decoder = Literal["auto", "pillow_rgb"]  # the latter reads TIFFs as the first release did
Side = Literal["train", "val", "neither"]
Sides = dict[Side, str]  # short hashes of each side's images or named groups, between spaces


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """What the user has said about a data set. `open_dataset` describes each option.

    Raises:
        InputError: An option is out of range.
    """

    classes: list[str] | Path | None = None  # in this order, or pydantic 2.7 dumps a list as a path
    ignore_index: int | None = None
    label_map: dict[int, int | None] | None = None
    first_label: int = 0
    threshold: int | None = None
    mask_suffix: str | None = None
    skip_unpaired: bool = False
    val_share: float = 0.2
    seed: int = 0
    images: str | None = None
    masks: str | None = None
    fold: str | None = None
    group: str | None = None
    overlapping: bool | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.val_share < 1:
            raise InputError(f"val_share must be at least 0 and below 1, not {self.val_share}.")
        for name, value in (("ignore_index", self.ignore_index), ("first_label", self.first_label)):
            if value is not None and not LABEL_VALUES.start <= value < LABEL_VALUES.stop:
                raise InputError(
                    f"{name}={value} is beyond the 32 bits of a label. Give the value that the "
                    "masks hold; the largest uint32 is read as -1."
                )
        if self.fold is not None:
            parse_fold(self.fold)
        if self.group is not None:
            group_pattern(self.group)


@dataclass(frozen=True, kw_only=True)
class PairingRule:
    """How the names of an image and its mask correspond: by a suffix, or else by their words."""

    image_suffix: str = ""
    mask_suffix: str = ""
    by_words: bool = False  # as image_7 and gt_7, which are equal but for the words below
    image_words: tuple[str, ...] = ()
    mask_words: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()  # the words or extensions of masks that lie among their images


@dataclass(frozen=True, kw_only=True)
class Layers:
    """How an image's several mask files make one mask."""

    in_folders: bool = False  # whether a folder names each layer, and not the file
    ids: dict[str, int] | None = None  # the value to draw for each name; objects have none
    blanks: bool = False  # whether an image with no file is all background


@dataclass(frozen=True, kw_only=True)
class Source:
    """How a data set's pairs are found. Its paths start at `folder_at` the root."""

    reader: str  # a key of `READERS` or of `FORMATS`
    name: str  # the layout, in words
    folder: str = "."  # such as an archive's own folder
    is_apart: bool = False  # whether a root that is a file lies in a folder beside the images'
    splits: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # images and masks
    rules: dict[str, PairingRule] = field(default_factory=dict)  # by the masks' folder
    layers: Layers | None = None
    lists: dict[str, str] = field(default_factory=dict)  # each file of pairs or names: its split
    takes_new_splits: bool = False  # those that are named as the training split is
    skips_lone_images: bool = False
    along_rows: bool | None = None  # the direction of run lengths, where the format leaves it open
    guessed_classes: bool = False  # only guessing gives its class table, and the reader doesn't

    def folder_at(self, root: Path) -> Path:
        """Return the folder at which the paths start, given the data's folder or file."""
        if root.is_dir():
            return root / self.folder if (root / self.folder).is_dir() else root
        return Path(os.path.normpath(root.parent / "..")) if self.is_apart else root.parent


class Manifest(BaseModel):
    """How a data set is read: `open_dataset` guesses it, and `open_manifest` follows it.

    It holds rules, and names that are relative to the data's root. So files that are added later
    are found, and the set may move. Store `model_dump(mode="json")`, and read it back with
    `model_validate`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    source: Source
    options: DataOptions  # with the rule for the split
    labels: Annotated[LabelScheme, AfterValidator(LabelScheme.checked)]
    class_file_hash: str | None = None  # of `labels.class_file`
    bands: int
    decoder: Decoder = "auto"
    mask_decoder: Decoder = "auto"
    byte_white: float = 1.0  # what a byte's 255 is in the units of the set's deep images
    is_early: bool = False  # whether 0.1 or 0.2 began the run, whose split and pixels it keeps
    sides: Sides = {}  # where the hold-out put each image, so that none ever changes sides
    overlapping: bool = False  # whether a mask is read as a plane for each class but the background
    others: list["Manifest"] = []  # of the sets that are joined to this one


def name_within(root: Path, path: Path) -> str:
    """Return a path relative to `root` if it lies within, or else in full."""
    if not path.is_relative_to(root):
        path, root = Path(os.path.abspath(path)), Path(os.path.abspath(root))
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
