"""The folder that LabelMe converts each file to: img.png, label.png and label_names.txt."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastai_ext.base.tables import read_text
from fastai_ext.data.discover.pairing import Pairing
from fastai_ext.data.formats.annotated import IGNORED, class_name, class_table
from fastai_ext.data.formats.image_finder import ImageFinder
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.masks import file_key
from fastai_ext.data.pair import Pair
from fastai_ext.errors import DataError, Fault
from fastai_ext.imaging.decoding import RawMask, read_mask

__all__ = ["NAMES_FILE", "is_converted", "knows", "read"]

NAMES_FILE = "label_names.txt"


@dataclass(frozen=True)
class RenumberedMask:
    """A mask that numbers only its own classes. `values` has the set's number for each."""

    path: Path
    values: tuple[int, ...]
    dtype: type

    @property
    def name(self) -> str:
        return str(self.path)

    def read(self) -> RawMask:
        mask = read_mask(self.path)
        if mask.kind == "colour" or mask.values.min() < 0 or mask.values.max() >= len(self.values):
            finding = f"has values that the {len(self.values)} line(s) of {NAMES_FILE} don't name"
            raise DataError([Fault(self.name, finding, "Convert its JSON file again.")])
        return RawMask(np.array(self.values, self.dtype)[mask.values], "grey")

    def cache_key(self) -> Sequence[object]:
        return [*file_key(self.path), *self.values]


def is_converted(mask: Path) -> bool:
    """Return whether a mask is one whose numbers hold only for its own folder."""
    return mask.name == "label.png" and mask.with_name(NAMES_FILE).is_file()


def knows(path: Path, sample: str) -> bool:
    """Return whether a file is the list of names in a converted folder."""
    return path.name == NAMES_FILE and path.with_name("label.png").exists()


def read(files: Sequence[Path], finder: ImageFinder) -> Layout:
    """Read the folders of these lists of names, and number their classes alike."""
    names = {
        path: [class_name(line.strip() or "background") for line in read_text(path).splitlines()]
        for path in files
    }
    table, values = class_table([], set().union(*names.values()), f"the names in {NAMES_FILE}")
    dtype = np.uint8 if values[IGNORED] == 255 else np.int32
    splits: dict[str, Pairing] = {}
    for path, own in names.items():
        pairing = splits.setdefault(finder.split_of(path.parent) or "train", Pairing())
        mask = RenumberedMask(
            path.with_name("label.png"), tuple(map(values.__getitem__, own)), dtype
        )
        name = finder.pair_name(path.with_name("img.png")).removesuffix("/img")
        pairing.pairs.append(Pair(name.removesuffix("_json"), path.with_name("img.png"), mask))
    return Layout("LabelMe's converted folders", splits, table, ids_are_known=True)
