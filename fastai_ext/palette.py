"""Colours for classes."""

import colorsys

import numpy as np

__all__ = ["Palette", "as_bytes", "default_palette", "overlay", "paint"]

Palette = list[tuple[int, int, int]]
_GOLDEN_TURN = 0.618033988749895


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
    """Blend the labels' colours over an `(H,W,3)` photo, uint8 or in 0-1."""
    return as_bytes(photo) // 2 + paint(labels, palette) // 2


def as_bytes(photo: np.ndarray) -> np.ndarray:
    """Return a photo as uint8, whether it is that already or floats in 0-1."""
    return photo if photo.dtype == np.uint8 else np.rint(photo * 255).astype(np.uint8)
