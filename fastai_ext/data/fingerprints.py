"""Short fingerprints, by which a model knows the images that it was trained on.

A fingerprint is 128 bits. Each says whether an image's fine detail agrees with a fixed random
pattern, so a copy changes few of them, and they are far too few to draw a picture from. Runs and
exported files store them, so `to_grey` and `fingerprint_of_grey` must never change.
"""

import hashlib
from collections.abc import Sequence

import cv2
import numpy as np

__all__ = ["LENGTH", "fingerprint", "fingerprint_of_grey", "is_among", "to_grey"]

LENGTH = 16  # bytes
_LONGEST_SIDE = 1024
_SAME = 10  # bits in which copies may differ. Unrelated images differ in about 64
_MARGIN = 8  # bits by which a copy is nearer than the look-alikes
_MOST_COPIES = 3  # more seen images than this, all about as near, are look-alikes
_CHUNK = 4096


def _views(square: np.ndarray) -> list[np.ndarray]:
    """Return the eight ways to mirror and turn a square."""
    return [it[::y, ::x] for it in (square, square.T) for y in (1, -1) for x in (1, -1)]


# The same 16 patterns in each of the 8 views. Mirroring or turning an image therefore only
# reorders its fingerprint's 16-bit words, by a row of `_ORDERS`.
_BITS = np.unpackbits(np.frombuffer(hashlib.shake_128(b"fastai_ext").digest(1800), np.uint8))
_PATTERNS = np.stack([_views(it) for it in _BITS.reshape(16, 30, 30)], 1).reshape(128, -1) * 2.0 - 1
_CORNERS = [view.tolist() for view in _views(np.arange(4).reshape(2, 2))]
_ORDERS = np.array(
    [[_CORNERS.index(it.tolist()) for it in _views(np.array(c))] for c in _CORNERS]
).T
_ONES = np.unpackbits(np.arange(2**16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(1)


def to_grey(pixels: np.ndarray) -> np.ndarray:
    """Return `(H,W,C)` pixels as finite float32 brightness, at most 1,024 pixels a side."""
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    for axis, side in enumerate(pixels.shape[:2]):
        if side > _LONGEST_SIDE:
            centres = (2 * np.arange(_LONGEST_SIDE) + 1) * side // (2 * _LONGEST_SIDE)
            pixels = pixels.take(centres, axis)
    bands = pixels.shape[2]
    if pixels.dtype == np.uint8 and bands == 1:
        return pixels[..., 0].astype(np.float32)
    weights = np.array([0.299, 0.587, 0.114] if bands == 3 else [1 / bands] * bands, np.float32)
    known = np.abs(pixels, dtype=np.float32) < 1e15  # the rest is NaN, or a filler for no data
    grey = np.einsum("hwc,c->hw", np.where(known, pixels, 0).astype(np.float32), weights)
    if not known.all() and (filled := known.any(2)).any():
        grey[~filled] = grey[filled].mean()
    return grey


def fingerprint_of_grey(grey: np.ndarray) -> bytes:
    """Return the fingerprint of what `to_grey` returned."""
    small = cv2.resize(grey, (32, 32), interpolation=cv2.INTER_AREA).astype(np.float64)
    detail = cv2.Laplacian(small, -1)[1:-1, 1:-1]
    strength = np.abs(detail)
    if min(grey.shape) < 8 or strength.max() <= 1e-5 * np.abs(small).max():
        # With so little detail, different images would match. A hash matches only exact copies.
        return hashlib.shake_128(grey.astype("<f4").tobytes()).digest(LENGTH)
    # Faint texture counts almost as much as strong edges, which look-alikes tend to share.
    detail = detail / (cv2.blur(strength, (3, 3)) + strength.mean() / 10)
    return np.packbits(np.einsum("pn,n->p", _PATTERNS, detail.ravel()) > 1e-6).tobytes()


def fingerprint(signature: bytes) -> bytes:
    """Return the fingerprint of the image that has this `relatives.signature`."""
    return signature[:LENGTH]


def _as_words(fingerprints: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(fingerprints), "<u2").reshape(len(fingerprints), 8)


def _sort_key(words: np.ndarray, first: int) -> np.ndarray:
    return np.ascontiguousarray(np.roll(words, -first, -1)[..., :4]).view("<u8")[..., 0]


def is_among(candidates: Sequence[bytes], seen: Sequence[bytes]) -> list[bool]:
    """Return whether each fingerprint is of the same image as one of `seen`.

    The image may have been resized, recompressed, relit, mirrored or turned by right angles.
    """
    if not seen:
        return [False] * len(candidates)
    known = _as_words(sorted(set(seen)))
    keys = [_sort_key(known, first) for first in range(8)]
    indexes = [(np.sort(key), np.argsort(key, kind="stable")) for key in keys]
    found: list[bool] = []
    for start in range(0, len(candidates), _CHUNK):
        views = _as_words(candidates[start : start + _CHUNK])[:, _ORDERS]
        # A copy sorts beside its original in at least one of the eight orders, so only those
        # neighbours are compared.
        places = [
            order.take(np.searchsorted(key, _sort_key(views, first)) + step, mode="clip")
            for first, (key, order) in enumerate(indexes)
            for step in (-2, -1, 0, 1)
        ]
        distances = np.hstack([_ONES[known[place] ^ views].sum(2) for place in places])
        nearest = distances.min(1)
        rivals = np.where(distances <= nearest[:, None] + _MARGIN, np.hstack(places), -1)
        count = (np.diff(np.sort(rivals), prepend=-1) > 0).sum(1)
        found += ((nearest == 0) | ((nearest <= _SAME) & (count <= _MOST_COPIES))).tolist()
    return found
