"""Read text files and tables as editors and spreadsheets save them."""

import csv
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastai_ext.errors import DataError, Fault

__all__ = ["Row", "name_spellings", "plain", "read_rows", "read_text"]

_SEPARATORS = "\t;,|"
# Latin-1 decodes any bytes, so bs4 never asks whichever detector happens to be installed.
_ENCODINGS = ["utf-8", "cp1252", "latin-1"]


class Row(NamedTuple):
    """A line of a file: its number from 1, its text, and its stripped cells."""

    number: int
    text: str
    cells: list[str]


def plain(text: str) -> str:
    """Keep only the letters and digits, in lower case, to compare headings and names."""
    return re.sub(r"[\W_]", "", text.lower())


def name_spellings(name: str) -> list[str]:
    """Return what a file that a text names may be called on the disk.

    macOS keeps accents apart, and a name that isn't UTF-8 has the bytes that the text had.
    """
    if name.isascii():
        return [name]
    spellings = [name, unicodedata.normalize("NFD", name)]
    for encoding in _ENCODINGS[1:]:
        with suppress(UnicodeEncodeError):  # then the text wasn't in that encoding
            spellings.append(name.encode(encoding).decode(errors="surrogateescape"))
    return spellings


def read_text(path: Path) -> str:
    """Decode a file: by its byte-order mark, or else as UTF-8 or a Western code page."""
    from bs4 import UnicodeDammit  # slow to import

    try:
        content = path.read_bytes()
    except OSError as error:
        fault = Fault(str(path), f"can't be read ({error.strerror})", "Check the path.")
        raise DataError([fault]) from error
    if not content:  # bs4 would log a failure
        return ""
    text = str(UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup)
    if "\0" in text[:8]:
        finding = "starts with NUL bytes, so it is binary, or UTF-16 without a byte-order mark"
        raise DataError([Fault(str(path), finding, "Save it as UTF-8 text.")])
    return text


def read_rows(path: Path) -> list[Row]:
    """Return a file's rows, without empty ones, comments or Excel's `sep=` line.

    Cells are split at the tab, semicolon, comma or bar that gives most rows one width. Where no
    separator does, each row has one cell.
    """
    text = unicodedata.normalize("NFC", read_text(path))  # macOS keeps accents apart
    lines = {
        number: line.strip(" ")
        for number, line in enumerate(text.replace("\xa0", " ").rstrip("\x1a").splitlines(), 1)
        if line.strip(_SEPARATORS + ' "')
        and not line.strip().startswith(("# ", "##", "sep=", "```"))
    }
    try:
        rows = max((_split(lines, separator) for separator in _SEPARATORS), key=_even_rows)
    except csv.Error as error:
        raise DataError([Fault(str(path), f"is no table ({error})", "Check the path.")]) from error
    if 2 * _even_rows(rows) >= len(rows):
        return rows
    return [Row(number, line, [line.strip().strip('"')]) for number, line in lines.items()]


def _split(lines: dict[int, str], separator: str) -> list[Row]:
    rows = []
    for number, line in lines.items():  # one by one, so that a stray quote spoils one line only
        [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
        rows.append(Row(number, line, [cell.strip() for cell in cells]))
    return rows


def _even_rows(rows: list[Row]) -> int:
    """Count the rows of the commonest width above one."""
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).values(), default=0)
