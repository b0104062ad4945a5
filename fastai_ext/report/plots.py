"""Figures of a run. Each is a matplotlib `Figure`: show it in a notebook, or call `.savefig`."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fastai_ext.errors import printable
from fastai_ext.evaluation.score_names import PER_CLASS
from fastai_ext.imaging.palette import Palette, default_palette
from fastai_ext.inference.decision import shown_labels
from fastai_ext.metrics.curve import PrecisionRecallCurve
from fastai_ext.metrics.direction import is_loss
from fastai_ext.report.pictures import Example, panels

__all__ = [
    "encode_figure",
    "plot_class_iou",
    "plot_confusion",
    "plot_history",
    "plot_predictions",
    "plot_thresholds",
    "plot_verdicts",
]

_ROW_INCHES = 0.19
_SCORES = ("miou", "pixel_acc", "mean_acc")
_LONGEST_LEGEND = 12


def encode_figure(figure: Figure, kind: str) -> bytes:
    """Return a figure as the contents of a "png" or an "svg" file."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        # A browser draws the report's text with its own fonts, so ours needn't have the letters.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer := io.BytesIO(), format=kind)
    return buffer.getvalue()


def _literal(name: str, longest: int = 28) -> str:
    """Shorten a name, and keep matplotlib from reading its dollar signs as a formula."""
    name = printable(name)
    return (name if len(name) <= longest else name[: longest - 1] + "…").replace("$", r"\$")


def _tidy(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)


def _panel_of(column: str) -> str:
    score, slash, _ = column.partition("/")
    if slash and score in PER_CLASS:  # before losses, since a class may be called "forest loss"
        return f"{score} by class"
    return "loss" if is_loss(column) else "scores" if column in _SCORES else column


