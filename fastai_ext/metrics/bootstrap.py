"""Bootstrap confidence intervals for mIoU, by resampling images."""

from collections.abc import Iterator

import numpy as np

__all__ = ["miou_interval", "paired_interval"]

_RESAMPLES = 2000
_BOUNDS = (2.5, 97.5)


def _resampled_miou(overlaps: np.ndarray) -> Iterator[float]:
    """Yield the mIoU of resampled sets. Sets of the same size get the same draws."""
    rng, n = np.random.default_rng(0), len(overlaps)
    flat = overlaps.reshape(n, -1).astype(float)
    for _ in range(_RESAMPLES):
        repeats = np.bincount(rng.integers(n, size=n), minlength=n)
        intersection, union = (repeats @ flat).reshape(2, -1)
        present = union > 0
        yield (intersection[present] / union[present]).mean() if present.any() else np.nan


def miou_interval(overlaps: np.ndarray) -> tuple[float, float]:
    """Return a 95% bootstrap interval from `(images, 2, classes)` intersections and unions."""
    low, high = np.nanpercentile(list(_resampled_miou(overlaps)), _BOUNDS)
    return float(low), float(high)


def paired_interval(baseline: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Return the interval of `other`'s gain in mIoU over `baseline`, on the same images."""
    gains = np.subtract(list(_resampled_miou(other)), list(_resampled_miou(baseline)))
    low, high = np.nanpercentile(gains, _BOUNDS)
    return float(low), float(high)
