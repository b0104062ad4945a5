"""Read a class file: names, and perhaps ids and colours."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fastai_ext.errors import DataError, Fault
from fastai_ext.tables import Row, read_lines, read_text, split_rows

__all__ = ["ClassTable", "find_class_file", "read_class_table"]

Colour = tuple[int, int, int]
_FILE_STEMS = (
    *("classdict", "classes", "classnames", "labelmap", "labelcolors", "labelcolours"),
    *("labelclassdict", "classdictseg", "codes", "labels", "objectinfo150", "id2label"),
)
_VOID_NAMES = {"void", "ignore", "ignored"}
_UNLABELLED = {"unlabeled", "unlabelled", "unknown", "nodata"}  # void only under a spare id
_SPARE_IDS = {-100, -1, 255, 65535}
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
_FORMS = "Write one name a line, or a table with the columns name, r, g, b (and id, if you like)."


@dataclass(frozen=True)
class ClassTable:
    """Class names, with the stored value and the colour that stand for each.

    `ids` and `colours` map to an index into `names`, or to None for a Void row.
    """

    names: list[str]
    ids: dict[int, int | None]
    colours: dict[Colour, int | None] = field(default_factory=dict)
    source: str = "the classes given"

    @classmethod
    def of(cls, names: list[str], source: str = "the classes given") -> "ClassTable":
        """Number `names` from 0."""
        return cls(names, {index: index for index in range(len(names))}, source=source)


class _Entry(NamedTuple):
    name: str
    id: int | None = None
    colour: Colour | None = None


def _plain(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def find_class_file(root: Path) -> Path | None:
    """Return the class file in `root`, preferring one that has colours, or else Roboflow's."""
    files = [
        path
        for path in [*sorted(root.iterdir()), *root.glob("train/_classes.csv")]
        if path.suffix.lower() in (".txt", ".csv", ".tsv", ".json")
        and _plain(path.stem) in _FILE_STEMS
        and not path.name.startswith(".")
    ]
    return min(files, key=lambda path: _FILE_STEMS.index(_plain(path.stem)), default=None)


def read_class_table(path: Path) -> ClassTable:
    """Read a list of names, a table with or without a header, or a JSON list or mapping."""
    try:
        entries = _json_entries(path) if path.suffix.lower() == ".json" else _text_entries(path)
        return _table(entries, str(path))
    except DataError:
        raise
    except ValueError as error:
        raise DataError([Fault(str(path), str(error), _FORMS)]) from error


def _json_entries(path: Path) -> list[_Entry]:
    content = json.loads(read_text(path))
    if isinstance(content, dict) and len(content) == 1:  # such as {"classes": [...]}
        [inner] = content.values()
        content = inner if isinstance(inner, list | dict) else content
    if isinstance(content, list) and content and all(isinstance(it, dict) for it in content):
        header = Row(0, list(content[0]))
        rows = [
            Row(n, [str(it.get(key, "")) for key in header.cells])
            for n, it in enumerate(content, 1)
        ]
        if columns := _columns(header, rows):
            return [_by_column(row, columns) for row in rows]
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return [_Entry(name) for name in content]
    if not isinstance(content, dict):
        raise ValueError("is neither a list of names nor a mapping of names and ids")
    pairs = enumerate(content.items(), 1)
    return [_guessed(Row(number, [key, str(value)])) for number, (key, value) in pairs]


def _text_entries(path: Path) -> list[_Entry]:
    lines = read_lines(path)
    rows = split_rows(lines)
    if all(len(row.cells) == 1 for row in rows) or not _is_table(rows):
        # Numbers on nearly every line make it a table that is separated by spaces or colons.
        rows = [Row(n, re.split(r"\s+-\s+|[\s:=]+", line.strip())) for n, line in lines]
        if not _is_numbered(rows):
            return _listed([line.strip().strip('",;').strip() for _, line in lines])
    for position, row in enumerate(rows):
        if columns := _columns(row, rows[position + 1 :]):
            return [_by_column(it, columns) for it in rows[position + 1 :] if it.cells != row.cells]
    while not any(map(_numbers, rows[0].cells)):  # a title, or a header that we don't know
        rows = rows[1:]
    return [_guessed(row) for row in rows]


def _listed(names: list[str]) -> list[_Entry]:
    """Read a name a line, below a title or a header if there is one."""
    if _is_nameless_table(names):
        raise ValueError("has ids or colours, but no column of names")
    if names and re.search(r"(?i)(:|\b(classes|labels|class list|class names))$", names[0]):
        names = names[1:]
    if names and _plain(names[0]) in _HEADINGS["name"]:
        names = names[1:]
    first = -1 if names[:1] == ["__ignore__"] else 0  # as labelme numbers them
    return [_Entry(name, number) for number, name in enumerate(names, first)]


