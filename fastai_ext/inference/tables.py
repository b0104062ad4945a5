"""The tables that `predict` adds to. An image has its rows for as long as its mask is there."""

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

__all__ = ["TABLE", "Entry", "add_entries", "earlier_entries"]


class Entry(NamedTuple):
    """One image's part of a table.

    Args:
        masks: The comment in each of its masks, by the path from the table's folder.
        lines: Its rows, as CSV.
    """

    masks: dict[str, str]
    lines: str

    @property
    def key(self) -> str:
        """The first mask, by which the image is known."""
        return next(iter(self.masks))


def _ledger(table: Path) -> dict[str, Any] | None:
    """Return what the hidden file says: the table's signatures, its header and its entries."""
    try:
        return json.loads(checksum_path(table).read_bytes())
    except (FileNotFoundError, ValueError):  # 0.2.0 wrote only the signatures, as text
        return None


def _check(table: Path) -> str | None:
    if (ledger := _ledger(table)) is None:
        return "has no record of its masks, so it can't be added to"
    is_ours = signature_of(table.read_bytes()) in ledger["signatures"]
    return None if is_ours else "was edited after it was predicted"


TABLE = Signature(rb"\A(\xef\xbb\xbf)?image,(width,height|class,pixels|verdict,score)\b", _check)


def earlier_entries(table: Path, header: Sequence[str], masks: Collection[Path]) -> list[Entry]:
    """Return the entries that a table keeps, if it gets those of `masks` under this `header`.

    Raises:
        InputError: It has entries of other masks, under another header.
    """
    if not table.exists() or (ledger := _ledger(table)) is None:
        return []
    entries = _current(table, [Entry(*entry) for entry in ledger["entries"]])
    if ledger["header"] == list(header):
        return entries
    if any(table.parent / entry.key not in masks for entry in entries):
        finding = "has rows from a model of other classes, or in another unit."
        raise InputError(printable(f"{table} {finding} Move it, or write to another place."))
    return []


def _current(table: Path, entries: list[Entry]) -> list[Entry]:
    return [
        entry
        for entry in entries
        if all(comment_of(table.parent / mask) == it for mask, it in entry.masks.items())
    ]


def add_entries(
    table: Path, header: Sequence[str], masks: Collection[Path], entries: list[Entry]
) -> None:
    """Write the `entries` of those `masks` that were predicted, and keep other commands' ones."""
    with locked(table):
        if finding := TABLE.objection(table):  # since the plan was made
            raise InputError(printable(f"{table} {finding}. Move it, and predict again."))
        every = [*earlier_entries(table, header, masks), *_current(table, entries)]
        entries = [*{entry.key: entry for entry in every}.values()]
        content = encode_csv([header]) + "".join(entry.lines for entry in entries).encode()
        content = content if content.isascii() else "\ufeff".encode() + content  # for Excel
        # Both signatures hold until the next time, so a kill between the two files loses nothing.
        versions = [content, table.read_bytes()] if os.path.isfile(table) else [content]
        signatures = [*map(signature_of, versions)]
        ledger = {"signatures": signatures, "header": header, "entries": entries}
        remove_leftovers(table, checksum_path(table))
        write_text(checksum_path(table), json.dumps(ledger))
        write_bytes(table, content)
