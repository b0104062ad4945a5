"""Rank the pairs of a split by the regions in which a model is sure that the label is wrong."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.progress import track
from fastai_ext.evaluation.scores import as_split, ignored_in, naming_pair
from fastai_ext.inference.decision import RowScores, label_dtype
from fastai_ext.inference.options import AS_TRAINED, PredictOptions
from fastai_ext.inference.predictor import Predictor, read_scores

__all__ = ["Change", "PixelScores", "Suspect", "dispute", "rank_pairs", "score_pixels", "suspicion"]

_BASE = 1 << 16  # above any class id, to number a pair of them
_SURE = 0.5  # the predicted class's margin in probability over the labelled one
_TOLERANCE = 0.005  # by which outlines may differ, as a fraction of the image's mean side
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
    pairs, suspects = as_split(pairs, predictor.card), []
    for place in track(range(len(pairs)), len(pairs), "Auditing"):
        image, mask = pairs[place]
        with naming_pair(pairs, place):
            scores = score_pixels(predictor, image, mask, ignored_in(pairs), options)
        _, changes = dispute(mask.numpy(), scores)
        suspects.append(Suspect(place, suspicion(changes), scores.loss, changes))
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
        losses.append(-labelled[known].clamp(min=1e-12).log().sum().item())
        n_labelled.append(int(known.sum()))
        return best.to(label_dtype(predictor.card)), (highest - labelled) * known

    prediction, margin = read_scores(predictor, [image], options, read)
    return PixelScores(prediction, margin, sum(losses) / max(sum(n_labelled), 1))


def dispute(truth: np.ndarray, scores: PixelScores) -> tuple[np.ndarray, list[Change]]:
    """Return the disputed pixels as `(H,W)` booleans, and their changes, the likeliest first."""
    prediction = scores.prediction
    radius = max(round(_TOLERANCE * truth.size**0.5), 1)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    sure = scores.margin >= _SURE
    # Where each has the other's class nearby, only an outline differs. Eroding the regions
    # instead would erase thin classes.
    sure &= ~(_is_near(prediction, truth, sure, disc) & _is_near(truth, prediction, sure, disc))
    smallest, disputed = _SMALLEST_REGION * truth.size, np.zeros_like(sure)
    codes, counts = np.unique(_pairs(truth, prediction, sure), return_counts=True)
    for label, predicted in (divmod(code, _BASE) for code in codes[counts >= smallest].tolist()):
        disputed |= _large_regions(sure & (truth == label) & (prediction == predicted), smallest)

    margin = scores.margin[disputed]
    weights = margin**_STEEPNESS * (_RIM + _wholeness(prediction, disputed))
    codes, places, counts = np.unique(
        _pairs(truth, prediction, disputed), return_inverse=True, return_counts=True
    )
    margins = np.bincount(places, margin) / counts
    evidence = np.bincount(places, weights) / truth.size
    columns = *divmod(codes, _BASE), counts / truth.size, margins, evidence
    changes = map(Change, *(column.tolist() for column in columns))
    return disputed, sorted(changes, key=lambda change: -change.evidence)


def suspicion(changes: Iterable[Change]) -> float:
    """Return an image's score. The roots let several changes outweigh one that is as large."""
    return sum((change.evidence**0.5 for change in changes), 0.0)


def _pairs(truth: np.ndarray, prediction: np.ndarray, asked: np.ndarray) -> np.ndarray:
    return truth[asked].astype(np.int64) * _BASE + prediction[asked]


def _wholeness(prediction: np.ndarray, disputed: np.ndarray) -> np.ndarray:
    """Return, for each disputed pixel, the fraction of its predicted region that is disputed."""
    predicted = prediction[disputed]
    fractions = np.zeros(len(predicted))
    for label in np.unique(predicted):
        _, regions, sizes, _ = cv2.connectedComponentsWithStats((prediction == label).view("u1"))
        own = regions[disputed][predicted == label]
        fractions[predicted == label] = np.bincount(own)[own] / sizes[own, cv2.CC_STAT_AREA]
    return fractions


def _is_near(own: np.ndarray, other: np.ndarray, asked: np.ndarray, disc: np.ndarray) -> np.ndarray:
    """Say, for the `asked` pixels, whether their class in `own` lies within `disc` in `other`."""
    near = np.zeros_like(asked)
    for label in np.unique(own[asked]):
        near |= (own == label) & cv2.dilate((other == label).view(np.uint8), disc).view(bool)
    return near


def _large_regions(pixels: np.ndarray, smallest: float) -> np.ndarray:
    _, regions, statistics, _ = cv2.connectedComponentsWithStats(pixels.view(np.uint8))
    return pixels & (statistics[:, cv2.CC_STAT_AREA] >= smallest)[regions.astype(int)]
