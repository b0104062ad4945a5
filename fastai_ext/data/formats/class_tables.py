"""Read a class file: names, and perhaps ids and colours."""

import csv
import io
import json
import os
import re
from collections import Counter
from dataclasses import replace
from itertools import dropwhile, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from fastai_ext.base.limits import LARGEST_CLASS_FILE, MOST_CLASSES
from fastai_ext.base.tables import Row, plain, read_rows, read_text
from fastai_ext.data.classes import BACKGROUNDS, SPARE_IDS, VOID_NAMES, ClassTable, Colour
from fastai_ext.errors import DataError, Fault

__all__ = ["EXACT_HEADER", "read_class_table"]

EXACT_HEADER = "id,name,role"
_EXACT_FORM = "Write rows such as 0,sky,class and 255,void,unlabelled."
_UNLABELLED = {"unlabeled", "unlabelled", "unknown", "nodata"}  # void only under a spare id
_HEADINGS = {
    "name": (
        *("name", "names", "classname", "classnames", "labelname"),
        *("category", "class", "classes", "label"),
    ),
    "id": ("id", "idx", "index", "classid", "labelid", "pixelvalue", "value", "label", "class"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
    "colour": ("color", "colour", "rgb", "hex", "colorrgb", "rgbvalues"),
}
_TITLE = re.compile(r"(?i).*(:|\b(classes|labels|class list|class names))")  # or "price labels"
_SURE_TITLE = re.compile(
    r"(?i).*:|.*\bclass[ _]?(list|names?|labels)|names?|label[ _]?name|category|class"
    r"|((my|our|the|all|list of|data ?set|mask|semantic|segmentation) )*(classes|labels)"
)
_FORMS = "Write one name a line, or a table with the columns name, r, g, b (and id, if you like)."


class _Entry(NamedTuple):
    name: str
    id: int | None = None
    colour: Colour | None = None


def _check_length(path: Path, *, is_json: bool) -> None:
    """Refuse a file that is far too long for a class file, before it is parsed."""
    if os.path.isfile(path) and path.stat().st_size > LARGEST_CLASS_FILE:
        raise ValueError(f"is over the limit of {LARGEST_CLASS_FILE:,} bytes for a class file")
    filled = re.finditer(r"\w[^\r\n]*", "" if is_json else read_text(path))
    if next(islice(filled, MOST_CLASSES + 100, None), None):  # a few lines aren't classes
        raise ValueError(f"has more lines than the limit of {MOST_CLASSES:,} classes")


def read_class_table(path: Path) -> ClassTable:
    """Read a list of names, a table with or without a header, or a JSON list or mapping.

    Where the text allows two readings, the less likely is the table's `alternative`.
    """
    is_json = path.suffix.lower() == ".json"
    try:
        _check_length(path, is_json=is_json)
        if not is_json and (exact := _exact_table(path)):
            return exact
        readings = [_json_entries(path)] if is_json else _readings(read_rows(path))
        table, *others = (_table(entries, path) for entries in readings)
    except DataError:
        raise
    except (ValueError, RecursionError, csv.Error) as error:
        raise DataError([Fault(str(path), str(error), _FORMS)]) from error
    return replace(table, alternative=others[0] if others else None)


def _exact_table(path: Path) -> ClassTable | None:
    """Read a table of id, name and role, which leaves nothing to guess, if the file is one."""
    table = ClassTable([], {}, {}, str(path), path, is_exact=True)
    records = _exact_records(path)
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
        raise DataError([Fault(str(path), f"has a wrong row ({error})", _EXACT_FORM)]) from error
    return table


def _exact_records(path: Path) -> list[dict[str, str]]:
    """Return the rows under the header: to the letter, unless a spreadsheet has saved them anew."""
    rows, text = [row.cells for row in read_rows(path)], read_text(path)
    if text.startswith((f"{EXACT_HEADER}\r", f"{EXACT_HEADER}\n", f"{EXACT_HEADER},shown as")):
        rows = [row for row in csv.reader(io.StringIO(text, newline="")) if "".join(row).strip()]
    for place, row in enumerate(rows[:10]):
        if set(header := [plain(cell) for cell in row]) >= set(EXACT_HEADER.split(",")):
            return [dict(zip_longest(header, cells, fillvalue="")) for cells in rows[place + 1 :]]
    return []


def _json_entries(path: Path) -> list[_Entry]:
    content = json.loads(read_text(path))
    try:
        if isinstance(content, dict) and (own := _tool_entries(content)):
            return own
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"is not as Datumaro or Mapillary writes it ({error!r})") from error
    if isinstance(content, dict) and len(content) == 1:  # such as {"classes": [...]}
        [inner] = content.values()
        content = inner if isinstance(inner, list | dict) else content
    if isinstance(content, dict):
        items = enumerate(content.items(), 1)
        return [_by_position(Row(number, "", [key, str(value)])) for number, (key, value) in items]
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return [_Entry(name) for name in content]
    if isinstance(content, list) and all(isinstance(record, dict) for record in content):
        keys = list(content[0])
        cells = [keys, *([str(record.get(key, "")) for key in keys] for record in content)]
        if entries := _below_header([Row(number, "", row) for number, row in enumerate(cells)]):
            return entries
    raise ValueError("is neither a list of names nor a mapping of names and ids")


