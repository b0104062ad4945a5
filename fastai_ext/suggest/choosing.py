"""Choose varied images by their features: each is the least like any that is there already."""

import numpy as np
from scipy.stats import rankdata

__all__ = ["choose", "directions"]

_COMPONENTS = 32


def directions(features: np.ndarray) -> np.ndarray:
    """Return `(N,D)` features as short vectors, along the axes in which the whole set varies most.

    What only a stray image has lies off those axes, so oddities don't fill the choice.
    """
    centred = features - features.mean(0)
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64))
    variances, axes = variances[-_COMPONENTS:], axes[:, -_COMPONENTS:]
    # Half-way to whitening, or the lighting alone would decide.
    return centred @ (axes / np.maximum(variances, 1e-6) ** 0.25).astype(np.float32)


def choose(
    vectors: np.ndarray,
    count: int,
    *,
    groups: np.ndarray,
    is_free: np.ndarray,
    is_labelled: np.ndarray,
    doubts: np.ndarray,
) -> list[int]:
    """Return the places of up to `count` images, in the order of their choice.

    Args:
        vectors: Each image's `directions`.
        count: How many are wanted.
        groups: Each image's group of relatives, of which only one is chosen.
        is_free: Whether an image may be chosen.
        is_labelled: Whether a model has learnt from it, so that others should be unlike it.
        doubts: How unsure that model is of it. Only their order counts.
    """
    lengths = np.linalg.norm(vectors, axis=1)
    unit, is_free = vectors / (lengths[:, None] + 1e-12), is_free.copy()
    weights, likeness = np.zeros(len(unit)), np.full(len(unit), -1.0)
    weights[is_free] = rankdata(doubts[is_free])
    for vector in unit[is_labelled]:
        np.maximum(likeness, unit @ vector, out=likeness)
    chosen: list[int] = []
    while len(chosen) < count and is_free.any():
        # With nothing to differ from, the most ordinary image begins.
        gains = (
            (1 - likeness) * weights if chosen or is_labelled.any() else -lengths / (weights + 1)
        )
        chosen.append(place := int(np.where(is_free, gains, -np.inf).argmax()))
        is_free &= groups != groups[place]
        np.maximum(likeness, unit @ unit[place], out=likeness)
    return chosen
