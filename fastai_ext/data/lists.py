"""Read a data set that is given as lists of pairs."""

import os
import re
import unicodedata
from collections.abc import Container
from pathlib import Path

from fastai_ext.data.layouts import Layout, split_name
from fastai_ext.data.pairing import Pair, Pairing
from fastai_ext.errors import Fault
from fastai_ext.images import IMAGE_SUFFIXES
from fastai_ext.tables import read_lines, split_rows

__all__ = ["list_layout", "split_by_lists", "with_listed_splits"]

_MASK_WORD = re.compile("mask|label|^gt|truth|ann|seg|target")
_IMAGE_WORD = re.compile("im|photo|input|rgb|file|path")


def list_layout(root: Path) -> Layout | None:
    """Read train.txt, val.txt and test.txt, or one list of all pairs, if `root` has such lists."""
    files = [root] if root.is_file() else sorted(root.iterdir())
    layout = Layout("lists of pairs")
    for path in files:
        split = split_name(path.stem.lower().removesuffix("_pairs").removesuffix("_list"))
        is_named = split or path == root or path.stem.lower() == "pairs"
        if is_named and path.suffix.lower() in (".txt", ".csv", ".tsv", ".lst"):
            for own_split, pairing in _read_list(path, split or "train").items():
                layout.splits[own_split] = pairing
    return layout if any(it.pairs for it in layout.splits.values()) or root.is_file() else None


def _is_image_name(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in IMAGE_SUFFIXES


def _words(line: str) -> list[str]:
    """Split at the spaces that stand outside double quotes."""
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]+)"|(\S+)', line)]


def _on_disk(folder: Path, name: str) -> Path:
    """Return the file, whether its accents are stored joined, or apart as macOS has them."""
    apart = folder / unicodedata.normalize("NFD", name)
    return apart if not (folder / name).is_file() and apart.is_file() else folder / name


def _split_column(rows: list[list[str]]) -> int | None:
    return next((i for cells in rows for i, cell in enumerate(cells) if split_name(cell)), None)


def _read_list(path: Path, default_split: str) -> dict[str, Pairing]:
    lines = read_lines(path)
    rows = [
        (number, line, cells if len(cells) > 1 else _words(line))
        for (_, line), (number, cells) in zip(lines, split_rows(lines), strict=True)
    ]
    mask_first = False
    while rows and not any(map(_is_image_name, rows[0][2])):  # a title or a header
        cells = [cell.lower() for cell in rows.pop(0)[2]]
        roles = [
            bool(mask) for it in cells if (mask := _MASK_WORD.search(it)) or _IMAGE_WORD.search(it)
        ]
        mask_first = roles[:2] == [True, False]

    splits: dict[str, Pairing] = {}
    column = _split_column([cells for *_, cells in rows])
    for number, line, cells in rows:
        names = [cell.replace("\\", "/") for cell in cells if _is_image_name(cell)]
        names = names[::-1] if mask_first else names
        files = [_on_disk(path.parent, name) for name in names]
        split = default_split if column is None else split_name("".join(cells[column : column + 1]))
        pairing = splits.setdefault(split or default_split, Pairing())
        if len(names) != 2:
            remedy = "Give an image and its mask on each line, and quote paths that have spaces."
            pairing.faults.append(Fault(str(path), f"line {number} is {line!r}", remedy))
        elif split is None:
            finding = f"line {number} names no split: {line!r}"
            pairing.faults.append(Fault(str(path), finding, "Write train, val or test there."))
        elif missing := [file for file in files if not file.is_file()]:
            finding = f"line {number} names {missing[0]}, which isn't there"
            pairing.faults.append(Fault(str(path), finding, "Paths are relative to the list."))
        else:
            pairing.pairs.append(Pair(os.path.splitext(names[0])[0], *files))
    return splits


def _listed_name(line: str, known: Container[str]) -> str:
    """Return the pair that a line names: by its stem, its file's name, or its first word."""
    spellings = (line, os.path.splitext(line)[0], os.path.splitext(os.path.basename(line))[0])
    return next((it for it in spellings if it in known), line.split()[0])


def split_by_lists(everything: Pairing, lists: dict[str, Path]) -> dict[str, Pairing]:
    """Deal pairs into splits by lists of their names. With no list, all are for training."""
    pairs, splits = {pair.name: pair for pair in everything.pairs}, {}
    for split, path in lists.items():
        if path.is_file():
            names = [_listed_name(line, pairs) for _, line in read_lines(path)]
            splits[split] = Pairing([pairs[name] for name in names if name in pairs])
            if split != "test":  # VOC keeps its test masks to itself
                remedy = "Restore the files, or take the name off the list."
                absent = [name for name in names if name not in pairs]
                splits[split].faults += [
                    Fault(str(path), f"lists {it}, which has no pair", remedy) for it in absent
                ]
    if "train" not in splits:
        return {"train": everything}
    splits["train"].faults += everything.faults
    return splits


def with_listed_splits(layout: Layout, root: Path) -> Layout:
    """Split a single folder of pairs by the names in train.txt, val.txt and test.txt, if any."""
    lists = {split: it for it in sorted(root.glob("*.txt")) if (split := split_name(it.stem))}
    if layout.splits.keys() != {"train"} or not {"train", "val"} <= lists.keys():
        return layout
    return Layout("folders, split by lists", split_by_lists(layout.splits["train"], lists))
