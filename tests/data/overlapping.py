"""Tiny data sets whose classes overlap. Each class lights one channel of the image."""

import numpy as np
import torch
from PIL import Image

CLASSES = ["dent", "rust", "scratch"]


def overlapping_pair(seed, side=32):
    """Return a `(3,H,W)` uint8 image, and its `(3,H,W)` mask of squares that cross each other."""
    rng, length = np.random.default_rng(seed), side // 2
    mask = np.zeros((3, side, side), np.uint8)
    for plane, corner in zip(mask, rng.permutation([(0, 0), (1, 0), (1, 1)]), strict=True):
        top, left = corner * (side // 4) + rng.integers(0, side // 8, 2) + side // 16
        plane[top : top + length, left : left + length] = 1
    image = (mask * 150 + rng.integers(0, 100, mask.shape)).astype(np.uint8)
    return torch.from_numpy(image), torch.from_numpy(mask)


def write_overlapping(root, train=6, val=2, side=32, first_seed=0):
    """Write `images/SPLIT/N.png` and `masks/SPLIT/CLASS/N.png`, where N is the pair's seed."""
    for seed, split in enumerate(["train"] * train + ["val"] * val, first_seed):
        image, mask = overlapping_pair(seed, side)
        files = {f"masks/{split}/{name}": 255 * mask[i] for i, name in enumerate(CLASSES)}
        for folder, pixels in (files | {f"images/{split}": image.permute(1, 2, 0)}).items():
            (root / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.numpy()).save(root / folder / f"{seed:02}.png")
    return root