def _tool_entries(content: dict[str, Any]) -> list[_Entry]:
    """Read Datumaro's `label_map` or `labels`, or Mapillary's `labels`, if the file has them."""
    labels, colours = content.get("labels"), content.get("segmentation_colors")
    if isinstance(content.get("label_map"), dict) and len(content) > 1:
        names = {int(value): str(name) for value, name in content["label_map"].items()}
    elif isinstance(labels, list) and labels and all(isinstance(it, str) for it in labels):
        names = dict(enumerate(labels)) if len(content) > 1 else {}
    elif isinstance(labels, list) and labels and "evaluate" in labels[0]:
        names = {n: it["name"] if it["evaluate"] else "void" for n, it in enumerate(labels)}
        colours = [label["color"] for label in labels]
    else:
        return []
    if not colours or len(set(map(tuple, colours))) != len(names):  # then only the ids can tell
        colours = [[]] * len(names)
    rows = enumerate(zip(names.items(), colours, strict=True), 1)
    return [_entry(Row(n, "", []), name, [value], list(rgb)) for n, ((value, name), rgb) in rows]


def _readings(rows: list[Row]) -> list[list[_Entry]]:
    """Return the entries of a text file, and those of a less likely reading if it has one."""
    if (entries := _table_entries(rows)) is not None:
        return [entries]
    lines = [row.text.strip().strip('",;').strip() for row in rows]
    words = [row._replace(cells=re.split(r"\s+-\s+|[\s:=]+", row.text.strip())) for row in rows]
    if not _is_numbered(words):
        return _list_readings(lines)
    if lines[0].endswith(":"):  # the first release took `names:` for a header, and runs keep that
        entries, as_header = _without_header(words), _below_header(words)
        return [entries, as_header] if as_header and as_header != entries else [entries]
    readings = _numbered_readings(words, lines)
    return readings[::-1] if plain(lines[0]) == "background" else readings


def _table_entries(rows: list[Row]) -> list[_Entry] | None:
    """Read rows by their header or by their numbers. Return None if they have neither."""
    entries = _below_header(rows)
    return _without_header(rows) if entries is None and _is_numbered(rows) else entries


def _list_readings(lines: list[str]) -> list[list[_Entry]]:
    """Read a name a line: without what may be a title or a header, and then with it."""
    widths = {len(_numbers(line)) for line in lines[1:]}  # bare numbers may well be names
    if widths in ({3}, {4}) or (widths == {1} and plain(lines[0]) in ("id", "idx", "index")):
        raise ValueError("has ids or colours, but no column of names")
    longest = list(dropwhile(_SURE_TITLE.fullmatch, lines[:2])) + lines[2:]
    first, second, *_ = *lines, "", ""
    is_phrase = " " in first and first[0].isupper()
    is_title = bool(_TITLE.fullmatch(first)) or (is_phrase and plain(second) in BACKGROUNDS)
    if plain(second) in _HEADINGS["name"] and (is_title or is_phrase):
        shortest = lines[2:]
    else:
        shortest = lines[1:] if is_title or plain(first) in _HEADINGS["name"] else lines
    if shortest == longest or (len(shortest) < 2 and len(longest) < 3):
        return [_listed(shortest)]
    return [_listed(shortest), _listed(longest)]


