"""One config's gain over another, and how much of it may be noise from images, folds and seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from fastai_ext.metrics.bootstrap import gain_intervals, iou_scores

__all__ = ["Gain", "Match", "mean_and_spread", "paired_gain"]


class Match(NamedTuple):
    """Two sides on the same images: each model's `(images, 2, classes)` overlaps, one a seed."""

    baselines: Sequence[np.ndarray]
    others: Sequence[np.ndarray]
    groups: Sequence[str] | None = None


class Gain(NamedTuple):
    """The gain in mIoU and then in each class's IoU, with 95% bounds. NaN where unknown."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_and_spread(scores: Sequence[np.ndarray] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and sample standard deviation, leaving out NaN."""
    known = np.ma.masked_invalid(scores)
    return known.mean(0).filled(np.nan), known.std(0, ddof=1).filled(np.nan)


def _scores(models: Sequence[np.ndarray]) -> np.ndarray:
    return np.ma.masked_invalid([iou_scores(overlaps.sum(0)) for overlaps in models])


def paired_gain(matches: Sequence[Match]) -> Gain:
    """Return the mean gain over one match, or over one for each fold.

    Folds differ in their images and in their training, so Student's paired interval over them has
    both kinds of noise. A single match is bootstrapped, and widened by any spread between seeds.
    """
    sides = [(_scores(match.baselines), _scores(match.others)) for match in matches]
    gains = np.ma.stack([others.mean(0) - baselines.mean(0) for baselines, others in sides])
    gain, spread = mean_and_spread(gains.filled(np.nan))
    if len(matches) > 1:
        folds = np.maximum(gains.count(0), 1)
        margin = stdtrit(folds - 1, 0.975) * spread / np.sqrt(folds)
        low, high = gain - margin, gain + margin
    else:
        low, high = gain_intervals(*matches[0])
        if sum(map(len, sides[0])) > 2:
            margin = _seed_margin(*sides[0])
            low, high = gain - np.hypot(gain - low, margin), gain + np.hypot(high - gain, margin)
    return Gain(gain, low.clip(-1), high.clip(max=1))


def _seed_margin(baselines: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return half of Student's interval. The variance is pooled, as one side may have one seed."""
    counts = [np.maximum(np.ma.count(side, 0), 1) for side in (baselines, others)]
    freedom = counts[0] + counts[1] - 2
    squares = sum(((side - side.mean(0)) ** 2).sum(0) for side in (baselines, others))
    variance = np.ma.filled(squares / np.maximum(freedom, 1), np.nan)
    return stdtrit(freedom, 0.975) * np.sqrt(variance * (1 / counts[0] + 1 / counts[1]))
