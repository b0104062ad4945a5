"""Kaggle's run lengths: a CSV with a row for each class or each object of an image."""

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastai_ext.base.tables import plain, read_rows
from fastai_ext.data.formats.annotated import (
    Annotations,
    ImageAnnotation,
    Shape,
    class_name,
    in_natural_order,
)
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.rasterize.drawing import integers
from fastai_ext.data.rasterize.index import reading, upright_size
from fastai_ext.errors import some

__all__ = ["knows", "read"]

_RUNS = (
    *("encodedpixels", "rle", "rlemask", "maskrle", "rleencoding", "runlength", "runlengths"),
    *("encoding", "annotation", "segmentation", "mask", "pixels"),
)
_SURE_RUNS = _RUNS[:7]
_JOINED = ("imageidclassid", "imagelabel")  # as in 0002cc93b.jpg_1
_IMAGES = (*_JOINED, "imageid", "image", "img", "imagename", "filename", "file", "imgid", "id")
_CLASSES = (
    *("classname", "class", "classid", "label", "labelname", "labelid"),
    *("category", "categoryname", "categoryid", "celltype", "organ"),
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
    has_empty_rows, labels = False, set[str]()
    for path in files:
        shapes: dict[str, list[Shape]] = {}
        with reading(path):
            for name, label, runs in _rows(path):
                drawn = shapes.setdefault(name, [])
                labels.update([label] if label else [])
                drawn += [Shape(label or "object", "column runs", runs)] if runs else []
                has_empty_rows |= not runs
        for name, drawn in shapes.items():
            found.add(path, name, found.finder.split_named_by(path), drawn, None)
    if found.source.along_rows is None:  # the first reading settles it
        found.source = replace(found.source, along_rows=_go_along_rows(found.images))
    if found.source.along_rows:
        message = "its runs are read along the rows, since down the columns they form no shapes"
        warnings.warn(f"{files[0]}: {message}.", stacklevel=2)
        for drawn in (annotation.shapes or [] for annotation in found.images):
            drawn[:] = [shape._replace(kind="row runs") for shape in drawn]
    unlisted = found.unnamed_images()
    if unlisted and not has_empty_rows:  # then the table has no other way to say "nothing here"
        message = f"{len(unlisted)} image(s) have no row, and are taken to show only background"
        warnings.warn(f"{files[0]}: {message}.", stacklevel=2)
        found.images += [
            ImageAnnotation(files[0], image.name, image, None, []) for image in unlisted
        ]
    found.declared = in_natural_order(labels)
    return found.layout(files, lists_images=False)


def _rows(path: Path) -> Iterator[tuple[str, str | None, bytes]]:
    """Yield each row's image, class and runs."""
    limit = csv.field_size_limit(2**31 - 1)  # a large image's runs are megabytes in one cell
    try:
        rows = iter(read_rows(path))
    finally:
        csv.field_size_limit(limit)
    for row in rows:
        if columns := _columns(headings := [*map(plain, row.cells)]):
            break
    else:
        raise ValueError("it has no header such as ImageId,ClassId,EncodedPixels")
    others = set(headings) - {columns.image, columns.runs, "", "width", "height"}
    if others and not columns.label and columns.image not in _JOINED:
        advice = f"If one of {some(sorted(others))} holds classes, call it ClassId."
        warnings.warn(f'{path}: every row is of the class "object". {advice}', stacklevel=2)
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


def _shared_pixels(runs: bytes, shift: int) -> float:
    """Count the pixels that are in the runs, and also `shift` pixels further on."""
    starts, lengths = np.frombuffer(runs, np.int64).reshape(-1, 2).T.astype(float)
    edges = np.column_stack([starts, starts + lengths]).ravel()
    before = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()]).ravel()
    shifted = np.interp(edges + shift, edges, before)
    return float((shifted[1::2] - shifted[::2]).sum())


def _go_along_rows(annotations: list[ImageAnnotation]) -> bool:
    """Return whether the runs go along the rows, as in a few competitions.

    A shape covers much the same pixels in one line as in the next, if the line's length is right.
    """
    votes = 0
    drawn = (
        (annotation.image, annotation.shapes)
        for annotation in annotations
        if annotation.image and annotation.shapes
    )
    for image, shapes in islice(drawn, 100):
        height, width = upright_size(image)
        for shape in shapes[:20]:
            votes += np.sign(_shared_pixels(shape.data, width) - _shared_pixels(shape.data, height))
    return bool(votes > 0)