def plot_history(
    history: Sequence[Mapping[str, Any]], *, rates: Sequence[float] | None = None
) -> Figure:
    """Plot a run's losses and metrics against the epoch.

    Args:
        history: One row for each epoch, as in `FitResult.history`. Missing values are left out.
        rates: The learning rate at each step, to plot in one more panel.

    Returns:
        A matplotlib figure, with one panel for the losses, one for the segmentation scores, one
        for each score that has columns by class, and one for each other column.
    """
    groups: dict[str, list[str]] = {"loss": [], "scores": []}
    for name in history[0]:
        if name not in ("epoch", "time"):
            groups.setdefault(_panel_of(name), []).append(name)
    groups = {title: columns for title, columns in groups.items() if columns}
    epochs = history[0]["epoch"] - 0.5, history[-1]["epoch"] + 0.5
    count = len(groups) + (rates is not None)
    across = min(count, 4)
    down = -(-count // across)
    figure = Figure((3.4 * across, 2.9 * down), layout="constrained")
    axes = [figure.add_subplot(down, across, place + 1) for place in range(count)]
    for ax, (title, columns) in zip(axes, groups.items(), strict=False):
        for column in columns:
            points = np.array([(row["epoch"], row[column]) for row in history], float)
            ax.plot(*points[np.isfinite(points[:, 1])].T, marker=".", label=_literal(column))
        is_one_class = len(columns) == 1 and title.endswith(" by class")
        ax.set(title=_literal(columns[0] if is_one_class else title), xlabel="epoch", xlim=epochs)
        if 1 < len(columns) <= _LONGEST_LEGEND:
            ax.legend(frameon=False, fontsize=None if len(columns) <= 4 else 6)
    if rates is not None:
        axes[-1].plot(rates)
        axes[-1].set(title="learning rate", xlabel="step")
    for ax in axes:
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        _tidy(ax)
    return figure


def plot_thresholds(
    curve: PrecisionRecallCurve, marks: Mapping[str, float], *, by_threshold: bool
) -> Figure:
    """Plot precision against recall, and with `by_threshold`, the scores against the threshold.

    Args:
        curve: The counts, which must include some of the object.
        marks: The thresholds to point out, by their labels.
        by_threshold: Whether to draw the second panel.
    """
    thresholds = curve.thresholds
    scores = {"IoU": curve.iou, "precision": curve.precision, "recall": curve.recall}
    figure = Figure((5.2 * (1 + by_threshold), 3.9), layout="constrained")
    axes = figure.subplots(1, 1 + by_threshold, squeeze=False)[0]
    axes[0].plot(100 * scores["recall"], 100 * scores["precision"])
    axes[0].set(xlabel="recall (%)", ylabel="precision (%)", xlim=(0, 101))
    for ax in axes[1:]:
        for name, values in scores.items():
            ax.plot(thresholds, 100 * values, label=name, linewidth=2.5 if name == "IoU" else 1.2)
        ax.set(xlabel="threshold", ylabel="score (%)", xlim=(0, 1))
    for (label, threshold), colour in zip(marks.items(), ("black", "C3"), strict=False):
        index = np.searchsorted(thresholds, np.float32(threshold))
        point = 100 * scores["recall"][index], 100 * scores["precision"][index]
        axes[0].plot(*point, "o", color=colour, label=_literal(label, 60))
        for ax in axes[1:]:
            ax.axvline(threshold, color=colour, linestyle=":")
    for ax in axes:
        ax.set(ylim=(0, 101))
        ax.legend(frameon=False)
        _tidy(ax)
    return figure


def plot_verdicts(misses: np.ndarray, false_rejects: np.ndarray, in_use: Sequence[float]) -> Figure:
    """Plot the false-reject rate against the miss rate, and mark the pair of them `in_use`."""
    figure = Figure((5.2, 3.9), layout="constrained")
    ax = figure.add_subplot()
    ax.plot(100 * misses, 100 * false_rejects)
    ax.plot(*np.multiply(100, in_use), "o", color="black", label="the rule in use")
    ax.set(xlabel="faulty images missed (%)", ylabel="sound images rejected (%)")
    ax.legend(frameon=False)
    _tidy(ax)
    return figure


def plot_class_iou(
    iou: np.ndarray, classes: Sequence[str], *, palette: Palette | None = None
) -> Figure:
    """Plot each class's IoU as a bar, with the best at the top.

    Args:
        iou: `(C,)` scores from 0 to 1, such as `ConfusionMatrix.iou`. A NaN gets no bar.
        classes: The `C` class names.
        palette: An RGB colour, from 0 to 255, for each class. None gives the default colours.

    Returns:
        A matplotlib figure, with the scores in percent.
    """
    order = [index for index in np.argsort(-iou) if not np.isnan(iou[index])]
    colours = np.array(palette or default_palette(len(classes))) / 255
    figure = Figure((5.5, 0.7 + 1.3 * _ROW_INCHES * len(order)), layout="constrained")
    ax = figure.add_subplot()
    bars = ax.barh(range(len(order)), 100 * iou[order], color=colours[order])
    ax.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
    ax.set_yticks(range(len(order)), [_literal(classes[index]) for index in order], fontsize=9)
    ax.set(xlim=(0, 110), ylim=(len(order) - 0.4, -0.6), xlabel="IoU (%)")
    ax.spines[["top", "right"]].set_visible(False)
    return figure


def plot_confusion(matrix: np.ndarray, classes: Sequence[str]) -> Figure:
    """Plot a confusion matrix, with each row in percent of its true class.

    Args:
        matrix: `(C,C)` counts, with a row for each true class and a column for each predicted one.
        classes: The `C` class names. A class that is neither true nor predicted is left out.

    Returns:
        A matplotlib figure, which grows with the number of classes.
    """
    present = np.flatnonzero(matrix.sum(0) + matrix.sum(1))
    counts = matrix[np.ix_(present, present)]
    percents = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    is_small = len(present) <= 24
    inches = 2.5 + len(present) * (0.36 if is_small else 0.7 * _ROW_INCHES)
    figure = Figure((inches, inches), layout="constrained")
    ax = figure.add_subplot()
    ax.imshow(percents, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    names, size = [_literal(classes[index]) for index in present.tolist()], 9 if is_small else 7
    ax.set_xticks(range(len(names)), names, rotation=90, fontsize=size)
    ax.set_yticks(range(len(names)), names, fontsize=size)
    ax.set(xlabel="predicted (% of the true class)", ylabel="true")
    for row, column in np.argwhere(percents >= 0.5) if is_small else ():
        colour = "white" if percents[row, column] > 55 else "black"
        text = f"{percents[row, column]:.0f}"
        ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    return figure


def plot_predictions(
    examples: Sequence[tuple[str, Any, Any, Any]],
    classes: Sequence[str],
    *,
    palette: Palette | None = None,
) -> Figure:
    """Plot images beside their true masks, their predicted masks and the wrong pixels.

    Args:
        examples: One `(name, image, truth, prediction)` for each row. The image is a `(C,H,W)`
            tensor, of which three bands are shown, and the masks are `(H,W)` integer labels.
        classes: The class names. Any other label is drawn black, as unlabelled.
        palette: An RGB colour, from 0 to 255, for each class. None gives the default colours.

    Returns:
        A matplotlib figure, with a legend of the classes shown.
    """
    palette = palette or default_palette(len(classes))
    rows = [Example(*example) for example in examples]
    masks = [shown_labels(np.asarray(mask)) for row in rows for mask in (row.truth, row.prediction)]
    labels = np.unique(np.concatenate([np.unique(mask) for mask in masks]))
    shown = [label for label in labels.tolist() if 0 <= label < len(classes)]
    aspect = min(max(rows[0].image.shape[1] / rows[0].image.shape[2], 0.1), 4)
    figure = Figure(
        (10, 2.45 * aspect * len(rows) + 0.5 + 0.25 * -(-len(shown) // 6)), layout="constrained"
    )
    for axes, example in zip(figure.subplots(len(rows), 4, squeeze=False), rows, strict=True):
        for ax, (title, picture) in zip(axes, panels(example, palette).items(), strict=True):
            ax.imshow(picture)
            ax.set(xticks=[], yticks=[], title=title if example is rows[0] else "")
        axes[0].set_ylabel(_literal(example.name), fontsize=8)
    keys = [Patch(color=np.divide(palette[label], 255), label=str(label)) for label in shown]
    legend = figure.legend(handles=keys, loc="outside lower center", ncols=6, frameon=False)
    for text, label in zip(legend.get_texts(), shown, strict=True):
        text.set_text(_literal(classes[label]))  # as a label, `_background_` would be left out
    return figure