def _numbered_readings(words: list[Row], lines: list[str]) -> list[list[_Entry]]:
    """Read lines such as `1 road`: with the number as an id, and then as part of the name."""
    numbers = [[number for cell in row.cells for number in _numbers(cell)] for row in words]
    body = list(dropwhile(lambda found: not found, numbers))
    is_marked = all(re.search(r"\s-\s|[:=\t]", row.text) for row in words[-len(body) :])
    has_header = all(
        any(plain(word) in titles for titles in _HEADINGS.values()) for word in words[0].cells
    )
    if is_marked or has_header or max(map(len, body)) > 2:
        return [_table_entries(words) or []]
    listed, ids = _list_readings(lines)[-1], sorted({row[0] for row in body if len(row) == 1})
    if len(ids) < len(body):
        return [listed]
    is_counted = ids in (list(range(len(listed))), list(range(1, len(listed) + 1)))
    return [_table_entries(words) or [], *([] if is_counted else [listed])]


def _listed(names: list[str]) -> list[_Entry]:
    first = -1 if names[:1] == ["__ignore__"] else 0  # as labelme numbers them
    return [_Entry(name, number) for number, name in enumerate(names, first)]


def _numbers(cell: str) -> list[int]:
    """Return the integers of a cell that holds nothing else: an id, or a colour in some form."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", cell):
        return list(bytes.fromhex(cell[1:]))
    if re.fullmatch(r"\d(\.\d+)?[eE]\+\d\d", cell) and float(cell).is_integer():  # as numpy saves
        return [int(float(cell))]
    if re.fullmatch(r"[+-]?\d+([.,]0+)?", cell):
        return [int(re.split("[.,]", cell)[0])]
    is_list = re.fullmatch(r"(rgb)?[(\[]?\d[\d\s,;]*[)\]]?|\d+[)\]]", cell)
    return [int(number) for number in re.findall(r"\d+", cell)] if is_list else []


def _is_numbered(rows: list[Row]) -> bool:
    """Return whether nearly every row has a colour, or begins or ends in a number."""
    numbered = [
        cells
        for cells in ([*filter(None, row.cells)] for row in rows)
        if len(cells) > 1
        and (_numbers(cells[0]) or _numbers(cells[-1]) or sum(map(len, map(_numbers, cells))) > 2)
    ]
    # "class 1" and "class 2" are names, because their words alone wouldn't tell them apart.
    names = {" ".join(cell for cell in cells if not _numbers(cell)) for cells in numbered}
    return len(numbered) > max(len(rows) - 3, len(rows) / 2) and len(names) == len(numbered)


def _below_header(rows: list[Row]) -> list[_Entry] | None:
    """Read the rows by their headings, if one of the first ten is a header."""
    for position, header in enumerate(rows[:10]):
        body = rows[position + 1 :]
        if columns := _columns(header.cells, body):
            return [_by_column(row, columns) for row in body if row.cells != header.cells]
    return None


def _columns(header: list[str], body: list[Row]) -> dict[str, int]:
    """Return where each known heading stands, or nothing if `header` is no header."""
    titles = [plain(cell) for cell in header]
    columns: dict[str, int] = {}
    first = body[0].cells if body else []
    for role, headings in _HEADINGS.items():
        for index in (titles.index(heading) for heading in headings if heading in titles):
            # "label" and "class" head names in some files, and ids in others.
            is_number = index < len(first) and bool(_numbers(first[index]))
            if titles[index] not in ("label", "class") or is_number == (role == "id"):
                columns.setdefault(role, index)
    if "name" not in columns or len(header) < 2 or any(map(_numbers, header)):
        return {}
    others = [
        index
        for index, title in enumerate(titles)
        if index not in columns.values() and "id" not in columns and _holds_ids(title, index, body)
    ]
    if len(others) > 1 and columns.keys() == {"name"}:
        raise ValueError(f"could have its ids under {' or '.join(header[i] for i in others)}")
    return columns | ({"id": others[0]} if len(others) == 1 else {})


def _holds_ids(title: str, index: int, body: list[Row]) -> bool:
    """Return whether a column under a heading that we don't know has an integer for each class."""
    cells = [tuple(_numbers("".join(row.cells[index : index + 1]))) for row in body]
    is_amount = re.search("count|weight|freq|pixels|total|images|area", title)
    return not is_amount and set(map(len, cells)) == {1} and len(set(cells)) == len(cells)


