"""Pages that are one HTML file each, and need no network and no scripts. The report is one."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from markupsafe import escape
from PIL import Image
from torch import Tensor

from fastai_ext.base.files import Signature
from fastai_ext.errors import printable
from fastai_ext.evaluation.scores import Scores, percent
from fastai_ext.imaging.card import ModelCard
from fastai_ext.inference.decision import shown_labels
from fastai_ext.report.pictures import Example, panels, thumbnail

__all__ = ["TEMPLATES", "framed", "gallery_entry", "page_signature", "render_report"]

_ERRORS_LISTED = 12
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fastai_ext.report"),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(percent=percent, thousands="{:,}".format)


def page_signature(generator: str) -> Signature:
    """Return what tells the pages of the command `generator`."""
    return Signature(f'<meta name="generator" content="{generator}">'.encode(), reach=512)


def framed(page: str) -> str:
    """Return a page for a notebook, in a frame that keeps its styles to itself."""
    return (
        f'<iframe sandbox srcdoc="{escape(page)}" style="width:100%;height:40em;border:0"></iframe>'
    )


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _panel_url(title: str, pixels: np.ndarray) -> str:
    kind = "png" if title in ("truth", "label", "prediction") else "jpeg"
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
    return _data_url(buffer.getvalue(), kind)


def gallery_entry(
    example: Example, pictures: Mapping[str, np.ndarray], card: ModelCard
) -> dict[str, Any]:
    """Return an example's titled RGB `pictures` and its legend, as example.html takes them."""
    labels = np.union1d(shown_labels(example.truth), shown_labels(example.prediction)).tolist()
    legend = [(card.classes[i], card.palette[i]) for i in labels if 0 <= i < len(card.classes)]
    if len(legend) < len(labels):
        legend.append(("none" if card.overlapping else "unlabelled", (0, 0, 0)))
    urls = {title: _panel_url(title, pixels) for title, pixels in pictures.items()}
    return {"name": example.name, "pictures": urls, "legend": legend}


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


def _threshold_marks(evaluation: Scores) -> dict[str, float]:
    rule = evaluation.card.decision
    used = 0.5 if rule.threshold is None else float(np.ravel(rule.threshold)[0])
    marks = {f"in use: {used}{f', tuned on {rule.tuned_on}' if rule.tuned_on else ''}": used}
    if (best := evaluation.best_threshold) is not None and best != used:
        marks[f"best: {best}, tuned on {evaluation.split}"] = best
    return marks


def render_report(
    title: str,
    *,
    evaluation: Scores,
    examples: Mapping[str, Sequence[Example]],
    history: Sequence[Mapping[str, Any]] = (),
    rates: Sequence[float] = (),
    best_epoch: int | None = None,
    monitor: str = "miou",
    test: Scores | None = None,
    relatives: Sequence[Mapping[str, Tensor]] = (),
    data: str | None = None,
    generator: str = "fastai-ext train",
) -> str:
    """Return a model's report as HTML, with its pictures embedded.

    Args:
        title: The page's title and heading.
        evaluation: The model's counts.
        examples: Each heading, and the images to show under it.
        history: One row for each epoch, as in `FitResult.history`. Without any, the page says
            nothing of training.
        rates: The learning rate at each step.
        best_epoch: The epoch of the best model, counted from 0.
        monitor: The column that chose it.
        test: The counts on a test split, which then lead the page.
        relatives: A few groups of related images, each by its name.
        data: What was scored, unless it is the run's validation split.
        generator: The command that writes the page, by which it knows its own file.
    """
    from fastai_ext.report import plots  # matplotlib is slow to import

    card, confusion, curve = evaluation.card, evaluation.confusion, evaluation.curve
    scores = evaluation.as_dict()
    figures = {"iou": plots.plot_class_iou(confusion.iou, card.classes, palette=card.palette)}
    if not card.overlapping:  # or no class is taken for another
        figures["confusion"] = plots.plot_confusion(confusion.matrix, card.classes)
    if evaluation.verdicts and (verdicts := scores["verdicts"])["faulty"] and verdicts["sound"]:
        in_use = verdicts["miss_rate"], verdicts["false_reject_rate"]
        figures["verdicts"] = plots.plot_verdicts(*evaluation.verdicts.curve(), in_use)
    if history:
        figures["history"] = plots.plot_history(history, rates=rates)
    if curve is not None and not np.isnan(curve.average_precision):
        # Drawn for another split, the scores by threshold would invite tuning on it.
        marks, is_tuned = _threshold_marks(evaluation), evaluation.best_threshold is not None
        figures["thresholds"] = plots.plot_thresholds(curve, marks, by_threshold=is_tuned)
    return TEMPLATES.get_template("page.html").render(
        title=title,
        data=data,
        generator=generator,
        monitor=monitor,
        history=history,
        best_epoch=best_epoch,
        data_seconds=sum(row.get("data_time_s") or 0 for row in history),
        scores=scores,
        test=test and test.as_dict(),
        relatives=[
            {name: _panel_url(name, thumbnail(image)) for name, image in group.items()}
            for group in relatives
        ],
        charts={
            name: _data_url(plots.encode_figure(figure, "svg"), "svg+xml")
            for name, figure in figures.items()
        },
        errors=[] if card.overlapping else _commonest_errors(confusion.matrix, card.classes),
        galleries={
            heading: [gallery_entry(it, panels(it, card.palette), card) for it in shown]
            for heading, shown in examples.items()
        },
    )
