"""A class table that leaves nothing to guess, whatever the classes are called."""

import csv
import io
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from fastai_ext.base.tables import plain, read_rows, read_text
from fastai_ext.data.discover.labels.classes import ClassTable
from fastai_ext.errors import DataError, Fault
from fastai_ext.imaging.palette import Palette

__all__ = ["exact_table_text", "read_exact_table"]

_HEADER = "id,name,role"
_FORM = "Write rows such as 0,sky,class and 255,void,unlabelled."


def exact_table_text(names: Sequence[str], void: int, colours: Palette | None) -> str:
    """Return the table of classes that are stored from 0, with `void` for unlabelled pixels."""
    rows = [[label, name, "class"] for label, name in enumerate(names)]
    rows.append([void, "void", "unlabelled"])
    for row, colour in zip(rows, colours or (), strict=False):
        row.append(f"#{bytes(colour).hex()}")
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return f"{_HEADER}{',shown as' * bool(colours)}\r\n{text.getvalue()}"


def read_exact_table(path: Path) -> ClassTable | None:
    """Read such a table, or return None if the file is of another form."""
    table = ClassTable([], {}, {}, str(path), path, is_exact=True)
    records = _records(path)
    if not any(plain(record["role"]) == "class" for record in records):  # a user's own column
        return None
    try:
        for record in records:
            value, role = int(record["id"].removesuffix(".0")), plain(record["role"])
            if role not in ("class", "unlabelled", "unlabeled") or value in table.ids:
                raise ValueError(f"{record['name']!r} has another role, or an earlier row's id")
            label = table.ids[value] = len(table.names) if role == "class" else None
            if label is not None:
                table.names.append(record["name"])
            if colour := record.get("shownas"):
                red, green, blue = bytes.fromhex(colour.removeprefix("#"))
                table.colours[red, green, blue] = label
    except ValueError as error:
        raise DataError([Fault(str(path), f"has a wrong row ({error})", _FORM)]) from error
    return table


def _records(path: Path) -> list[dict[str, str]]:
    """Return the rows under the header: to the letter, unless a spreadsheet has saved them anew."""
    rows, text = [row.cells for row in read_rows(path)], read_text(path)
    if text.startswith((f"{_HEADER}\r", f"{_HEADER}\n", f"{_HEADER},shown as")):
        rows = [row for row in csv.reader(io.StringIO(text, newline="")) if "".join(row).strip()]
    for place, row in enumerate(rows[:10]):
        if set(header := [plain(cell) for cell in row]) >= set(_HEADER.split(",")):
            return [dict(zip_longest(header, own, fillvalue="")) for own in rows[place + 1 :]]
    return []
