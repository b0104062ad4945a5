"""Small synthetic street scenes, for the demo and the examples."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from fastai_ext.base.files import write_text, writing

__all__ = ["CLASSES", "PARTS", "Scene", "draw_scene", "write_scenes"]

CLASSES = ["sky", "building", "tree", "pavement", "road", "car"]
PARTS = ["background", "window", "door", "wheel"]
_COLOURS = {
    "sky": (135, 185, 235),
    "building": (165, 115, 95),
    "tree": (55, 130, 60),
    "pavement": (185, 180, 170),
    "road": (70, 70, 78),
    "car": (205, 50, 60),
    "window": (245, 225, 130),
    "door": (80, 45, 30),
    "wheel": (15, 15, 15),
}


class Scene(NamedTuple):
    """An `(H,W,3)` photo, with `(H,W)` indices into `CLASSES` and into `PARTS`."""

    photo: np.ndarray
    objects: np.ndarray
    parts: np.ndarray


class _Painter:
    """Draws each shape on the photo and on both masks. Coordinates are fractions of its size."""

    def __init__(self, rng: np.random.Generator, height: int, width: int) -> None:
        self.rng, self.scale = rng, np.array([width, height] * 2)
        self.layers = [Image.new(mode, (width, height)) for mode in ("RGB", "L", "L")]

    def draw(
        self, shape: str, box: tuple[float, ...], thing: str, part: str = "background"
    ) -> None:
        colour = np.add(_COLOURS.get(part, _COLOURS[thing]), self.rng.integers(-25, 26, 3))
        fills = tuple(colour.clip(0, 255).tolist()), CLASSES.index(thing), PARTS.index(part)
        for layer, fill in zip(self.layers, fills, strict=True):
            getattr(ImageDraw.Draw(layer), shape)((self.scale * box).tolist(), fill=fill)


def draw_scene(seed: int, height: int = 96, width: int = 128) -> Scene:
    """Draw sky, buildings, trees, a pavement, a road and cars."""
    rng = np.random.default_rng(seed)
    painter, horizon = _Painter(rng, height, width), rng.uniform(0.45, 0.6)
    painter.draw("rectangle", (0, 0, 1, 1), "sky")
    for x, top in rng.uniform((-0.1, 0.03), (0.8, 0.2), (2, 2)):
        painter.draw("rectangle", (x, top, x + 0.32, horizon), "building")
        painter.draw("rectangle", (x + 0.04, top + 0.06, x + 0.16, top + 0.2), "building", "window")
        painter.draw("rectangle", (x + 0.2, horizon - 0.2, x + 0.29, horizon), "building", "door")
    painter.draw("rectangle", (0, horizon, 1, 1), "pavement")
    painter.draw("rectangle", (0, horizon + 0.13, 1, 1), "road")
    for x in rng.uniform(-0.05, 0.85, rng.integers(1, 3)):
        painter.draw("ellipse", (x, horizon - 0.3, x + 0.2, horizon + 0.03), "tree")
    for x, y in rng.uniform((-0.05, horizon + 0.08), (0.7, 0.75), (rng.integers(1, 3), 2)):
        painter.draw("rectangle", (x, y, x + 0.34, y + 0.2), "car")
        painter.draw("rectangle", (x + 0.09, y + 0.02, x + 0.25, y + 0.09), "car", "window")
        for left in (x + 0.02, x + 0.22):
            painter.draw("ellipse", (left, y + 0.13, left + 0.1, y + 0.26), "car", "wheel")
    photo, objects, parts = (np.array(layer) for layer in painter.layers)
    lit = photo * rng.uniform(0.75, 1.1) + rng.normal(0, 8, photo.shape)
    return Scene(lit.clip(0, 255).astype(np.uint8), objects, parts)


def write_scenes(
    root: Path, *, train: int = 128, val: int = 24, height: int = 96, width: int = 128
) -> Path:
    """Write a data set of scenes under `root`, and return `root`."""
    for seed in range(train + val):
        scene, split = draw_scene(seed, height, width), "train" if seed < train else "val"
        for kind, pixels in (("images", scene.photo), ("masks", scene.objects)):
            (root / kind / split).mkdir(parents=True, exist_ok=True)
            with writing(path := root / kind / split / f"scene_{seed:03}.png"):
                Image.fromarray(pixels).save(path)
    write_text(root / "classes.txt", "".join(f"{name}\n" for name in CLASSES))
    return root
