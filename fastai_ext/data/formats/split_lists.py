"""Divide one folder's pairs into splits, by files that list their names."""

import os
from collections.abc import Container
from pathlib import Path

from fastai_ext.base.tables import name_spellings, read_rows
from fastai_ext.data.discover.pairing import Pairing
from fastai_ext.errors import Fault

__all__ = ["split_by_lists"]


def split_by_lists(everything: Pairing, lists: dict[str, Path]) -> dict[str, Pairing]:
    """Return the pairs that each split's list names. With no list, all are for training."""
    pairs, splits = {pair.name: pair for pair in everything.pairs}, {}
    for split, path in lists.items():
        if path.is_file():
            names = [_listed_name(row.text, pairs) for row in read_rows(path)]
            splits[split] = Pairing([pairs[name] for name in names if name in pairs])
            if split != "test":  # VOC doesn't publish its test masks
                remedy = "Restore the files, or take the name off the list."
                absent = [name for name in names if name not in pairs]
                splits[split].faults += [
                    Fault(str(path), f"lists {name}, which has no pair", remedy) for name in absent
                ]
    if "train" not in splits:
        return {"train": everything}
    splits["train"].faults += everything.faults
    return splits


def _listed_name(line: str, known: Container[str]) -> str:
    """Return the pair that a line names: by its stem, its file's name, or its first word."""
    first = next(iter(line.split()), line)
    forms = line, os.path.splitext(line)[0], os.path.splitext(os.path.basename(line))[0]
    spellings = (name for form in (*forms, first) for name in name_spellings(form))
    return next((name for name in spellings if name in known), first)
