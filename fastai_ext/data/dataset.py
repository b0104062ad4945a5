"""Open a segmentation data set, checking every file first."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastai_ext.data.classes import ClassTable, find_class_file, read_class_table
from fastai_ext.data.labels import LabelOptions, LabelReader, decide_labels
from fastai_ext.data.layouts import Layout, children, folder_layout, split_name
from fastai_ext.data.lists import list_layout, with_listed_splits
from fastai_ext.data.pairing import Pair, list_images
from fastai_ext.data.public import public_layout
from fastai_ext.data.scan import Facts, scan_pairs
from fastai_ext.errors import DataError, Fault, InputError, some
from fastai_ext.files import PathLike
from fastai_ext.images import read_image, read_mask
from fastai_ext.notebooks import paragraph, swatch, table
from fastai_ext.palette import Palette, default_palette
from fastai_ext.preprocessing import as_tensor
from fastai_ext.rng import derive_seed

__all__ = ["SegmentationData", "Split", "open_dataset"]


class Split(Dataset[tuple[Tensor, Tensor]]):
    """`(image, mask)` pairs: `(3,H,W)` uint8, or 0-1 from deep files, and `(H,W)` labels."""

    def __init__(self, facts: Mapping[Pair, Facts], reader: LabelReader) -> None:
        self.pairs, self.facts, self.reader = list(facts), list(facts.values()), reader

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pair = self.pairs[index]
        mask = self.reader.read(read_mask(pair.mask), self.facts[index], str(pair.mask))
        return as_tensor(read_image(pair.image)), torch.from_numpy(mask)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Each pair's height and width."""
        return [(facts.height, facts.width) for facts in self.facts]

    def class_pixels(self) -> np.ndarray:
        """Return the number of pixels of each class, from the scan."""
        totals = np.zeros(len(self.reader.classes), np.int64)
        for facts in self.facts:
            labels = self.reader.meanings(facts.kind, facts.values, facts.colours)
            for label, count in zip(labels, facts.counts, strict=True):
                if label != self.reader.ignore_index:
                    totals[label] += count
        return totals


@dataclass(frozen=True, repr=False)
class SegmentationData:
    """A checked data set. `data["train"]`, `["val"]` and perhaps `["test"]` are its splits.

    `notes` says what was decided for you, such as the meaning of 255.
    """

    splits: Mapping[str, Dataset]
    classes: list[str]
    ignore_index: int = 255
    colours: Palette | None = None
    root: Path = Path()
    layout: str = "your own"
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        splits = {split_name(name) or name: it for name, it in self.splits.items()}
        object.__setattr__(self, "splits", splits)

    def __getitem__(self, name: str) -> Dataset:
        if (split := split_name(name) or name) not in self.splits:
            raise _NoSuchSplit(f"{self.root} has no {name!r} split, only {some(self.splits)}.")
        return self.splits[split]

    def __iter__(self) -> Iterator[str]:
        return iter(self.splits)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(it)} {name}" for name, it in self.splits.items())  # type: ignore[arg-type]
        return "\n".join([f"{self.root}: {len(self.classes)} classes; {sizes}", *self.notes])

    def _repr_html_(self) -> str:
        sizes = [[len(split) for split in self.splits.values()]]  # type: ignore[arg-type]
        named = enumerate(zip(self.classes, self.palette, strict=True))
        return "".join(
            [
                paragraph(f"{self.root} ({self.layout} layout) has these images:"),
                table(self.splits, sizes),
                paragraph(
                    f"{len(self.classes)} classes:",
                    *(swatch(colour, f"{label} {name}") for label, (name, colour) in named),
                ),
                *map(paragraph, self.notes),
            ]
        )

    @property
    def palette(self) -> Palette:
        """A colour for each class: the class file's, or else distinct ones."""
        return self.colours or default_palette(len(self.classes))


