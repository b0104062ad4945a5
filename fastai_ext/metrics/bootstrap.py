"""Bootstrap confidence intervals for IoUs, by resampling images or groups of them."""

from collections.abc import Iterator, Sequence

import numpy as np

__all__ = ["count_groups", "gain_intervals", "iou_scores", "miou_interval"]

_RESAMPLES = 2000
_BOUNDS = (2.5, 97.5)

Groups = Sequence[str] | None  # each image's, such as its patient; None if they are independent


def count_groups(groups: Groups) -> int | None:
    """Return the number of groups that the bootstrap draws, or None if it draws images."""
    return None if groups is None else len(set(groups))


def iou_scores(totals: np.ndarray) -> np.ndarray:
    """Turn `(2, classes)` intersections and unions into the mIoU, followed by each class's IoU.

    A class with no union is NaN, and counts in no mean.
    """
    intersection, union = totals
    present = union > 0
    ious = np.where(present, intersection / np.maximum(union, 1), np.nan)
    return np.append(ious[present].mean() if present.any() else np.nan, ious)


def _resampled_scores(overlaps: np.ndarray, groups: Groups) -> Iterator[np.ndarray]:
    """Yield the `iou_scores` of resampled sets. Sets of the same images get the same draws."""
    flat = overlaps.reshape(len(overlaps), -1).astype(float)
    if groups is not None:
        places = {group: place for place, group in enumerate(dict.fromkeys(groups))}
        images, flat = flat, np.zeros((len(places), flat.shape[1]))
        np.add.at(flat, [places[group] for group in groups], images)
    rng, n = np.random.default_rng(0), len(flat)
    for _ in range(_RESAMPLES):
        repeats = np.bincount(rng.integers(n, size=n), minlength=n)
        yield iou_scores((repeats @ flat).reshape(2, -1))


def miou_interval(overlaps: np.ndarray, groups: Groups = None) -> tuple[float, float]:
    """Return a 95% bootstrap interval from `(images, 2, classes)` intersections and unions.

    A single image or group says nothing of how they vary, so its interval is 0 to 1.
    """
    if (count_groups(groups) or len(overlaps)) == 1:
        return 0.0, 1.0
    mious = [scores[0] for scores in _resampled_scores(overlaps, groups)]
    low, high = np.nanpercentile(mious, _BOUNDS)
    return float(low), float(high)


def gain_intervals(
    baselines: Sequence[np.ndarray], others: Sequence[np.ndarray], groups: Groups = None
) -> np.ndarray:
    """Return `(2, 1 + classes)` bounds on the gain in mean `iou_scores`, on the same images.

    Each side has the overlaps of one model or more. A score that a side lacks has NaN bounds, and
    a single image or group gives -1 to 1.
    """

    def mean_draws(models: Sequence[np.ndarray]) -> np.ndarray:
        draws = [list(_resampled_scores(overlaps, groups)) for overlaps in models]
        return np.ma.masked_invalid(draws).mean(0).filled(np.nan)

    gains = mean_draws(others) - mean_draws(baselines)
    known = ~np.isnan(gains).all(0)
    bounds = np.full((2, len(known)), np.nan)
    is_one_group = (count_groups(groups) or len(others[0])) == 1
    bounds[:, known] = (
        [[-1], [1]] if is_one_group else np.nanpercentile(gains[:, known], _BOUNDS, 0)
    )
    return bounds
