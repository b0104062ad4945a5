"""Lay one image's fine detail over another's, and measure how well they agree.

A pose is a `(2,3)` affine matrix from the first image to the second, about their centres.
"""

from collections.abc import Iterator

import cv2
import numpy as np

from fastai_ext.data.relatives.signatures import CENTRE, SIDE, blur

__all__ = ["agreement", "are_related", "likely_shifts"]

_Aligned = tuple[np.ndarray, np.ndarray, float]  # two images, and the share that overlaps
_INSIDE = np.pad(np.ones((SIDE - 2, SIDE - 2), np.float32), 1)  # filters distort the outer pixels
_Y, _X = (np.mgrid[:SIDE, :SIDE] - CENTRE).reshape(2, -1)
_POINTS = np.array([_X, _Y, np.ones_like(_X)], np.float32)
_NEAR_ZERO = np.ix_([-1, 0, 1], [-1, 0, 1])
_SMALLEST_OVERLAP = 0.08
_CHANCE = 0.07  # about the highest peak that unrelated images give
_STEPS = 4
_LEAST_SPREAD = 0.15


def _warp(image: np.ndarray, pose: np.ndarray) -> np.ndarray:
    matrix = pose.copy()
    matrix[:, 2] += CENTRE * (1 - pose[:, 0] - pose[:, 1])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, (SIDE, SIDE), flags=flags)


def _correlate(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the phase correlation at each shift. It gives lines and blobs little weight."""
    from scipy import fft  # slow to import, and a set's groups are often cached

    first, second = fft.rfft2(np.stack([one, other]))
    spectrum = second * first.conj()
    power = np.abs(spectrum)
    # The mean keeps a weave's empty frequencies from counting. The factor brings copies near 1.
    return fft.irfft2(spectrum * (1.6 / (power + power.mean() / 3 + 1e-3)))


def _spread(one: np.ndarray, other: np.ndarray) -> float:
    """Return the correlation that four fifths of the blocks with any detail reach."""
    product, energy = (
        cv2.resize(it, (8, 8), interpolation=cv2.INTER_AREA)
        for it in (one * other, (one * one + other * other) / 2)
    )
    blocks = np.sort(product[energy > 0.1] / energy[energy > 0.1])
    return float(blocks[len(blocks) // 5]) if len(blocks) else 0.0


def _refine(one: np.ndarray, other: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """Return the small pose that best aligns two nearly aligned images, by a Gauss-Newton step."""
    mean, error = blur(one + other, 1.4) / 2, (blur(one - other, 1.4) * overlap).ravel()
    slopes = (cv2.Sobel(mean, -1, x, 1 - x, ksize=1, scale=0.5).ravel() for x in (1, 0))
    jacobian = np.concatenate([slope * _POINTS for slope in slopes])
    normal = jacobian @ jacobian.T.copy() + np.eye(6) / 1000
    return 1.5 * np.linalg.solve(normal, jacobian @ error).reshape(2, 3)  # noise shortens steps


def _alignments(one: np.ndarray, other: np.ndarray, pose: np.ndarray) -> Iterator[_Aligned]:
    """Yield the images' overlap at a pose, and then at ever better ones."""
    other = other * _INSIDE
    for step in range(_STEPS + 1):
        overlap = _warp(_INSIDE, pose) * _INSIDE
        if (area := cv2.mean(overlap)[0]) < _SMALLEST_OVERLAP:
            return
        fixed, moved = one * overlap, _warp(other, pose) * overlap
        yield fixed, moved, area
        if step < _STEPS:
            pose = pose + pose[:, :2] @ _refine(fixed, moved, overlap)


def _margin(one: np.ndarray, other: np.ndarray, area: float) -> float:
    """Return how much better two images fit as they lie than at any shift, as weaves also would."""
    peaks = _correlate(one, other)
    peak = peaks[0, 0]
    peaks[_NEAR_ZERO] = 0
    return float((peak - peaks.max()) * area**0.5)


def agreement(one: np.ndarray, other: np.ndarray, pose: np.ndarray) -> float:
    """Return how well two images' detail agrees near a pose: 1 for copies, and 0 by chance."""
    return max((_margin(*aligned) for aligned in _alignments(one, other, pose)), default=0)


def are_related(one: np.ndarray, other: np.ndarray, pose: np.ndarray, enough: float) -> bool:
    """Return whether the `agreement` is enough, and covers more than a shared logo or frame."""
    return any(
        _spread(fixed, moved) > _LEAST_SPREAD and _margin(fixed, moved, area) >= enough
        for fixed, moved, area in _alignments(one, other, pose)
    )


def likely_shifts(one: np.ndarray, other: np.ndarray) -> list[np.ndarray]:
    """Return the poses at which two images may overlap without any turn or zoom."""
    _, peak, _, (x, y) = cv2.minMaxLoc(_correlate(one * _INSIDE, other * _INSIDE))
    # The correlation wraps round, so a peak stands for four shifts.
    return [
        np.array([[1.0, 0, dx], [0, 1, dy]])
        for dx in (x, x - SIDE)
        for dy in (y, y - SIDE)
        if peak > _CHANCE and (SIDE - abs(dx)) * (SIDE - abs(dy)) > _SMALLEST_OVERLAP * SIDE**2
    ]
