"""Kaggle's run lengths: a CSV with a row for each class or each object of an image."""

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fastai_ext.base.tables import Row, plain, read_rows
from fastai_ext.data.formats.annotated import (
    Annotations,
    ImageAnnotation,
    Shape,
    class_name,
    in_natural_order,
)
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.rasterize.drawing import integers
from fastai_ext.data.rasterize.index import reading
from fastai_ext.data.words import words_in
from fastai_ext.errors import DataError, Fault, some

__all__ = ["knows", "read"]

_ORDERS = {"rlebycolumn": False, "rlebyrow": True}  # headings that say whether runs go along rows
_SURE_RUNS = (
    *_ORDERS,
    *("encodedpixels", "rle", "rlemask", "maskrle", "rleencoding", "runlength", "runlengths"),
)
_RUNS = (*_SURE_RUNS, "encoding", "annotation", "segmentation", "mask", "pixels")
_JOINED = ("imageidclassid", "imagelabel")  # as in 0002cc93b.jpg_1
_IMAGES = (*_JOINED, "imageid", "image", "img", "imagename", "filename", "file", "imgid", "id")
_CLASSES = (
    *("classname", "class", "classid", "label", "labelname", "labelid"),
    *("category", "categoryname", "categoryid", "celltype", "organ"),
)
_CLASS_WORDS = frozenset(
    ["class", "classes", "label", "category", "type", "kind", "defect", "species", "tissue"]
)
_NO_CLASS_WORDS = frozenset(
    [
        "width",
        "height",
        "size",
        "shape",
        "area",
        "count",
        "number",
        "num",
        "has",
        "is",
        "fold",
        "split",
        "usage",
        "patient",
        "subject",
        "case",
        "slice",
        "source",
        "date",
        "time",
        "path",
        "url",
        "annotator",
    ]
)
_NO_RUNS = ("", "-1", "nan", "na", "n/a", "none", "null", "-", "1 0")


class _Columns(NamedTuple):
    image: str
    runs: str
    label: str | None


def _columns(headings: Sequence[str]) -> _Columns | None:
    image, runs, label = (
        next((name for name in names if name in headings), None)
        for names in (_IMAGES, _RUNS, _CLASSES)
    )
    return _Columns(image, runs, label) if image and runs else None


def knows(path: Path, sample: str) -> bool:
    """Return whether a file is a table of run lengths, given a sample of its text."""
    if path.suffix.lower() not in (".csv", ".tsv") or "submission" in path.name.lower():
        return False
    headers = ([*map(plain, re.split("[,;\t|]", line))] for line in sample[:2000].splitlines())
    columns = next(filter(None, map(_columns, headers)), None)
    has_runs = re.search(r'[,;\t|"] ?\d+ \d+ \d+ \d+', sample) is not None
    return columns is not None and (columns.runs in _SURE_RUNS or has_runs)


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the tables. Without a column of classes, every row is of the class "object"."""
    has_empty_rows, labels, tables = False, set[str](), dict[Path, dict[str, list[Shape]]]()
    for path in files:
        with reading(path):
            headings, columns, rows = _table(path, found)
            if columns.runs in _ORDERS:
                found.source = replace(found.source, along_rows=_ORDERS[columns.runs])
            shapes = tables[path] = {}
            for name, label, runs in _rows(path, headings, columns, rows):
                drawn = shapes.setdefault(name, [])
                labels.update([label] if label else [])
                drawn += [Shape(label or "object", "column runs", runs)] if runs else []
                has_empty_rows |= not runs
    for path, shapes in tables.items():
        for name, drawn in shapes.items():
            if found.source.along_rows:
                drawn = [shape._replace(kind="row runs") for shape in drawn]
            found.add(path, name, found.finder.split_named_by(path), drawn, None)
    # Without empty rows, a table has no other way to say "nothing here". But a row that names no
    # image may be meant for one of these.
    unlisted, are_found = found.unnamed_images(), all(entry.image for entry in found.images)
    if unlisted and not has_empty_rows and (are_found or found.is_early):
        message = f"{len(unlisted)} image(s) have no row, and are taken to show only background"
        warnings.warn(f"{files[0]}: {message}.", stacklevel=2)
        found.images += [
            ImageAnnotation(files[0], image.name, image, None, []) for image in unlisted
        ]
    found.declared = in_natural_order(labels)
    return found.layout(files, lists_images=False)


def _table(path: Path, found: Annotations) -> tuple[list[str], _Columns, list[Row]]:
    """Return a table's headings, those that count, and the rows below them."""
    limit = csv.field_size_limit(2**31 - 1)  # a large image's runs are megabytes in one cell
    try:
        rows = iter(read_rows(path))
    finally:
        csv.field_size_limit(limit)
    for header in rows:
        if columns := _columns(headings := [*map(plain, header.cells)]):
            break
    else:
        raise ValueError("it has no header such as ImageId,ClassId,EncodedPixels")
    body = [row for row in rows if row.cells != header.cells]
    if not (columns.label or columns.image in _JOINED or found.is_early):
        columns = columns._replace(label=_other_classes(path, header.cells, columns, body))
    return headings, columns, body


def _other_classes(path: Path, header: list[str], known: _Columns, body: list[Row]) -> str | None:
    """Return a heading such as `defect_type`, or raise if another column may hold classes."""
    others = {
        heading: {row.cells[place] for row in body if place < len(row.cells)} - {""}
        for place, heading in enumerate(header)
        if plain(heading) not in (*known, "") and _NO_CLASS_WORDS.isdisjoint(words_in(heading))
    }
    named = [heading for heading in others if not _CLASS_WORDS.isdisjoint(words_in(heading))]
    if len(named) == 1:
        return plain(named[0])
    if doubtful := named or [
        name for name, values in others.items() if 1 < len(values) < len(body)
    ]:
        finding = f"has no column that surely holds classes, but has {some(doubtful)}"
        remedy = "If one of them does, head it ClassId. If none does, delete them."
        raise DataError([Fault(str(path), finding, remedy)])
    return None


def _rows(
    path: Path, headings: list[str], columns: _Columns, rows: list[Row]
) -> Iterator[tuple[str, str | None, bytes]]:
    """Yield each row's image, class and runs."""
    for number, _, cells in rows:
        with reading(path, f"line {number}"):
            if len(cells) < len(headings) or any(cells[len(headings) :]):
                raise ValueError(f"it has {len(cells)} cells, and the header {len(headings)}")
            fields = dict(zip(headings, cells, strict=False))
            name, label = fields[columns.image], columns.label and fields[columns.label]
            if columns.image in _JOINED:
                name, label = re.split(r"(?<=\.\w{3})_|_(?=[^_]*$)", name, maxsplit=1)
            text = fields[columns.runs]
            words = [] if text.lower() in _NO_RUNS else text.strip("[]").replace(",", " ").split()
            if len(words) % 2:
                raise ValueError("its runs aren't pairs of a start and a length")
            if label is not None and (words or label):
                label = class_name(re.sub(r"^(\d+)\.0$", r"\1", label))  # pandas, beside a NaN
            runs = integers(words)
        yield name, label, runs
