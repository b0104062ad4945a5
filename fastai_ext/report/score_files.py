"""Score any model with `evaluate`, and show the scores: in a notebook, a page or a run's files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from fastai_ext.base.files import PathLike, Signature, claim, write_bytes, write_csv, write_text
from fastai_ext.base.limits import LARGEST_HEADER
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.evaluation.score_names import PER_CLASS
from fastai_ext.evaluation.scores import IMAGE_HEADER, Scores, count_scores, percent
from fastai_ext.evaluation.subject import model_and_pairs
from fastai_ext.inference.decision import object_of
from fastai_ext.inference.options import PredictOptions
from fastai_ext.inference.predictor import Predictor
from fastai_ext.metrics.boundary import DEFAULT_TOLERANCE
from fastai_ext.metrics.counts import ratio
from fastai_ext.report.page import framed, page_signature, render_report
from fastai_ext.report.pictures import Example

__all__ = ["Evaluation", "evaluate", "score_files", "write_run_report", "write_score_files"]

_EXAMPLES, _MISSES = 4, 24
_GENERATOR = "fastai-ext evaluate"
# The whole header, so that a table with a column of the user's notes isn't ours.
_HEADER = rf'{",".join(IMAGE_HEADER)}(,(SCORE/[^,\n]*|"SCORE/([^"]|"")*"))+\r?\n'
_HEADER = _HEADER.replace("SCORE", f"({'|'.join(PER_CLASS)})")
_ROWS = Signature(rb"\A(\xef\xbb\xbf)?" + _HEADER.encode(), reach=LARGEST_HEADER)


@dataclass(frozen=True, repr=False)
class Evaluation(Scores):
    """What `evaluate` returns. In a notebook it shows its report.

    Attributes:
        miou: The mean of the classes' IoUs, from 0 to 1.
        confusion: The `ConfusionMatrix`, which has each class's IoU, Dice, precision and recall.
            Where classes overlap, it is an `OverlapCounts`.
        best_threshold: For two classes on validation data, the one with the object's best IoU.
    """

    predictor: Predictor
    options: PredictOptions

    def report(self, path: PathLike) -> Path:
        """Write the scores, the commonest errors and the worst and best images as one HTML page.

        Args:
            path: The file. Only an earlier report of this kind is replaced.

        Returns:
            That path.
        """
        claim({Path(path): page_signature(_GENERATOR)})
        write_text(path, self._page(Path(path).stem, self.split))
        return Path(path)

    def _page(self, title: str, data: str) -> str:
        examples = self._misses() | self._examples()
        return render_report(
            title, evaluation=self, examples=examples, data=data, generator=_GENERATOR
        )

    def _example(self, place: int, score: str) -> Example:
        image, mask = self.pairs[place]
        labels = self.predictor.predict(image, **self.options.changed())
        return Example(f"{self.pairs.pair_name(place)} ({score})", image, mask.numpy(), labels)

    def _misses(self) -> dict[str, list[Example]]:
        """Predict the faulty images that were accepted again, from the lowest score."""
        if self.verdicts is None or self.card.verdict is None:
            return {}
        places, scores = self.verdicts.missed(self.card.verdict.threshold), self.verdicts.scores
        shown = [self._example(it, f"score {scores[it]:.4g}") for it in places[:_MISSES].tolist()]
        return {f"Faulty images that were missed ({len(shown)} of {len(places)})": shown}

    def _examples(self) -> dict[str, list[Example]]:
        """Predict a few of the worst and the best images again."""
        name, scores = "mIoU", self.by_image["miou"]
        intersection, union = self.overlaps.swapaxes(0, 1)
        if (found := object_of(self.card)) is not None and union[:, found].any():
            name, scores = f"{self.classes[found]} IoU", ratio(intersection, union)[:, found]

        def example(place: int) -> Example:
            return self._example(place, f"{name} {percent(scores[place])}")

        wrong = (union - intersection).sum(1)
        ranked = np.lexsort((-wrong, scores))[: np.count_nonzero(~np.isnan(scores))].tolist()
        n_worst = min(_EXAMPLES, math.ceil(len(ranked) / 2))
        worst, best = ranked[:n_worst], ranked[n_worst:][::-1][:_EXAMPLES]
        return {"Worst images": [*map(example, worst)], "Best images": [*map(example, best)]}

    def __repr__(self) -> str:
        headline = f"mIoU {percent(self.miou)} on {len(self.overlaps)} {self.split} images."
        return " ".join([headline, *self.caveats()])

    def _repr_html_(self) -> str:
        return framed(self._page("Evaluation", self.split))


def evaluate(
    model: Any,
    pairs: Any = None,
    *,
    split: str = "val",
    tolerance: float = DEFAULT_TOLERANCE,
    flip: bool = False,
    scales: Sequence[float] = (1.0,),
    window: int | None = None,
    overlap: float = 0.25,
    size: int | Literal["native"] | None = None,
) -> Evaluation:
    """Score a model on whole images at their masks' own size, as `fastai-ext evaluate` does.

    Images that the model is known to have been trained on are left out.

    Args:
        model: A Learner, or a `Predictor`.
        pairs: A data set of `(image, mask)`, such as `open_dataset(root)["test"]`. By default,
            the Learner's own split, before its transforms.
        split: What the pairs are: "val", "test" or "train". A threshold is tuned on "val" alone,
            and no image of "train" is left out.
        tolerance: The distance in pixels within which boundary F1 takes an outline for right.
        flip, scales, window, overlap, size: As in `Predictor.predict`.

    Raises:
        InputError: `Predictor.from_learner` refuses the Learner, an image doesn't fit the model,
            or no image or labelled pixel is left.
    """
    options = PredictOptions(flip, scales, window, overlap, size)
    predictor, pairs = model_and_pairs(model, pairs, split)
    scores = count_scores(predictor, pairs, options, split=split, tolerance=tolerance)
    return Evaluation(**vars(scores), predictor=predictor, options=options)


def score_files(folder: Path) -> dict[Path, Signature]:
    """Return what `write_score_files` writes, to `claim` before the scoring."""
    return {folder / "report.html": page_signature(_GENERATOR), folder / "image_scores.csv": _ROWS}


def write_score_files(folder: Path, title: str, data: str, evaluation: Evaluation) -> None:
    """Write a report and each image's scores, for pairs that are called `data` in the report."""
    page, name_of = evaluation._page(title, data), evaluation.pairs.pair_name
    header = [IMAGE_HEADER[0], *next(evaluation.image_rows())]
    rows = ([name_of(i), *row.values()] for i, row in enumerate(evaluation.image_rows()))
    report, table = score_files(folder)
    write_csv(table, chain([header], rows), bom=True)
    write_text(report, page)


