"""Rank the pairs of a split by the regions in which a model is sure that the label is wrong."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from fastai_ext.data.scan import count_values
from fastai_ext.errors import InputError
from fastai_ext.evaluation.passes import over_pairs
from fastai_ext.evaluation.scores import as_split, ignored_in
from fastai_ext.inference.decision import RowScores, label_dtype
from fastai_ext.inference.options import AS_TRAINED, PredictOptions
from fastai_ext.inference.predictor import Predictor, read_scores

__all__ = ["Change", "PixelScores", "Suspect", "dispute", "rank_pairs", "score_pixels", "suspicion"]

_BASE = 1 << 16  # above any class id, to number a pair of them
_SURE = 0.5  # the predicted class's margin in probability over the labelled one
_TOLERANCE = 0.005  # by which outlines may differ, as a fraction of the image's mean side
_WIDEST_RADIUS = 8  # of a dilation, whose cost for each pixel grows with its square
_SMALLEST_REGION = 0.0005  # of the image
_STEEPNESS = 12  # a margin of 0.99 weighs 0.89, and one of 0.9 only 0.28
_RIM = 0.2  # the weight of a region's rim. A region that is disputed whole weighs 1 more.


class PixelScores(NamedTuple):
    """A model's `(H,W)` classes, their margin over the labels, and its mean cross-entropy."""

    prediction: np.ndarray
    margin: np.ndarray
    loss: float


class Change(NamedTuple):
    """A suspected change of class, its fraction of the image, and the model's mean margin there.

    `evidence` is that area, weighted by how sure the model is and how whole the regions are.
    """

    label: int
    predicted: int
    area: float
    margin: float
    evidence: float


class Suspect(NamedTuple):
    """A pair's place in its split, its score and loss, and its changes with the likeliest first."""

    place: int
    suspicion: float
    loss: float
    changes: list[Change]


def rank_pairs(
    predictor: Predictor, pairs: Any, options: PredictOptions = AS_TRAINED
) -> list[Suspect]:
    """Return all `(image, mask)` pairs of a split, the most suspect first."""
    if predictor.card.overlapping:
        raise InputError(
            "The audit takes one class for each pixel, and this model's classes overlap. To find "
            "wrong labels, evaluate it on train, and look at the report's worst images."
        )
    pairs = as_split(pairs, predictor.card)

    def judge(place: int, mask: Tensor, scores: PixelScores) -> Suspect:
        _, changes = dispute(mask.numpy(), scores)
        return Suspect(place, suspicion(changes), scores.loss, changes)

    score = partial(score_pixels, predictor, ignore_index=ignored_in(pairs), options=options)
    suspects = over_pairs(predictor, pairs, "Auditing", score, judge)
    return sorted(suspects, key=lambda suspect: (-suspect.suspicion, -suspect.loss))


def score_pixels(
    predictor: Predictor, image: Tensor, truth: Tensor, ignore_index: int, options: PredictOptions
) -> PixelScores:
    """Compare the model's probabilities with `truth`. Ignored pixels have no margin and no loss."""
    losses, n_labelled = [], []

    def read(chunk: RowScores) -> tuple[Tensor, Tensor]:
        [probabilities] = chunk.probabilities()
        labels = truth[chunk.rows].to(probabilities.device, torch.long)
        known = labels != ignore_index
        [labelled] = probabilities.gather(0, (labels * known).unsqueeze(0))
        highest, best = probabilities.max(0)
        losses.append(-labelled.clamp(min=1e-12).log_().mul_(known).sum())
        n_labelled.append(known.count_nonzero())
        return best.to(label_dtype(predictor.card)), highest.sub_(labelled).mul_(known)

    prediction, margin = read_scores(predictor, [image], options, read)
    return PixelScores(
        prediction, margin, sum(map(float, losses)) / max(sum(map(int, n_labelled)), 1)
    )


