"""The report: one HTML file that needs no network and no scripts."""

import base64
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fastai_ext.inference.evaluation import Evaluation, percent
from fastai_ext.palette import Palette
from fastai_ext.report.pictures import PANELS, Example, panels
from fastai_ext.report.plots import plot_class_iou, plot_confusion, plot_history

__all__ = ["render_report"]

_CONFUSIONS_LISTED = 12


def _embedded(content: bytes, kind: str, description: str, css: str = "") -> str:
    data = base64.b64encode(content).decode()
    return f'<img class="{css}" alt="{escape(description)}" src="data:image/{kind};base64,{data}">'


def _figure(figure: Figure, description: str, css: str = "fit") -> str:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        # The browser draws the text with its own fonts, so matplotlib's needn't have the letters.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg")
    return _embedded(buffer.getvalue(), "svg+xml", description, css)


def _picture(pixels: np.ndarray, panel: str) -> str:
    buffer, kind = io.BytesIO(), "png" if panel in ("truth", "prediction") else "jpeg"
    Image.fromarray(pixels).save(buffer, kind)
    return _embedded(buffer.getvalue(), kind, panel)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    table = f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    return f'<div class="scroll">{table}</div>'


def _tiles(
    scores: Mapping[str, Any], history: Sequence[Mapping[str, Any]], best_epoch: int | None
) -> str:
    seconds = sum(row["time"] for row in history)
    waited = sum(row.get("data_time_s") or 0 for row in history)
    low, high = map(percent, scores["miou_interval"])
    tiles = {
        f"mIoU (95%: {low} to {high})": percent(scores["miou"]),
        "pixel accuracy": percent(scores["pixel_acc"]),
        "mean accuracy": percent(scores["mean_acc"]),
        f"best of epochs 0 to {history[-1]['epoch']}": str(best_epoch),
        "minutes of training": f"{seconds / 60:.1f}",
        "of the time spent waiting for data": f"{waited / seconds:.0%}",
    }
    return (
        '<div class="tiles">'
        + "".join(f"<div><b>{v}</b>{k}</div>" for k, v in tiles.items())
        + "</div>"
    )


def _commonest_confusions(matrix: np.ndarray, classes: Sequence[str]) -> str:
    wrong = matrix - np.diag(matrix.diagonal())
    cells = np.column_stack(
        np.unravel_index(np.argsort(-wrong, axis=None)[:_CONFUSIONS_LISTED], wrong.shape)
    )
    rows = [
        [
            f"{classes[i]} → {classes[j]}",
            f"{wrong[i, j]:,}",
            percent(wrong[i, j] / matrix[i].sum()),
        ]
        for i, j in cells
        if wrong[i, j]
    ]
    return _table(["commonest errors", "pixels", "% of the class"], rows)


def _example(example: Example, classes: Sequence[str], palette: Palette) -> str:
    pictures = zip(panels(example, palette), PANELS, strict=True)
    cells = "".join(f"<div>{_picture(pixels, panel)}{panel}</div>" for pixels, panel in pictures)
    labels = np.union1d(example.truth, example.prediction).tolist()
    keys = [(classes[it], palette[it]) for it in labels if 0 <= it < len(classes)]
    keys += [("unlabelled", (0, 0, 0))] * (len(keys) < len(labels))
    legend = "".join(
        f'<li><i style="background:rgb{rgb}"></i>{escape(name)}</li>' for name, rgb in keys
    )
    return (
        f"<figure><figcaption><b>{escape(example.name)}</b></figcaption>"
        f'<div class="panels">{cells}</div><ul class="legend">{legend}</ul></figure>'
    )


def render_report(
    title: str,
    *,
    history: Sequence[Mapping[str, Any]],
    rates: Sequence[float],
    best_epoch: int | None,
    evaluation: Evaluation,
    examples: Mapping[str, Sequence[Example]],
    palette: Palette,
) -> str:
    """Return the page for a run. `examples` maps a heading to the images shown under it."""
    scores, classes, confusion = evaluation.as_dict(), evaluation.classes, evaluation.confusion
    per_class = [
        [
            it["name"],
            *(percent(it[key]) for key in ("iou", "precision", "recall")),
            f"{it['pixels']:,}",
        ]
        for it in scores["per_class"]
    ]
    chart = _figure(plot_class_iou(confusion.iou, classes, palette=palette), "IoU of each class")
    matrix = _figure(plot_confusion(confusion.matrix, classes), "confusion matrix", css="")
    sections = {
        "Training": _figure(plot_history(history, rates=rates), "curves of the run"),
        "Classes": f'<div class="beside"><div class="scroll">{chart}</div>'
        f"{_table(['class', 'IoU', 'precision', 'recall', 'pixels'], per_class)}</div>",
        "Confusion matrix": f'<div class="beside"><div class="scroll">{matrix}</div>'
        f"{_commonest_confusions(confusion.matrix, classes)}</div>",
    }
    for heading, shown in examples.items():
        sections[heading] = "".join(_example(example, classes, palette) for example in shown)
    style = files("fastai_ext.report").joinpath("style.css").read_text()
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{style}</style></head><body><h1>{escape(title)}</h1>"
        f"<p>The best model on {scores['images']} validation images, at their masks' own size.</p>"
        + _tiles(scores, history, best_epoch)
        + "".join(f"<h2>{escape(heading)}</h2>{body}" for heading, body in sections.items() if body)
        + "</body></html>"
    )