def write_run_report(
    folder: Path, title: str, val: Evaluation, dataset: SegmentationData, **more: Any
) -> None:
    """Write a run's class_scores.csv, predictions.png and report.html.

    `more` is the `test`, `history`, `rates`, `best_epoch` and `monitor` of `render_report`.
    """
    from fastai_ext.report.plots import encode_figure, plot_predictions  # slow to import

    rows, examples = val.per_class(), val._examples()
    write_csv(folder / "class_scores.csv", [rows[0], *map(dict.values, rows)], bom=True)
    worst, best = examples.values()
    figure = plot_predictions(best[:2] + worst[:1], val.classes, palette=val.card.palette)
    write_bytes(folder / "predictions.png", encode_figure(figure, "png"))
    page = render_report(
        title, evaluation=val, examples=examples, relatives=_some_relatives(dataset), **more
    )
    write_text(folder / "report.html", page)


def _some_relatives(dataset: SegmentationData) -> list[dict[str, Tensor]]:
    """Return a few images of a few groups, from the largest to the smallest."""

    def spread(items: Sequence[Any]) -> list[Any]:
        places = np.linspace(0, len(items) - 1, min(_EXAMPLES, len(items))).round().astype(int)
        return [items[place] for place in places]

    splits = {name: checked_split(dataset, name) for name in dataset}
    return [
        {f"{name}: {splits[name].pair_name(at)}": splits[name][at][0] for name, at in spread(group)}
        for group in spread(dataset.relatives)
    ]