def dispute(truth: np.ndarray, scores: PixelScores) -> tuple[np.ndarray, list[Change]]:
    """Return the disputed pixels as `(H,W)` booleans, and their changes, the likeliest first."""
    prediction = scores.prediction
    radius = max(round(_TOLERANCE * truth.size**0.5), 1)
    places = np.flatnonzero(sure := scores.margin >= _SURE)
    # Where each has the other's class nearby, only an outline differs. Eroding the regions
    # instead would erase thin classes.
    places = places[_is_near(prediction, truth, places, radius)]
    sure.flat[places[_is_near(truth, prediction, places, radius)]] = False
    smallest, disputed = _SMALLEST_REGION * truth.size, np.zeros_like(sure)
    codes, counts = _counted(truth[sure].astype(np.int64) * _BASE + prediction[sure])
    pairs = [divmod(code, _BASE) for code in codes[counts >= smallest].tolist()]
    for label, predicted in pairs:
        disputed |= _large_regions(sure & (truth == label) & (prediction == predicted), smallest)
    changes = [
        change
        for predicted in {predicted for _, predicted in pairs}
        for change in _changes_to(predicted, truth, scores, disputed)
    ]
    return disputed, sorted(changes, key=lambda change: (-change.evidence, change))


def suspicion(changes: Iterable[Change]) -> float:
    """Return an image's score. The roots let several changes outweigh one that is as large."""
    return sum((change.evidence**0.5 for change in changes), 0.0)


def _counted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return count_values(values) if values.size else (values, values)


def _changes_to(
    predicted: int, truth: np.ndarray, scores: PixelScores, disputed: np.ndarray
) -> Iterator[Change]:
    """Yield a change for each label of the disputed pixels that are predicted as one class."""
    inside = scores.prediction == predicted
    _, regions = cv2.connectedComponents(inside.view(np.uint8))
    own = inside & disputed
    labels, margin, region = truth[own], scores.margin[own], regions[own]
    wholeness = np.bincount(region, minlength=len(sizes := _sizes(regions))) / sizes.clip(1)
    weights = margin**_STEEPNESS * (_RIM + wholeness.astype(np.float32))[region]
    for label, count in zip(*(part.tolist() for part in _counted(labels)), strict=True):
        margins, evidence = (part[labels == label].sum(dtype=float) for part in (margin, weights))
        area = count / truth.size
        yield Change(label, predicted, area, float(margins / count), float(evidence / truth.size))


def _sizes(regions: np.ndarray) -> np.ndarray:
    """Return the number of pixels of each numbered region."""
    return np.bincount(*count_values(regions))


def _is_near(own: np.ndarray, other: np.ndarray, places: np.ndarray, radius: int) -> np.ndarray:
    """Say, for some pixels, whether their class in `own` lies within `radius` in `other`.

    A large image is searched in square blocks, which is exact to within about a block.
    """
    block, labels = math.ceil(radius / _WIDEST_RADIUS), own.flat[places]
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * round(radius / block) + 1,) * 2)
    near = np.zeros(len(places), bool)
    for label in _counted(labels)[0].tolist():
        rows, columns = (it // block for it in np.divmod(places[labels == label], own.shape[1]))
        top, left = (max(it.min() - len(disc), 0) for it in (rows, columns))
        bottom, right = (it.max() + len(disc) for it in (rows, columns))
        around = other[top * block : bottom * block, left * block : right * block]
        found = cv2.dilate(_any_in_blocks(around == label, block).view(np.uint8), disc)
        near[labels == label] = found[rows - top, columns - left]
    return near


def _any_in_blocks(pixels: np.ndarray, block: int) -> np.ndarray:
    if block == 1:
        return pixels
    pixels = np.pad(pixels, [(0, -length % block) for length in pixels.shape])
    rows = pixels.reshape(-1, block, pixels.shape[1]).max(1)
    return rows.reshape(len(rows), -1, block).max(2)


def _large_regions(pixels: np.ndarray, smallest: float) -> np.ndarray:
    """Clear the regions of fewer pixels than `smallest`, in place."""
    x, y, width, height = cv2.boundingRect(pixels.view(np.uint8))
    box = pixels[y : y + height, x : x + width]
    _, regions = cv2.connectedComponents(box.view(np.uint8))
    box &= (_sizes(regions) >= smallest)[np.asarray(regions, np.int32)]
    return pixels