class _NoSuchSplit(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError would quote the message


def open_dataset(
    root: PathLike,
    *,
    classes: PathLike | Sequence[str] | None = None,
    ignore_index: int | None = None,
    label_map: Mapping[int, int | None] | None = None,
    first_label: int = 0,
    threshold: int | None = None,
    mask_suffix: str | None = None,
    skip_unpaired: bool = False,
    val_share: float = 0.2,
    seed: int = 0,
) -> SegmentationData:
    """Check every file under `root`, a folder or a list of pairs, and return the data set.

    All faults are raised together as one `DataError`. Nothing is written under `root`.

    Args:
        classes: The class file or the names, if `root` has no class file of a usual name.
        ignore_index: The stored value of unlabelled pixels, if not 255.
        label_map: Stored values to class ids, or to None for unlabelled. Others keep their meaning.
        first_label: 1 if the first class is stored as 1. Then 0 is unlabelled.
        threshold: The grey level from which a pixel of a black-and-white mask is the object.
        mask_suffix: What follows an image's stem in its mask's name.
        skip_unpaired: Leave out the images that have no mask.
        val_share, seed: The size and the draw of the validation split, where there is none.
    """
    root = Path(root).expanduser()
    if not 0 <= val_share < 1:
        raise InputError(f"val_share must be at least 0 and below 1, not {val_share}.")
    if not root.exists():
        raise DataError([Fault(str(root), "doesn't exist", "Check the path.")])
    is_folder = root.is_dir()
    root, layout = _find_layout(root, mask_suffix)
    faults, notes = _pairing_faults(layout, skip_unpaired)
    try:
        table = _class_table(root, classes, layout)
    except DataError as error:
        raise DataError([*error.faults, *faults]) from None

    facts, damaged = scan_pairs(root, [pair for it in layout.splits.values() for pair in it.pairs])
    if table is not None and table is layout.table:
        if {value for it in facts.values() for value in it.values} == {0, 255}:
            table = None  # the folders are borrowed, and the masks are black and white
        else:
            notes.append(f"There is no class file, so the labels are {table.source}.")
    options = LabelOptions(
        ignore_index=ignore_index, label_map=label_map, first_label=first_label, threshold=threshold
    )
    reader, unreadable = decide_labels(facts, table, options)
    if faults := [*faults, *damaged, *unreadable]:
        raise DataError(faults)
    if table is None and threshold is None:
        warnings.warn(f"{reader.notes[0]} To name them, add a classes.txt.", stacklevel=2)

    pairs = {name: it.pairs for name, it in layout.splits.items() if it.pairs}
    if "train" in pairs and "val" not in pairs and val_share:
        pairs["train"], pairs["val"] = _hold_out(pairs["train"], val_share, seed)
        notes.append(f"There is no validation split: {len(pairs['val'])} image(s) are held out.")
        if is_folder and layout.table is None and (unused := _unused_folders(root, layout)):
            notes.append(f"The images in {some(unused)} are in no split. Is one of them val?")
            warnings.warn(notes[-1], stacklevel=2)
    splits: dict[str, Dataset] = {
        name: Split({pair: facts[pair] for pair in pairs[name]}, reader)
        for name in ("train", "val", "test")
        if name in pairs
    }
    colours = {label: rgb for rgb, label in (table.colours if table else {}).items()}
    has_colours = colours.keys() >= set(range(len(reader.classes)))
    palette = [colours[label] for label in range(len(reader.classes))] if has_colours else None
    notes = [*reader.notes, *notes]
    return SegmentationData(
        splits, reader.classes, reader.ignore_index, palette, root, layout.name, notes
    )


def _find_layout(root: Path, mask_suffix: str | None) -> tuple[Path, Layout]:
    if root.is_file():
        if (listed := list_layout(root)) is None or not listed.splits:
            raise DataError([Fault(str(root), "lists no pairs", "Pass the data set's folder.")])
        return root.parent, listed
    if layout := public_layout(root, mask_suffix) or list_layout(root):
        return root, layout
    try:
        return root, with_listed_splits(folder_layout(root, mask_suffix), root)
    except DataError:
        wrapped = list(children(root).values())
        if len(wrapped) != 1 or not children(wrapped[0]):
            raise
    return _find_layout(wrapped[0], mask_suffix)  # an archive's own folder, such as VOCdevkit


def _unused_folders(root: Path, layout: Layout) -> list[Path]:
    used = {
        file.parent
        for it in layout.splits.values()
        for file in (*it.lone_images, *it.lone_masks, *(x for pair in it.pairs for x in pair[1:]))
    }
    return sorted({file.parent for file in list_images(root)} - used - {root})


def _pairing_faults(layout: Layout, skip_unpaired: bool) -> tuple[list[Fault], list[str]]:
    faults, notes = [], []
    remedy = "Add the mask, set mask_suffix if it is named otherwise, or set skip_unpaired=True."
    for name, pairing in layout.splits.items():
        faults += pairing.faults
        lone = pairing.lone_images
        unlabelled_test = name == "test" and not pairing.pairs and not pairing.lone_masks
        skips = (skip_unpaired or layout.lone_images_are_normal) and pairing.pairs
        if lone and (skips or unlabelled_test):
            notes.append(f"{len(lone)} {name} image(s) without a mask are left out.")
        else:
            faults += [Fault(str(image), "has no mask", remedy) for image in lone]
        if pairing.lone_masks:
            count, names = len(pairing.lone_masks), some(pairing.lone_masks, 3)
            notes.append(f"{count} mask(s) have no image, and are left out: {names}.")
            warnings.warn(notes[-1], stacklevel=3)
    return faults, notes


def _class_table(
    root: Path, classes: PathLike | Sequence[str] | None, layout: Layout
) -> ClassTable | None:
    if classes is not None and not isinstance(classes, str | os.PathLike):
        if not classes:
            raise InputError("classes is empty. Name them, or leave it out.")
        table = ClassTable.of(list(classes))
    elif path := find_class_file(root) if classes is None else Path(classes):
        table = read_class_table(path)
    else:
        return layout.table
    if (public := layout.table) and len(table.names) == len(public.names):
        is_in_order = all(value == label for value, label in table.ids.items() if label is not None)
        if is_in_order or table.ids.items() <= public.ids.items():
            return replace(table, ids=public.ids)  # new names for the public set's own labels
    return table


def _hold_out(pairs: list[Pair], share: float, seed: int) -> tuple[list[Pair], list[Pair]]:
    """Split by a hash of each name, so that adding files moves none of the others."""
    draws = {pair: derive_seed(seed, pair.name) / 2**63 for pair in pairs}
    ranked = sorted(pairs, key=draws.__getitem__)
    count = sum(draw < share for draw in draws.values())
    held = set(ranked[: min(max(count, 1), len(pairs) - 1)])  # a tiny set needs one on each side
    return [pair for pair in pairs if pair not in held], [pair for pair in pairs if pair in held]
