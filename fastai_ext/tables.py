"""Read text tables as editors and spreadsheets save them."""

import codecs
import csv
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from fastai_ext.errors import DataError, Fault

__all__ = ["Row", "read_lines", "read_text", "split_rows"]

_SEPARATORS = "\t;,|"


class Row(NamedTuple):
    """The stripped cells of a line, and its number from 1."""

    number: int
    cells: list[str]


def read_text(path: Path) -> str:
    """Decode UTF-8 or UTF-16, with or without a BOM, or else Windows' Western encoding."""
    try:
        content = path.read_bytes()
    except OSError as error:
        fault = Fault(str(path), f"can't be read ({error.strerror})", "Check the path.")
        raise DataError([fault]) from error
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the numbered lines that hold something, without comments or Excel's `sep=` line."""
    text = unicodedata.normalize("NFC", read_text(path))  # macOS keeps accents apart
    lines = enumerate(text.replace("\xa0", " ").rstrip("\x1a").splitlines(), 1)
    return [
        (number, line.strip(" "))
        for number, line in lines
        if line.strip(_SEPARATORS + ' "') and not line.strip().startswith(("# ", "##", "sep="))
    ]


def split_rows(lines: list[tuple[int, str]]) -> list[Row]:
    """Split lines at the separator that gives most of them equally many cells, if one does."""

    def split_at(separator: str) -> list[Row]:
        readers = (
            (n, csv.reader([it], delimiter=separator, skipinitialspace=True)) for n, it in lines
        )
        return [Row(number, [cell.strip() for cell in next(reader)]) for number, reader in readers]

    def regularity(rows: list[Row]) -> int:
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        return max(widths.values(), default=0)

    rows = max(map(split_at, _SEPARATORS), key=regularity)
    if 2 * regularity(rows) < len(lines) or not regularity(rows):
        return [Row(number, [line.strip().strip('"')]) for number, line in lines]
    return rows
