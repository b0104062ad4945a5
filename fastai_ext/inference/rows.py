"""The columns and the rows of areas.csv, objects.csv and verdicts.csv."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastai_ext.base.files import encode_csv
from fastai_ext.data.scan import count_values
from fastai_ext.imaging.card import ModelCard
from fastai_ext.inference.objects import OBJECT_COLUMNS, list_objects
from fastai_ext.inference.outputs import ImagePlan, OutputPlan, Prediction
from fastai_ext.inference.tables import Entry

__all__ = ["Table", "entry_of", "tables_of"]

_Row = Iterable[Any]


class Table(NamedTuple):
    """A table's file and header, and what gives an image's rows without their first cell."""

    path: Path
    header: list[str]
    rows: Callable[[Prediction, ImagePlan], Iterable[_Row]]


def tables_of(plan: OutputPlan, card: ModelCard) -> list[Table]:
    """Return the tables that a plan asks for."""
    area = [f"area_{plan.unit}2"] if plan.unit else []
    kinds: list[tuple[Path | None, list[str], Any]] = [
        (plan.areas, ["width", "height", *card.classes], _areas),
        (plan.objects, [*OBJECT_COLUMNS, *area], partial(_objects, plan)),
        (plan.verdicts, ["verdict", "score"], _verdict),
    ]
    return [Table(path, ["image", *columns], rows) for path, columns, rows in kinds if path]


def entry_of(table: Table, found: Prediction, image: ImagePlan) -> Entry:
    """Return an image's part of a table."""
    layers = map(found.layer, range(len(found.mask))) if found.card.overlapping else [found]
    paths = (mask.relative_to(table.path.parent).as_posix() for mask in image.masks)
    masks = {path: layer.comment for path, layer in zip(paths, layers, strict=True)}
    name = str(found.source)
    return Entry(masks, encode_csv((name, *row) for row in table.rows(found, image)).decode())


def _areas(found: Prediction, image: ImagePlan) -> Iterator[_Row]:
    if found.card.overlapping:
        pixels = np.count_nonzero(found.mask == 1, (1, 2))
    else:
        labels, counts = count_values(found.mask)
        pixels, is_class = np.zeros(len(found.card.classes), np.int64), labels != found.no_data
        pixels[labels[is_class]] = counts[is_class]
    yield found.mask.shape[-1], found.mask.shape[-2], *pixels.tolist()


def _objects(plan: OutputPlan, found: Prediction, image: ImagePlan) -> Iterator[_Row]:
    rows, scale = (
        list_objects(found.mask, found.fine_confidence, found.card, plan.min_area),
        image.pixel_area,
    )
    if plan.unit is None:
        return rows
    return ((*row, scale and float(f"{row[1] * scale:.10g}")) for row in rows)


def _verdict(found: Prediction, image: ImagePlan) -> Iterator[_Row]:
    if found.verdict:
        yield "reject" if found.verdict.reject else "accept", np.float32(found.verdict.score)
