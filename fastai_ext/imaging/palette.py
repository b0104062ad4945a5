"""Colours for classes, and images as they are shown."""

import colorsys

import numpy as np

__all__ = ["Palette", "as_picture", "default_palette", "overlay", "paint"]

Palette = list[tuple[int, int, int]]
_GOLDEN_TURN = 0.618033988749895
_DIMMEST_WHITE = 0.25


def default_palette(n_classes: int) -> Palette:
    """Return colours that stay apart for any number of classes, and are never black."""
    shades = [(0.75, 0.95), (0.9, 0.6), (0.4, 0.85)]
    hsv = [((0.58 + i * _GOLDEN_TURN) % 1, *shades[i // 3 % 3]) for i in range(n_classes)]
    rgb = [colorsys.hsv_to_rgb(*colour) for colour in hsv]
    return [(round(255 * r), round(255 * g), round(255 * b)) for r, g, b in rgb]


def paint(labels: np.ndarray, palette: Palette) -> np.ndarray:
    """Turn `(H,W)` labels into `(H,W,3)` uint8 colours. Labels that are no class are black."""
    colours = np.array([*palette, (0, 0, 0)], np.uint8)
    return colours[np.where((labels >= 0) & (labels < len(palette)), labels.astype(np.int32), -1)]


def overlay(photo: np.ndarray, labels: np.ndarray, palette: Palette) -> np.ndarray:
    """Blend the labels' colours over an `(H,W,C)` image."""
    return as_picture(photo) // 2 + paint(labels, palette) // 2


def as_picture(image: np.ndarray) -> np.ndarray:
    """Return an `(H,W,C)` image of any depth as uint8 RGB, which shows its first three bands.

    Floats that are dark or outside 0-1 are stretched between their own percentiles.
    """
    shown = image[..., :3] if image.shape[2] >= 3 else image[..., [0, -1, 0]]
    if shown.dtype == np.uint8:
        return shown
    step = max(min(shown.shape[:2]) // 256, 1)
    sample = shown[::step, ::step]
    known = sample[np.abs(sample) < 1e38]
    low, high = np.percentile(known, [0.5, 99.5]) if len(known) else (0, 1)
    if high == low or (low >= 0 and _DIMMEST_WHITE <= high <= 1):
        low, high = 0, 1
    shown = (np.nan_to_num(shown, nan=low).clip(low, high) - low) / (high - low)
    return np.rint(shown * 255).astype(np.uint8)