def _numbers(cell: str) -> list[int]:
    """Return the integers of a cell that holds nothing else: an id, or a colour in some form."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", cell):
        return list(bytes.fromhex(cell[1:]))
    if re.fullmatch(r"[+-]?\d+([.,]0+)?", cell):
        return [int(re.split("[.,]", cell)[0])]
    is_list = re.fullmatch(r"(rgb)?[(\[]?\d[\d\s,;]*[)\]]?|\d+[)\]]", cell)
    return [int(number) for number in re.findall(r"\d+", cell)] if is_list else []


def _is_nameless_table(lines: list[str]) -> bool:
    """Return whether all is colours, or numbers under "id". Bare numbers may well be names."""
    counts = {len(_numbers(line)) for line in lines[1:]}
    return counts in ({3}, {4}) or (counts == {1} and _plain(lines[0]) in ("id", "idx", "index"))


def _is_table(rows: list[Row]) -> bool:
    headers = (_columns(row, rows[i + 1 :]) for i, row in enumerate(rows[:10]))
    return any(headers) or _is_numbered(rows)


def _is_numbered(rows: list[Row]) -> bool:
    """Return whether nearly every row has a colour, or begins or ends in a number."""
    numbered = [
        it
        for it in rows
        if len(it.cells) > 1
        and (
            _numbers(it.cells[0])
            or _numbers(it.cells[-1])
            or sum(map(len, map(_numbers, it.cells))) > 2
        )
    ]
    # "class 1" and "class 2" are names, because their words alone wouldn't tell them apart.
    words = {" ".join(it for it in row.cells if not _numbers(it)) for row in numbered}
    return len(numbered) > max(len(rows) - 3, len(rows) / 2) and len(words) == len(numbered)


def _columns(header: Row, body: list[Row]) -> dict[str, int]:
    """Return where each known heading stands, or nothing if `header` is no header."""
    titles = [_plain(cell) for cell in header.cells]
    columns: dict[str, int] = {}
    first = body[0].cells if body else []
    for role, headings in _HEADINGS.items():
        for index in (titles.index(heading) for heading in headings if heading in titles):
            # "label" and "class" head names in some files, and ids in others.
            is_number = index < len(first) and bool(_numbers(first[index]))
            if titles[index] not in ("label", "class") or is_number == (role == "id"):
                columns.setdefault(role, index)
    has_numbers = any(map(_numbers, header.cells))
    if "name" not in columns or len(header.cells) < 2 or has_numbers:
        return {}
    others = [
        index
        for index, title in enumerate(titles)
        if index not in columns.values() and "id" not in columns and _holds_ids(title, index, body)
    ]
    if len(others) > 1 and columns.keys() == {"name"}:
        raise ValueError(f"could have its ids under {' or '.join(header.cells[i] for i in others)}")
    return columns | ({"id": others[0]} if len(others) == 1 else {})


def _holds_ids(title: str, index: int, body: list[Row]) -> bool:
    """Return whether a column under a heading that we don't know has an integer for each class."""
    cells = [tuple(_numbers("".join(row.cells[index : index + 1]))) for row in body]
    is_amount = re.search("count|weight|freq|pixels|total|images|area", title)
    return not is_amount and {len(it) for it in cells} == {1} and len(set(cells)) == len(cells)


def _by_column(row: Row, columns: dict[str, int]) -> _Entry:
    cells = dict(enumerate(row.cells))
    numbers = {role: _numbers(cells.get(i, "")) for role, i in columns.items() if role != "name"}
    for role, found in numbers.items():
        if len(found) != (3 if role == "colour" else 1):
            cell = cells.get(columns[role], "")
            raise ValueError(f"line {row.number} has {cell!r} where its {role} should be")
    rgb = numbers.get("colour") or [value for role in "rgb" for value in numbers.get(role, [])]
    return _entry(row, cells.get(columns["name"], ""), numbers.get("id", []), rgb)


def _guessed(row: Row) -> _Entry:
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
    if not name:
        raise ValueError(f"line {row.number} has no class name")
    if rgb and (len(rgb) != 3 or not all(0 <= value <= 255 for value in rgb)):
        raise ValueError(f"line {row.number} has the colour {rgb}, not three values from 0 to 255")
    return _Entry(name, ids[0] if ids else None, (rgb[0], rgb[1], rgb[2]) if rgb else None)


def _table(entries: list[_Entry], source: str) -> ClassTable:
    if len({(entry.id is None, entry.colour is None) for entry in entries}) > 1:
        raise ValueError("has an id or a colour on some rows, and not on others")
    for role in ("id", "colour"):
        counts = Counter(getattr(entry, role) for entry in entries)
        for value in (value for value, count in counts.items() if value is not None and count > 1):
            names = " and ".join(it.name for it in entries if getattr(it, role) == value)
            fault = Fault(
                source, f"gives {names} the same {role}, {value}", f"Give each its own {role}."
            )
            raise DataError([fault])
    numbered = [(place if it.id is None else it.id, it) for place, it in enumerate(entries)]
    table = ClassTable([], {}, {}, source)
    for value, entry in sorted(numbered, key=lambda pair: pair[0]):
        name = _plain(entry.name)
        is_void = name in _VOID_NAMES or (name in _UNLABELLED and value in _SPARE_IDS)
        table.ids[value] = None if is_void else len(table.names)
        if entry.colour is not None:
            table.colours[entry.colour] = table.ids[value]
        if not is_void:
            table.names.append(entry.name)
    if not table.names:
        raise ValueError("names no class")
    return table
