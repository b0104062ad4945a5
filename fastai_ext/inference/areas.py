"""The table of each image's pixels of each class. It has a row for as long as the mask is there."""

import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastai_ext.base.files import (
    Signature,
    encode_csv,
    locked,
    remove_leftovers,
    write_bytes,
    write_text,
)
from fastai_ext.data.predicted import checksum_path, comment_of, signature_of
from fastai_ext.errors import InputError, printable

__all__ = ["AREAS", "AreaRow", "add_areas", "earlier_rows"]


class AreaRow(NamedTuple):
    """A mask's path from the table's folder, the comment that tells it from others, and its row."""

    mask: str
    comment: str
    cells: list[object]


def _ledger(table: Path) -> dict[str, Any] | None:
    """Return what the hidden file says: the table's signatures, its classes and its rows."""
    try:
        return json.loads(checksum_path(table).read_bytes())
    except (FileNotFoundError, ValueError):  # 0.2.0 wrote only the signatures, as text
        return None


def _check(table: Path) -> str | None:
    if (ledger := _ledger(table)) is None:
        return "has no record of its masks, so it can't be added to"
    is_ours = signature_of(table.read_bytes()) in ledger["signatures"]
    return None if is_ours else "was edited after it was predicted"


AREAS = Signature(rb"\A(\xef\xbb\xbf)?image,width,height,", _check)


def earlier_rows(table: Path, classes: Sequence[str], masks: Collection[Path]) -> list[AreaRow]:
    """Return the rows that a table keeps, if it gets those of `masks` with these `classes`.

    Raises:
        InputError: It has rows of other masks, with other classes.
    """
    if not table.exists() or (ledger := _ledger(table)) is None:
        return []
    rows = _current(table, [AreaRow(*row) for row in ledger["rows"]])
    if ledger["classes"] == list(classes):
        return rows
    if any(table.parent / row.mask not in masks for row in rows):
        remedy = "Move it, or write to another place."
        raise InputError(printable(f"{table} has the areas of a model of other classes. {remedy}"))
    return []


def _current(table: Path, rows: list[AreaRow]) -> list[AreaRow]:
    return [row for row in rows if comment_of(table.parent / row.mask) == row.comment]


def add_areas(
    table: Path, classes: Sequence[str], masks: Collection[Path], rows: list[AreaRow]
) -> None:
    """Write the `rows` of those `masks` that were predicted, and keep other commands' rows."""
    with locked(table):
        if finding := AREAS.objection(table):  # since the plan was made
            raise InputError(printable(f"{table} {finding}. Move it, and predict again."))
        every = [*earlier_rows(table, classes, masks), *_current(table, rows)]
        rows = [*{row.mask: row for row in every}.values()]
        header = ["image", "width", "height", *classes]
        content = encode_csv([header, *(row.cells for row in rows)], bom=True)
        # Both signatures hold until the next time, so a kill between the two files loses nothing.
        versions = [content, table.read_bytes()] if os.path.isfile(table) else [content]
        ledger = {"signatures": [*map(signature_of, versions)], "classes": classes, "rows": rows}
        remove_leftovers(table, checksum_path(table))
        write_text(checksum_path(table), json.dumps(ledger))
        write_bytes(table, content)
