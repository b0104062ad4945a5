"""Reduce an image to the 1.5 kB that its relatives are found by."""

import cv2
import numpy as np

from fastai_ext.data.fingerprints import LENGTH, fingerprint_of_grey, to_grey

__all__ = ["CENTRE", "RECORD", "SIDE", "VERSION", "blur", "signature", "unpack_detail"]

VERSION = 3  # raise it when `signature` changes
SIDE = 64  # of the square that every image is squeezed into
CENTRE = (SIDE - 1) / 2
_LANDMARKS = {
    1.0: 38,
    1.35: 14,
}  # how many of each size. A crop's large ones are its source's small
_BORDER = 4

# A landmark is a spot and its surroundings, seen in a direction and a handedness that they
# themselves decide. So its `look` is the same in a mirrored, turned or shifted copy.
_LANDMARK = np.dtype(
    [
        ("xy", "i1", 2),  # quarters of a pixel from the centre
        ("turn", "u1"),  # twice the direction in 128ths of a circle, plus 1 if mirrored
        ("look", "u1", 8),
    ]
)
RECORD = np.dtype(
    [
        ("fingerprint", "u1", LENGTH),  # first, where `fingerprints.fingerprint` reads it
        ("detail", "u1", -(-SIDE * SIDE // 5)),  # each pixel is -1, 0 or 1, and five fit a byte
        ("layout", "i1", 12 * 12),  # coarse detail, which changes slowly in a video
        ("count", "u1"),
        ("landmarks", _LANDMARK, sum(_LANDMARKS.values())),
    ]
)
_PLACES = 3 ** np.arange(5)
_DIGITS = (np.arange(3**5)[:, None] // _PLACES % 3 - 1).astype(np.float32)
_RINGS = np.outer([2, 3.7, 5.3, 7], np.exp(2j * np.pi * np.arange(16) / 16)).ravel()
_MIRROR = np.arange(64).reshape(4, 16)[:, -np.arange(16)].ravel()  # the same points, reflected
_HANDEDNESS = np.sin(2 * np.angle(_RINGS))  # a weighting that a mirror negates


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """Return a float32 image under a Gaussian blur."""
    size = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(image, (size, size), sigma, borderType=cv2.BORDER_REFLECT)


def _detail(image: np.ndarray, finest: float, coarsest: float) -> np.ndarray:
    """Return what lies between two blurs, at one contrast everywhere, whatever the lighting."""
    detail = blur(image, finest) - blur(image, coarsest)
    energy = blur(detail * detail, 2 * coarsest)
    return detail / np.sqrt(energy + 1e-7)  # the constant keeps flat areas flat


def _sample(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    xy = points.astype(np.complex64)[..., None].view(np.float32)
    return cv2.remap(image, xy, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _find_spots(detail: np.ndarray, count: int) -> np.ndarray:
    """Return the centres of the most distinct light and dark spots, as `x + iy`."""
    smooth = blur(detail, 1)
    xx, yy, xy = (cv2.Sobel(smooth, -1, *order) for order in ((2, 0), (0, 2), (1, 1)))
    strength = xx * yy - xy * xy  # which is zero along a line
    is_peak = (strength == cv2.dilate(strength, np.ones((3, 3)))) & (strength > 1e-3)
    y, x = np.argwhere(is_peak[_BORDER:-_BORDER, _BORDER:-_BORDER]).T + _BORDER
    best = np.argsort(-strength[y, x], kind="stable")[:count]
    y, x = y[best], x[best]
    # The top of a parabola through three pixels gives a fraction of a pixel.
    before, after = strength[[y, y - 1], [x - 1, x]], strength[[y, y + 1], [x + 1, x]]
    dx, dy = (after - before) / (2 * (2 * strength[y, x] - after - before) + 1e-9)
    return x + dx + 1j * (y + dy)


def _find_landmarks(image: np.ndarray, size: float, count: int) -> np.ndarray:
    detail = _detail(image, 1.2 * size, 2.6 * size)
    spots = _find_spots(detail, count)[:, None]
    landmarks = np.zeros(len(spots), _LANDMARK)
    if len(spots):
        angle = np.angle((_sample(detail, spots + size * _RINGS) * _RINGS).sum(1))
        plain = _sample(detail, spots + size * np.exp(1j * angle)[:, None] * _RINGS)
        is_mirrored = (plain * _HANDEDNESS).sum(1) < 0
        landmarks["xy"] = np.round(4 * (spots.view(float) - CENTRE))
        landmarks["turn"] = 2 * (np.round(angle * 64 / np.pi) % 128) + is_mirrored
        landmarks["look"] = np.packbits(
            np.where(is_mirrored[:, None], plain[:, _MIRROR], plain) > 0, 1
        )
    return landmarks


def _resized(image: np.ndarray, side: int) -> np.ndarray:
    """Return an image as a square. Enlarging by area would give all small images one grid."""
    height, width = (min(side, length) for length in image.shape)
    image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_LINEAR)


def signature(pixels: np.ndarray) -> bytes:
    """Return the `RECORD` of `(H,W,C)` pixels, which may have any type and hold NaN."""
    grey, record = to_grey(pixels), np.zeros((), RECORD)
    record["fingerprint"] = np.frombuffer(fingerprint_of_grey(grey), np.uint8)
    small = _resized(grey, SIDE)
    if min(grey.shape) >= 8 and np.ptp(small) > 1e-5 * np.abs(small).max():
        small = (small - small.min()) / np.ptp(small)
        digits = np.round(_detail(small, 0.5, 1.1)).clip(-1, 1).ravel() + 1
        record["detail"] = np.append(digits, [1] * (-digits.size % 5)).reshape(-1, 5) @ _PLACES
        record["layout"] = (32 * _detail(_resized(small, 12), 0.3, 1.2).ravel()).clip(-127, 127)
        landmarks = np.concatenate([_find_landmarks(small, *it) for it in _LANDMARKS.items()])
        record["count"] = len(landmarks)
        record["landmarks"][: len(landmarks)] = landmarks
    else:
        record["detail"] = _PLACES.sum()  # all zeros
    return record.tobytes()


def unpack_detail(packed: np.ndarray) -> np.ndarray:
    """Return a record's `detail` as a `(SIDE,SIDE)` float32 image."""
    return _DIGITS.take(packed, 0).ravel()[: SIDE * SIDE].reshape(SIDE, SIDE)
