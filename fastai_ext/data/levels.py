"""Find the range of each band of deep images, from a small sketch of each image."""

import math
from collections.abc import Sequence

import numpy as np

from fastai_ext.imaging.preprocessing import Levels

__all__ = ["Sketch", "contrast_of", "extremes", "pooled_levels", "sketch_bands"]

Sketch = list[list[float]]  # for each band, its number of known pixels and then its `_QUANTILES`

_MOST_SAMPLES = 2**17
_TAIL = 0.005
# Each quantile stands for the pixels between two edges. The first and last are the extremes.
_LOWER_EDGES = np.array([0, 0, 0.001, 0.003, 0.007, 0.015, 0.03, 0.06, 0.12, 0.25])
_EDGES = np.concatenate([_LOWER_EDGES, [0.5], 1 - _LOWER_EDGES[::-1]])
_QUANTILES = (_EDGES[:-1] + _EDGES[1:]) / 2
# These mean "no data" by custom, also in files that have no tag to say so.
_FILLERS = np.array([-9999, -32767, -32768], np.float32)
_FILLERS = np.concatenate([_FILLERS, _FILLERS / 65535])


def _known(values: np.ndarray) -> np.ndarray:
    return values[(np.abs(values) < 1e38) & ~np.isin(values, _FILLERS)]


def contrast_of(image: np.ndarray) -> float:
    """Return the span of an `(H,W,C)` image's values, less the outer 1%. Bytes count in 255ths."""
    sample = image[:: -(-len(image) // 32), :: -(-image.shape[1] // 32)]
    values = np.sort(sample.ravel() / 255 if image.dtype == np.uint8 else _known(sample))
    tail = len(values) // 100
    return float(values[-1 - tail]) - float(values[tail]) if len(values) else 0.0


def sketch_bands(image: np.ndarray) -> Sketch:
    """Summarise each band of an `(H,W,C)` float image, leaving out the pixels without data."""
    step = math.ceil(math.sqrt(image.shape[0] * image.shape[1] / _MOST_SAMPLES))
    sketch = []
    for band in image[::step, ::step].transpose(2, 0, 1):
        known = np.sort(_known(band))
        places = np.rint(_QUANTILES * (len(known) - 1)).astype(int)
        values = known[places] if len(known) else np.zeros(len(places))
        sketch.append([len(known) * step**2, *values.tolist()])
    return sketch


def extremes(sketches: Sequence[Sketch]) -> tuple[float, float]:
    """Return the lowest and the highest value in any band."""
    values = np.array(sketches)[..., 1:]
    return float(values.min()), float(values.max())


def _weighted_quantiles(values: np.ndarray, weights: np.ndarray, at: list[float]) -> np.ndarray:
    """Invert the cumulative weights. `np.quantile` takes weights only from numpy 2."""
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order])
    return values[order[np.searchsorted(cumulative / cumulative[-1], at)]]


def pooled_levels(sketches: Sequence[Sketch]) -> Levels:
    """Return the `(low, high)` of each band, over the pixels of all the images.

    They are the extremes, but at most half the range beyond the 0.5th and 99.5th percentiles. So
    hot pixels can't darken the rest, and small bright objects still stand out from it.
    """
    levels = []
    for band in np.array(sketches).transpose(1, 0, 2):
        band = band[band[:, 0] > 0]
        if not len(band):
            levels.append((0.0, 1.0))
            continue
        values, weights = band[:, 1:], band[:, :1] * np.diff(_EDGES)
        low, high = _weighted_quantiles(values.ravel(), weights.ravel(), [_TAIL, 1 - _TAIL])
        room = (high - low) / 2 or math.inf
        low, high = max(values.min(), low - room), min(values.max(), high + room)
        levels.append((float(low), float(high if high > low else low + max(abs(low), 1))))
    return tuple(levels)
