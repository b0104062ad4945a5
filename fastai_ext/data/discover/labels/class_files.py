"""Find a data set's class file, and take the classes from it or from the user."""

import re
from pathlib import Path

from fastai_ext.base.tables import plain, read_text
from fastai_ext.data.classes import NO_TABLE, ClassTable
from fastai_ext.data.formats.class_tables import EXACT_HEADER, read_class_table
from fastai_ext.errors import InputError

__all__ = [
    "EXACT_HEADER",
    "find_class_file",
    "given_classes",
    "is_mapillarys",
    "is_tools_file",
    "read_class_table",
]

_FILE_STEMS = (
    *("classdict", "classes", "classnames", "labelmap", "labelcolors", "labelcolours"),
    *("labelclassdict", "classdictseg", "codes", "labels", "objectinfo150", "id2label"),
)


def find_class_file(root: Path) -> Path | None:
    """Return the class file in `root`, preferring one that has colours, or else a tool's."""
    files = [
        path
        for path in [*sorted(root.iterdir()), *root.glob("train/_classes.csv")]
        if path.suffix.lower() in (".txt", ".csv", ".tsv", ".json")
        and plain(path.stem) in _FILE_STEMS
        and not path.name.startswith(".")
    ]
    if files:
        return min(files, key=lambda path: _FILE_STEMS.index(plain(path.stem)))
    tools = list(filter(is_tools_file, sorted(root.glob("*.json"))))
    return tools[0] if len(tools) == 1 else None


def is_tools_file(path: Path) -> bool:
    """Return whether a file is Datumaro's or Mapillary's list of classes."""
    return path.name == "dataset_meta.json" or is_mapillarys(path)


def is_mapillarys(path: Path) -> bool:
    """Return whether a file is a config.json that lists Mapillary's classes."""
    if not (path.name.startswith("config") and path.suffix == ".json" and path.is_file()):
        return False
    return re.search(r'(?s)"labels"\s*:\s*\[.*"evaluate"', read_text(path)) is not None


def given_classes(root: Path, classes: Path | list[str] | None) -> ClassTable:
    """Return the table of the option `classes`, of the class file in `root`, or else `NO_TABLE`."""
    if isinstance(classes, Path):
        table = read_class_table(classes)
    elif classes is not None:
        if not classes:
            raise InputError("classes is empty. Name them, or leave it out.")
        table = ClassTable.from_names(classes, "the classes given")
    else:
        table = read_class_table(path) if (path := find_class_file(root)) else NO_TABLE
    table.check_limits()  # now, since the scan may take minutes
    return table
