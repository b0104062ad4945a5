"""What was guessed about a data set, stored so that it is never guessed again."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict

from fastai_ext.base.limits import LABEL_VALUES
from fastai_ext.data.held_out import group_pattern, parse_fold
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.errors import InputError

__all__ = ["DataOptions", "Decoder", "Manifest", "Source", "file_hash", "name_within"]

Decoder = Literal["auto", "pillow_rgb"]  # the latter reads TIFFs as the first release did


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """What the user has said about a data set. `open_dataset` describes each option.

    Raises:
        InputError: An option is out of range.
    """

    classes: Path | list[str] | None = None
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


@dataclass(frozen=True)
class Source:
    """How a data set's pairs are found."""

    reader: str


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


def name_within(root: Path, path: Path) -> str:
    """Return a path relative to `root` if it lies within, or else in full."""
    full, folder = Path(os.path.abspath(path)), os.path.abspath(root)
    return (full.relative_to(folder) if full.is_relative_to(folder) else full).as_posix()


def file_hash(path: Path) -> str | None:
    """Return a hash of a file's bytes, or None if it isn't there."""
    return hashlib.sha256(path.read_bytes()).hexdigest()[:24] if os.path.isfile(path) else None
