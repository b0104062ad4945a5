"""The files that show a model's scores: those of an evaluation, and those of a finished run."""

import math
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fastai_ext.base.files import Signature, write_bytes, write_csv, write_text
from fastai_ext.base.limits import LARGEST_HEADER
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.evaluation.score_names import PER_CLASS
from fastai_ext.evaluation.scores import IMAGE_HEADER, Evaluation, percent
from fastai_ext.inference.decision import object_class
from fastai_ext.inference.options import AS_TRAINED, PredictOptions
from fastai_ext.inference.predictor import Predictor
from fastai_ext.metrics.counts import ratio
from fastai_ext.report.page import page_signature, render_report
from fastai_ext.report.pictures import Example

__all__ = ["score_files", "write_run_report", "write_score_files"]

_EXAMPLES = 4
_GENERATOR = "fastai-ext evaluate"
# The whole header, so that a table with a column of the user's notes isn't ours.
_HEADER = rf'{",".join(IMAGE_HEADER)}(,(SCORE/[^,\n]*|"SCORE/([^"]|"")*"))+\r?\n'
_HEADER = _HEADER.replace("SCORE", f"({'|'.join(PER_CLASS)})")
_ROWS = Signature(rb"\A(\xef\xbb\xbf)?" + _HEADER.encode(), reach=LARGEST_HEADER)


def score_files(folder: Path) -> dict[Path, Signature]:
    """Return what `write_score_files` writes, to `claim` before the scoring."""
    return {folder / "report.html": page_signature(_GENERATOR), folder / "image_scores.csv": _ROWS}


def _worst_and_best(
    predictor: Predictor, pairs: CheckedSplit, evaluation: Evaluation, options: PredictOptions
) -> tuple[list[Example], list[Example]]:
    """Predict a few images of each kind again, with the `options` that they were scored with."""
    name, scores = "mIoU", evaluation.by_image["miou"]
    intersection, union = evaluation.overlaps.swapaxes(0, 1)
    if (found := object_class(evaluation.classes)) is not None and union[:, found].any():
        name, scores = f"{evaluation.classes[found]} IoU", ratio(intersection, union)[:, found]

    def example(place: int) -> Example:
        image, mask = pairs[place]
        caption = f"{pairs.pair_name(place)} ({name} {percent(scores[place])})"
        return Example(caption, image, mask.numpy(), predictor.predict(image, **options.changed()))

    wrong = (union - intersection).sum(1)
    ranked = np.lexsort((-wrong, scores))[: np.count_nonzero(~np.isnan(scores))].tolist()
    n_worst = min(_EXAMPLES, math.ceil(len(ranked) / 2))
    worst, best = ranked[:n_worst], ranked[n_worst:][::-1][:_EXAMPLES]
    return [*map(example, worst)], [*map(example, best)]


def write_score_files(
    folder: Path,
    title: str,
    data: str,
    predictor: Predictor,
    pairs: CheckedSplit,
    evaluation: Evaluation,
    options: PredictOptions = AS_TRAINED,
) -> None:
    """Write a report and each image's scores, for `pairs` that are called `data` in the report."""
    worst, best = _worst_and_best(predictor, pairs, evaluation, options)
    examples = {"Worst images": worst, "Best images": best}
    page = render_report(
        title, evaluation=evaluation, examples=examples, data=data, generator=_GENERATOR
    )
    header = [IMAGE_HEADER[0], *next(evaluation.image_rows())]
    rows = ([pairs.pair_name(i), *row.values()] for i, row in enumerate(evaluation.image_rows()))
    report, table = score_files(folder)
    write_csv(table, chain([header], rows), bom=True)
    write_text(report, page)


def write_run_report(
    folder: Path,
    title: str,
    predictor: Predictor,
    pairs: CheckedSplit,
    evaluation: Evaluation,
    options: PredictOptions = AS_TRAINED,
    **training: Any,
) -> None:
    """Write a run's class_scores.csv, predictions.png and report.html.

    `training` is the `history`, `rates`, `best_epoch` and `monitor` of `render_report`.
    """
    from fastai_ext.report.plots import encode_figure, plot_predictions  # slow to import

    rows = evaluation.per_class()
    write_csv(folder / "class_scores.csv", [rows[0], *map(dict.values, rows)], bom=True)
    worst, best = _worst_and_best(predictor, pairs, evaluation, options)
    figure = plot_predictions(best[:2] + worst[:1], predictor.classes, palette=predictor.palette)
    write_bytes(folder / "predictions.png", encode_figure(figure, "png"))
    examples = {"Worst images": worst, "Best images": best}
    page = render_report(title, evaluation=evaluation, examples=examples, **training)
    write_text(folder / "report.html", page)
