"""Text files that list an image and its mask on each line, or only the names in a split."""

import os
import re
from collections import Counter
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from fastai_ext.base.tables import Row, name_spellings, read_rows
from fastai_ext.data.formats.layout import Layout, Pairing, other_splits, split_name
from fastai_ext.data.listing import READABLE_SUFFIXES, unreadable_ending
from fastai_ext.data.manifest import DataOptions, Source
from fastai_ext.data.pair import Pair
from fastai_ext.errors import Fault
from fastai_ext.imaging.decoding import IMAGE_SUFFIXES

__all__ = ["SUFFIXES", "is_image_name", "lists_of", "read", "read_list", "split_by_lists"]

SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
_MASK_WORD = re.compile("mask|label|^gt|truth|ann|seg|target", re.IGNORECASE)
_IMAGE_WORD = re.compile("im|photo|input|rgb|file|path", re.IGNORECASE)


def read(source: Source, root: Path, options: DataOptions) -> Layout:
    """Read the lists of pairs."""
    splits: dict[str, Pairing] = {}
    for path, split in lists_of(source, root).items():
        splits |= read_list(path, split)
    return Layout(source, root, splits)


def lists_of(source: Source, root: Path) -> dict[Path, str]:
    """Return the source's lists that are there, and those of new splits, each with its split."""
    lists = dict(source.lists)
    for name in source.lists if source.takes_new_splits else ():
        new = other_splits(root, name).items()
        lists |= {path: split for split, path in new if split not in source.lists.values()}
    return {root / name: split for name, split in lists.items() if (root / name).is_file()}


def split_by_lists(layout: Layout) -> Layout:
    """Divide the one split by the source's lists of names, if it has one for training."""
    lists = lists_of(layout.source, layout.root)
    if "train" not in lists.values():
        return layout
    everything, splits = layout.splits["train"], {}
    pairs = {pair.name: pair for pair in everything.pairs}
    stems = Counter(name.rpartition("/")[2] for name in pairs)  # a list may leave out the folders
    pairs |= {stem: it for it in everything.pairs if stems[stem := it.name.rpartition("/")[2]] == 1}
    remedy = "Restore the files, or take the name off the list."
    for path, split in lists.items():
        pairing = splits[split] = Pairing()
        for name in (_listed_name(row.text, pairs) for row in read_rows(path)):
            if name in pairs:
                pairing.pairs.append(pairs[name])
            elif split != "test":  # VOC doesn't publish its test masks
                pairing.faults.append(Fault(str(path), f"lists {name}, which has no pair", remedy))
    splits["train"].faults += everything.faults
    return replace(layout, splits=splits)


def _listed_name(line: str, known: Container[str]) -> str:
    """Return the pair that a line names: by its stem, its file's name, or its first word."""
    first = next(iter(line.split()), line)
    forms = line, os.path.splitext(line)[0], os.path.splitext(os.path.basename(line))[0]
    spellings = (name for form in (*forms, first) for name in name_spellings(form))
    return next((name for name in spellings if name in known), first)


def read_list(path: Path, default: str) -> dict[str, Pairing]:
    """Return a list's pairs by their split, which is `default` unless a column names it."""
    rows = [row if len(row.cells) > 1 else _split_at_spaces(row) for row in read_rows(path)]
    mask_first = False
    while rows and not any(map(is_image_name, rows[0].cells)):  # a title or a header
        mask_first = _has_mask_first(rows.pop(0).cells)

    splits: dict[str, Pairing] = {}
    column = next((i for row in rows for i, cell in enumerate(row.cells) if split_name(cell)), None)
    for number, line, cells in rows:
        names = [cell.replace("\\", "/") for cell in _file_cells(cells)]
        names = names[::-1] if mask_first else names
        files = [_on_disk(path.parent, name) for name in names]
        split = default if column is None else split_name("".join(cells[column : column + 1]))
        pairing = splits.setdefault(split or default, Pairing())
        if len(names) != 2:
            remedy = "Give an image and its mask on each line, and quote paths that have spaces."
            pairing.faults.append(Fault(str(path), f"line {number} is {line!r}", remedy))
        elif split is None:
            finding = f"line {number} names no split: {line!r}"
            pairing.faults.append(Fault(str(path), finding, "Write train, val or test there."))
        elif missing := [file for file in files if not os.path.isfile(file)]:
            finding = f"line {number} names {missing[0]}, which isn't there"
            pairing.faults.append(Fault(str(path), finding, "Paths are relative to the list."))
        else:
            pairing.pairs.append(Pair(os.path.splitext(names[0])[0], files[0], files[1]))
    return splits


def _split_at_spaces(row: Row) -> Row:
    """Split at the spaces and tabs that stand outside double quotes."""
    words = re.findall(r'"([^"]+)"|(\S+)', row.text)
    return row._replace(cells=[quoted or bare for quoted, bare in words])


def is_image_name(cell: str) -> bool:
    """Return whether a text ends as an image file's name does."""
    return os.path.splitext(cell)[1].lower() in READABLE_SUFFIXES or bool(unreadable_ending(cell))


def _file_cells(cells: list[str]) -> list[str]:
    """Return the cells that name files. Beside two images, an array or a DICOM is a remark."""
    ordinary = [cell for cell in cells if os.path.splitext(cell)[1].lower() in IMAGE_SUFFIXES]
    return ordinary if len(ordinary) > 1 else list(filter(is_image_name, cells))


def _has_mask_first(header: list[str]) -> bool:
    files = [cell for cell in header if _MASK_WORD.search(cell) or _IMAGE_WORD.search(cell)]
    return [bool(_MASK_WORD.search(cell)) for cell in files[:2]] == [True, False]


def _on_disk(folder: Path, name: str) -> Path:
    """Return the file, however its accents are stored."""
    files = (folder / spelling for spelling in name_spellings(name))
    return next(filter(os.path.isfile, files), folder / name)
