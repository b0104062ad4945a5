"""The report: one HTML file that needs no network and no scripts."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fastai_ext.evaluation.scores import Evaluation
from fastai_ext.imaging.palette import Palette
from fastai_ext.report.html import TEMPLATES, data_url, gallery_entry
from fastai_ext.report.pictures import PANELS, Example, panels
from fastai_ext.report.plots import plot_class_iou, plot_confusion, plot_history, plot_thresholds

__all__ = ["render_report"]

_ERRORS_LISTED = 12


def _figure_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        # The browser draws the text with its own fonts, so matplotlib's needn't have the letters.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg")
    return data_url(buffer.getvalue(), "svg+xml")


def _commonest_errors(
    matrix: np.ndarray, classes: Sequence[str]
) -> list[tuple[str, str, int, float]]:
    """Return each error's true class, predicted class, pixels and fraction of the true class."""
    wrong = matrix - np.diag(matrix.diagonal())
    largest = np.argsort(-wrong, axis=None)[:_ERRORS_LISTED]
    return [
        (classes[i], classes[j], wrong[i, j], wrong[i, j] / matrix[i].sum())
        for i, j in np.column_stack(np.unravel_index(largest, wrong.shape))
        if wrong[i, j]
    ]


def _gallery_entry(example: Example, classes: Sequence[str], palette: Palette) -> dict[str, Any]:
    return gallery_entry(
        example, zip(PANELS, panels(example, palette), strict=True), classes, palette
    )


def _training(
    history: Sequence[Mapping[str, Any]], rates: Sequence[float], best_epoch: int | None
) -> dict[str, Any]:
    return {
        "best_epoch": best_epoch,
        "last_epoch": history[-1]["epoch"],
        "seconds": sum(row["time"] for row in history),
        "data_seconds": sum(row.get("data_time_s") or 0 for row in history),
        "curves": _figure_url(plot_history(history, rates=rates)),
    }


def _threshold_chart(evaluation: Evaluation) -> str | None:
    curve, rule = evaluation.curve, evaluation.card.decision
    if curve is None or np.isnan(curve.average_precision):
        return None
    used = 0.5 if rule.threshold is None else rule.threshold
    mark = f", tuned on {rule.tuned_on}" if rule.tuned_on else ""
    marks = {f"in use: {used}{mark}": used}
    if (best := evaluation.best_threshold) is not None and best != used:
        marks[f"best: {best}, tuned on {evaluation.split}"] = best
    # Drawn for another split, the scores by threshold would invite tuning on it.
    return _figure_url(plot_thresholds(curve, marks, by_threshold=best is not None))


def render_report(
    title: str,
    *,
    evaluation: Evaluation,
    examples: Mapping[str, Sequence[Example]],
    palette: Palette | None = None,
    history: Sequence[Mapping[str, Any]] = (),
    rates: Sequence[float] = (),
    best_epoch: int | None = None,
    monitor: str = "miou",
    data: str | None = None,
    generator: str = "fastai-ext train",
) -> str:
    """Return a model's report as HTML, with its pictures embedded.

    Args:
        title: The page's title and heading.
        evaluation: The model's counts.
        examples: Each heading, and the images to show under it.
        palette: The RGB colour of each class.
        history: One row for each epoch, as in `FitResult.history`. Without any, the page says
            nothing of training.
        rates: The learning rate at each step.
        best_epoch: The epoch of the best model, counted from 0.
        monitor: The column that chose it.
        data: What was scored, unless it is the run's validation split.
        generator: The command that writes the page, by which it knows its own file.
    """
    classes, palette, confusion = evaluation.classes, evaluation.card.palette, evaluation.confusion
    return TEMPLATES.get_template("page.html").render(
        title=title,
        data=data,
        generator=generator,
        monitor=monitor,
        scores=evaluation.as_dict(),
        training=_training(history, rates, best_epoch) if history else None,
        threshold_chart=_threshold_chart(evaluation),
        iou_chart=_figure_url(plot_class_iou(confusion.iou, classes, palette=palette)),
        confusion_chart=_figure_url(plot_confusion(confusion.matrix, classes)),
        errors=_commonest_errors(confusion.matrix, classes),
        galleries={
            heading: [_gallery_entry(example, classes, palette) for example in shown]
            for heading, shown in examples.items()
        },
    )
