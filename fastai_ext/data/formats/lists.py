"""Text files that list an image and its mask on each line."""

import os
import re
from pathlib import Path

from fastai_ext.base.tables import Row, name_spellings, read_rows
from fastai_ext.data.discover.pairing import Pairing
from fastai_ext.data.formats.layout import Layout, Search, split_name, split_word
from fastai_ext.data.listing import READABLE_SUFFIXES, is_hidden, unreadable_ending
from fastai_ext.data.pair import Pair
from fastai_ext.errors import DataError, Fault, some
from fastai_ext.imaging.decoding import IMAGE_SUFFIXES

__all__ = ["read", "read_any", "read_file"]

_NAME = "lists of pairs"
_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
_MASK_WORD = re.compile("mask|label|^gt|truth|ann|seg|target", re.IGNORECASE)
_IMAGE_WORD = re.compile("im|photo|input|rgb|file|path", re.IGNORECASE)


def read(search: Search) -> Layout | None:
    """Read train.txt, val.txt and test.txt, or pairs.csv, if the folder has such lists."""
    if search.images is not None or search.masks is not None:
        return None
    splits: dict[str, Pairing] = {}
    for path in sorted(search.root.iterdir()):
        if _split_listed_in(path) or path.stem.lower() == "pairs":
            splits |= _read_list(path)
    # A column of arrays may hold anything, so such a list waits until the folders have been tried.
    pairs = (pair for split in splits.values() for pair in split.pairs)
    has_images = any(
        {file.suffix.lower() for file in pair.files} <= IMAGE_SUFFIXES for pair in pairs
    )
    return Layout(_NAME, splits) if has_images else None


def read_any(search: Search) -> Layout | None:
    """Read the folder's lists of pairs, whatever they are called."""
    splits: dict[str, Pairing] = {}
    paths = []
    for path in sorted(search.root.iterdir()):
        if is_hidden(path.name) or not _starts_with_pairs(path):
            continue
        own = _read_list(path, split_word(path.stem)[0])
        if any(split.pairs for split in own.values()):
            paths.append(path.name)
            if own.keys() & splits.keys():
                finding = f"has several lists of pairs: {some(paths)}"
                remedy = "Pass one in place of the folder, or put train and val in their names."
                raise DataError([Fault(str(search.root), finding, remedy)])
            splits |= own
    return (
        Layout(_NAME, splits, notes=[f"The pairs are those in {some(paths)}."]) if paths else None
    )


def _starts_with_pairs(path: Path) -> bool:
    """Return whether an early line names two files, so that other tables needn't be read."""
    if path.suffix.lower() not in _SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096).replace(b"\0", b"").decode("latin-1")  # endings are ASCII
    lines = (re.split(r"[\s,;|\"]", line) for line in start.splitlines())
    return any(sum(map(_is_image_name, words)) > 1 for words in lines)


def read_file(path: Path) -> Layout:
    """Read the one list that the user has named."""
    if not (splits := _read_list(path)):
        raise DataError([Fault(str(path), "lists no pairs", "Pass the data set's folder.")])
    return Layout(_NAME, splits)


def _split_listed_in(path: Path) -> str | None:
    return split_name(path.stem.lower().removesuffix("_pairs").removesuffix("_list"))


def _read_list(path: Path, default: str | None = None) -> dict[str, Pairing]:
    if path.suffix.lower() not in _SUFFIXES:
        return {}
    rows = [row if len(row.cells) > 1 else _split_at_spaces(row) for row in read_rows(path)]
    mask_first = False
    while rows and not any(map(_is_image_name, rows[0].cells)):  # a title or a header
        mask_first = _has_mask_first(rows.pop(0).cells)

    splits: dict[str, Pairing] = {}
    default = default or _split_listed_in(path) or "train"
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


def _is_image_name(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in READABLE_SUFFIXES or bool(unreadable_ending(cell))


def _file_cells(cells: list[str]) -> list[str]:
    """Return the cells that name files. Beside two images, an array or a DICOM is a remark."""
    ordinary = [cell for cell in cells if os.path.splitext(cell)[1].lower() in IMAGE_SUFFIXES]
    return ordinary if len(ordinary) > 1 else list(filter(_is_image_name, cells))


def _has_mask_first(header: list[str]) -> bool:
    files = [cell for cell in header if _MASK_WORD.search(cell) or _IMAGE_WORD.search(cell)]
    return [bool(_MASK_WORD.search(cell)) for cell in files[:2]] == [True, False]


def _on_disk(folder: Path, name: str) -> Path:
    """Return the file, however its accents are stored."""
    files = (folder / spelling for spelling in name_spellings(name))
    return next(filter(os.path.isfile, files), folder / name)
