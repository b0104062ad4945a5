"""Write a synthetic set of few images whose object is curves of one to three pixels.

Usage: python benchmarks/thin_lines.py OUT
"""

import sys
from pathlib import Path

import cv2
import numpy as np

SIDE, IMAGES, CURVES = 192, {"train": 20, "val": 10}, 8


def pair(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return dark curves on a blotchy, noisy ground, and their mask."""
    mask = np.zeros((SIDE, SIDE), np.uint8)
    for _ in range(CURVES):
        heading = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.2, 40).cumsum()
        steps = 4 * np.stack([np.cos(heading), np.sin(heading)], 1)
        points = (rng.uniform(0, SIDE, 2) + steps.cumsum(0)).astype(np.int32)
        cv2.polylines(mask, [points], False, 1, int(rng.integers(1, 3)))
    ground = cv2.resize(rng.normal(140, 25, (12, 12, 3)), (SIDE, SIDE))
    curves = cv2.GaussianBlur(mask.astype(float), (0, 0), 0.8)[..., None]
    image = ground - 50 * curves + rng.normal(0, 12, ground.shape)
    return image.clip(0, 255).astype(np.uint8), mask


def write(out: Path) -> None:
    """Write the set, which is the same each time."""
    rng = np.random.default_rng(0)
    for split, count in IMAGES.items():
        for index in range(count):
            for kind, pixels in zip(("images", "masks"), pair(rng), strict=True):
                (folder := out / kind / split).mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(folder / f"{split}{index}.png"), pixels)
    (out / "classes.txt").write_text("ground\nline\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
