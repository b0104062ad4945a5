"""The files of `evaluate --out`: a report, and a row of scores for each image."""

import csv
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from fastai_ext.base.files import write_csv, write_text
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.evaluation.score_names import PER_CLASS
from fastai_ext.evaluation.scores import IMAGE_HEADER, Evaluation
from fastai_ext.inference.predictor import Predictor
from fastai_ext.report.examples import worst_and_best
from fastai_ext.report.html import is_page_of

__all__ = ["SCORE_FILES", "write_score_files"]

_REPORT, _ROWS = "report.html", "image_scores.csv"
_GENERATOR = "fastai-ext evaluate"


def _is_rows(path: Path) -> bool:
    """Know the file by its header, so that one with a column of the user's notes isn't ours."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if file.read(len(start := ",".join(IMAGE_HEADER) + ",")) != start:
            return False
        [rest] = csv.reader([file.readline()])
    return all(column.startswith(tuple(f"{score}/" for score in PER_CLASS)) for column in rest)


# Each name, and whether we wrote such a file.
SCORE_FILES: dict[str, Callable[[Path], bool]] = {
    _REPORT: partial(is_page_of, _GENERATOR),
    _ROWS: _is_rows,
}


def write_score_files(
    folder: Path,
    title: str,
    data: str,
    predictor: Predictor,
    pairs: CheckedSplit,
    evaluation: Evaluation,
    **options: Any,
) -> None:
    """Write `SCORE_FILES` for `pairs`, which are called `data`, and were scored with `options`."""
    from fastai_ext.report.page import render_report  # matplotlib is slow to import

    worst, best = worst_and_best(predictor, pairs, evaluation, **options)
    page = render_report(
        title,
        evaluation=evaluation,
        examples={"Worst images": worst, "Best images": best},
        palette=predictor.palette,
        data=data,
        generator=_GENERATOR,
    )
    header = [IMAGE_HEADER[0], *next(evaluation.image_rows())]
    rows = ([pairs.pair_name(i), *row.values()] for i, row in enumerate(evaluation.image_rows()))
    write_csv(folder / _ROWS, chain([header], rows), bom=True)
    write_text(folder / _REPORT, page)
