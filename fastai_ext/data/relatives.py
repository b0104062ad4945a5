"""Find the images that show the same thing, so that a split keeps them on one side."""

from collections.abc import Sequence

import cv2
import numpy as np

__all__ = ["VERSION", "find_groups", "signature"]

VERSION = 1  # raise it when `signature` changes


def signature(pixels: np.ndarray) -> bytes:
    """Return the little that `find_groups` needs to know of `(H,W,C)` pixels."""
    grey = np.nan_to_num(pixels.mean(2, dtype=np.float32), posinf=0, neginf=0)
    small = cv2.resize(grey, (32, 32), interpolation=cv2.INTER_AREA)
    small = (small - small.min()) / (np.ptp(small) or 1)
    return (small * 255).round().astype(np.uint8).tobytes()


def find_groups(signatures: Sequence[bytes], names: Sequence[str]) -> list[int]:
    """Return a group number for each image, which relatives share."""
    keys = [
        name.split(".rf.")[0].encode() if ".rf." in name else content
        for content, name in zip(signatures, names, strict=True)
    ]
    numbers = {key: number for number, key in enumerate(sorted(set(keys)))}
    return [numbers[key] for key in keys]