def _by_column(row: Row, columns: dict[str, int]) -> _Entry:
    cells = {role: "".join(row.cells[index : index + 1]) for role, index in columns.items()}
    name = cells.pop("name")
    numbers = {role: _numbers(cell) for role, cell in cells.items()}
    for role, found in numbers.items():
        if len(found) != (3 if role == "colour" else 1):
            raise ValueError(f"line {row.number} has {cells[role]!r} where its {role} should be")
    rgb = numbers.get("colour") or [value for role in "rgb" for value in numbers.get(role, [])]
    return _entry(row, name, numbers.get("id", []), rgb)


def _without_header(rows: list[Row]) -> list[_Entry]:
    """Read the rows below a title, or below a header that we don't know."""
    start = next(index for index, row in enumerate(rows) if any(map(_numbers, row.cells)))
    return [_by_position(row) for row in rows[start:]]


def _by_position(row: Row) -> _Entry:
    """Read a row without a header: one number is an id, three a colour, and four both."""
    cells = row.cells
    if len(cells) > 1 and ":" in cells[0]:  # CVAT's "name:r,g,b:parts:actions"
        cells = re.split("[:,]", ",".join(cells))[:4]
    numbers = [number for cell in cells for number in _numbers(cell)]
    name = " ".join(cell for cell in cells if cell and not _numbers(cell))
    if len(numbers) not in (1, 3, 4):
        raise ValueError(f"line {row.number} has {len(numbers)} numbers, so no id or colour")
    return _entry(row, name, numbers[: len(numbers) % 3], numbers[len(numbers) % 3 :])


def _entry(row: Row, name: str, ids: list[int], rgb: list[int]) -> _Entry:
    if name.count('"') == 1 and name.endswith('"') and not name[-2:-1].isdigit():  # unlike 3/4"
        raise ValueError(f"line {row.number} has the end of a name that begins on another line")
    if not name:
        raise ValueError(f"line {row.number} has no class name")
    if rgb and (len(rgb) != 3 or not all(0 <= value <= 255 for value in rgb)):
        raise ValueError(f"line {row.number} has the colour {rgb}, not three values from 0 to 255")
    return _Entry(name, ids[0] if ids else None, (rgb[0], rgb[1], rgb[2]) if rgb else None)


def _table(entries: list[_Entry], path: Path) -> ClassTable:
    if len({(entry.id is None, entry.colour is None) for entry in entries}) > 1:
        raise ValueError("has an id or a colour on some rows, and not on others")
    *above, last = entries or [_Entry("")]
    if plain(last.name) in ("total", "sum") and last.id == sum(it.id or 0 for it in above):
        entries = above  # a spreadsheet's sum
    for role in ("id", "colour"):
        counts = Counter(getattr(entry, role) for entry in entries)
        for value in (value for value, count in counts.items() if value is not None and count > 1):
            same = (entry.name for entry in entries if getattr(entry, role) == value)
            names = " and ".join(islice(same, 5))
            finding = f"gives {names} the same {role}, {value}"
            raise DataError([Fault(str(path), finding, f"Give each its own {role}.")])
    by_id = {row if entry.id is None else entry.id: entry for row, entry in enumerate(entries)}
    table = ClassTable([], {}, {}, str(path), path)
    for value, entry in sorted(by_id.items()):
        name = plain(entry.name)
        is_void = name in VOID_NAMES or (name in _UNLABELLED and value in SPARE_IDS)
        table.ids[value] = None if is_void else len(table.names)
        if entry.colour is not None:
            table.colours[entry.colour] = table.ids[value]
        if not is_void:
            table.names.append(entry.name)
    if not table.names:
        raise ValueError("names no class")
    return table
