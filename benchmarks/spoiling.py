"""Spoil a tenth of a set's training masks, in the ways that people do."""

import shutil
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scipy import ndimage

VOID = 255
KINDS = ("swap", "erase", "shift", "other")


def swap(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Exchange two classes that each cover at least 1% of the image."""
    labels, counts = np.unique(mask[mask != VOID], return_counts=True)
    a, b = rng.choice(labels[counts >= 0.01 * mask.size], 2, replace=False)
    return np.where(mask == a, b, np.where(mask == b, a, mask))


def erase(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fill one region of 0.5% to 10% of the image with the labels around it."""
    objects = []
    for label in np.unique(mask[mask != VOID]):
        count, regions = cv2.connectedComponents((mask == label).view(np.uint8))
        candidates = (regions == region for region in range(1, count))
        objects += [region for region in candidates if 0.005 <= region.mean() <= 0.1]
    hole = objects[rng.integers(len(objects))]
    nearest = ndimage.distance_transform_edt(hole | (mask == VOID), return_indices=True)[1]
    return np.where(hole, mask[tuple(nearest)], mask)


def shift(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move the mask by 2% to 6% of its width, in any direction."""
    length, angle = rng.uniform(0.02, 0.06) * mask.shape[1], rng.uniform(0, 2 * np.pi)
    offset = length * np.sin(angle), length * np.cos(angle)
    return ndimage.shift(mask, offset, order=0, mode="nearest")


def spoil(source: Path, out: Path, seed: int) -> dict[str, str]:
    """Copy `source` to `out`, spoilt, and return the kind of fault for each spoilt stem."""
    for path in filter(Path.is_file, source.rglob("*")):  # copytree would keep it read-only
        (copy := out / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    rng, paths = np.random.default_rng(seed), sorted((source / "masks" / "train").iterdir())
    order, spoilt = rng.permutation(len(paths)), {}
    for turn, index in enumerate(order[: round(len(paths) / 10)]):
        kind = spoilt[paths[index].stem] = KINDS[turn % len(KINDS)]
        if kind == "other":
            mask = np.asarray(Image.open(paths[order[-1 - turn]]))
        else:
            change = {"swap": swap, "erase": erase, "shift": shift}[kind]
            mask = change(np.asarray(Image.open(paths[index])), rng)
        Image.fromarray(mask).save(out / "masks" / "train" / paths[index].name)
    return spoilt
