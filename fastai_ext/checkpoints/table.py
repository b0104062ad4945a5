"""Name a run's columns, and read its CSV back, which a user or another program may have changed."""

import csv
import io
import warnings
from itertools import chain, count
from pathlib import Path
from typing import Any

from fastai_ext.errors import printable

__all__ = ["distinct_columns", "holds_only", "rows_before"]


def distinct_columns(names: list[str]) -> list[str]:
    """Give a repeated name a number, as in `<lambda>` and `<lambda>_2`. The clock keeps "time"."""
    *others, clock = names
    columns: list[str] = []
    for name in others:
        spellings = chain([name], (f"{name}_{number}" for number in count(2)))
        columns.append(next(it for it in spellings if it not in (*columns, clock)))
    return [*columns, clock]


def _read(path: Path, columns: list[str]) -> list[list[str]] | None:
    """Return the rows, or None if the header isn't `columns`."""
    text = path.read_bytes().decode("utf-8-sig")
    header, *rows = list(csv.reader(io.StringIO(text, newline=""))) or [columns]
    # `write_csv` spells out control characters, and puts a quote before a formula.
    found, wanted = ([printable(name).lstrip("'") for name in names] for names in (header, columns))
    return rows if found == wanted else None


def holds_only(path: Path, columns: list[str], rows: list[list[Any]]) -> bool:
    """Return whether a CSV has this header, and nothing but the first of these rows."""
    try:
        found = _read(path, columns)
    except (ValueError, csv.Error):
        return False
    cells = [["" if value is None else str(value) for value in row] for row in rows]
    return found is not None and found == cells[: len(found)]


def _value(cell: str) -> float | None:
    if ":" in cell:  # fastai's h:mm:ss
        return float(sum(int(part) * 60**power for power, part in enumerate(cell.split(":")[::-1])))
    return None if cell in ("", "#na#") else float(cell)


def rows_before(path: Path, columns: list[str], epoch: int) -> list[list[Any]]:
    """Return the rows before `epoch`, for a run that has no checkpoint of ours there."""
    if not epoch or not path.is_file():
        return []
    try:
        rows = _read(path, columns) or []
        whole = {int(row[0]): row for row in rows if len(row) == len(columns) and row[0].isdigit()}
        return [[n, *map(_value, row[1:])] for n, row in sorted(whole.items()) if n < epoch]
    except (OSError, ValueError, csv.Error) as error:
        message = f"{path} is damaged ({error}), so the table begins at epoch {epoch}."
        warnings.warn(printable(message), stacklevel=2)
        return []
