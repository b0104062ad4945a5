"""Choose the images that a report shows."""

import math
from typing import Any

import numpy as np

from fastai_ext.data.splits import CheckedSplit
from fastai_ext.evaluation.scores import Evaluation, percent
from fastai_ext.inference.decision import object_class
from fastai_ext.inference.predictor import Predictor
from fastai_ext.metrics.counts import ratio
from fastai_ext.report.pictures import Example

__all__ = ["worst_and_best"]

_EXAMPLES = 4


def _ranking(evaluation: Evaluation) -> tuple[str, np.ndarray, np.ndarray]:
    """Return the name of the score that ranks images, each one's, and its wrong pixels."""
    index = object_class(evaluation.classes)
    intersection, union = evaluation.overlaps.swapaxes(0, 1)
    wrong = (union - intersection).sum(1)
    if index is None or not union[:, index].any():
        return "mIoU", evaluation.image_scores(), wrong
    return f"{evaluation.classes[index]} IoU", ratio(intersection, union)[:, index], wrong


def worst_and_best(
    predictor: Predictor, pairs: CheckedSplit, evaluation: Evaluation, **options: Any
) -> tuple[list[Example], list[Example]]:
    """Predict a few images of each kind again, with the `options` that they were scored with."""
    name, scores, wrong = _ranking(evaluation)

    def example(index: int) -> Example:
        image, mask = pairs[index]
        caption = f"{pairs.pair_name(index)} ({name} {percent(scores[index])})"
        return Example(caption, image, mask.numpy(), predictor.predict(image, **options))

    ranked = np.lexsort((-wrong, scores))[: np.count_nonzero(~np.isnan(scores))].tolist()
    n_worst = min(_EXAMPLES, math.ceil(len(ranked) / 2))
    worst, best = ranked[:n_worst], ranked[n_worst:][::-1][:_EXAMPLES]
    return [*map(example, worst)], [*map(example, best)]
