"""A class table that leaves nothing to guess, whatever the classes are called."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from fastai_ext.data.labels.classes import ClassTable
from fastai_ext.errors import DataError, Fault
from fastai_ext.palette import Palette
from fastai_ext.tables import read_text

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
    header, _, body = read_text(path).partition("\n")
    if header.strip() not in (_HEADER, f"{_HEADER},shown as"):
        return None
    table = ClassTable([], {}, {}, str(path), path, is_exact=True)
    try:
        rows = [row for row in csv.reader(io.StringIO(body, newline="")) if any(row)]
        if not any(row[2:3] == ["class"] for row in rows):  # a user's own column of that name
            return None
        for value, name, role, *colour in rows:
            if role.strip() not in ("class", "unlabelled") or int(value) in table.ids:
                raise ValueError(f"the row of {name!r} has another role, or an earlier row's id")
            label = table.ids[int(value)] = len(table.names) if role.strip() == "class" else None
            if label is not None:
                table.names.append(name)
            if any(colour):
                red, green, blue = bytes.fromhex(colour[0].removeprefix("#"))
                table.colours[red, green, blue] = label
    except (ValueError, csv.Error) as error:
        raise DataError([Fault(str(path), f"has a wrong row ({error})", _FORM)]) from error
    return table
