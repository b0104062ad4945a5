"""A COCO file of COCO's own size: the time to open it, and a forked worker's private memory."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import fastai_ext as fx
from benchmarks.measure import Setting, report, seconds_of
from benchmarks.processes import alone
from fastai_ext.data.pair import Pair
from fastai_ext.data.scan import scan_pairs

IMAGES, SHAPES, N_CLASSES, HEIGHT, WIDTH = 118_000, 860_000, 80, 480, 640
CORNERS, DRAWN = 28, 2000


def write_coco(root: Path) -> Path:
    """Write polygons, a crowd's run lengths for every hundredth, and links to a few JPEGs."""
    rng, file = np.random.default_rng(0), root / "annotations" / "instances_train2017.json"
    file.parent.mkdir(parents=True)
    (root / "train2017").mkdir()
    names = [root / "train2017" / f"{number:012}.jpg" for number in range(IMAGES)]
    for number, path in enumerate(names):
        if number % 1000:
            os.link(names[number - 1], path)
        else:
            Image.new("RGB", (WIDTH, HEIGHT)).save(path)

    angles = np.linspace(0, 2 * np.pi, CORNERS, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    polygons = (
        rng.uniform(100, 380, 2) + circle * rng.uniform(5, 90) * rng.uniform(0.8, 1, (CORNERS, 1))
        for _ in range(5000)
    )
    outlines = [json.dumps([own.round(2).ravel().tolist()]) for own in polygons]
    runs = [100, 50, *[HEIGHT - 50, 50] * 300]
    crowd = json.dumps({"size": [HEIGHT, WIDTH], "counts": [*runs, HEIGHT * WIDTH - sum(runs)]})
    images = [
        {"id": number, "file_name": path.name, "height": HEIGHT, "width": WIDTH}
        for number, path in enumerate(names)
    ]
    categories = [{"id": number + 1, "name": f"thing {number}"} for number in range(N_CLASSES)]
    with file.open("w") as out:
        out.write(json.dumps({"images": images, "categories": categories})[:-1])
        out.write(', "annotations": [')
        for number, image in enumerate(rng.integers(IMAGES, size=SHAPES).tolist()):
            is_crowd = number % 100 == 99
            out.write(
                f'{"," * (number > 0)}{{"id": {number}, "image_id": {image}, "area": 702.1057, '
                f'"category_id": {number % N_CLASSES + 1}, "iscrowd": {is_crowd:d}, '
                f'"bbox": [473.07, 395.93, 38.65, 28.67], '
                f'"segmentation": {crowd if is_crowd else outlines[number % len(outlines)]}}}'
            )
        out.write("]}")
    return file


def scan_one(root: Path, pairs: Sequence[Pair], *args: Any, **options: Any) -> Any:
    """Stand in for the scan: make every pair's key, as it does, but decode only the first."""
    facts, faults = scan_pairs(root, pairs[:1], *args, **options)
    return {pair: facts[pairs[0]] for pair in pairs if pair.cache_key()}, faults


def private_megabytes() -> float:
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Private_\w+: +(\d+)", rollup))) / 2**10


class Epoch(Dataset):
    """One item: the private memory of a worker that has been through every image's shapes."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> tuple[float, float]:
        for pair in self.pairs:
            pair.mask_source.cache_key()  # reads the whole record
        seconds = seconds_of(lambda: all(pair.mask_source.read() for pair in self.pairs[:DRAWN]))
        return private_megabytes(), 1000 * seconds / DRAWN


def open_and_fork(root: Path) -> tuple[float, float, float, float]:
    opened = []
    with mock.patch("fastai_ext.data.bands.scan_pairs", scan_one):
        seconds = seconds_of(lambda: opened.append(fx.open_dataset(root, val_share=0)))
    pairs = opened[0]["train"].pairs
    index = pairs[0].mask.index
    size = sum(len(index[place]) for place in range(len(pairs))) / 2**20
    loader = DataLoader(Epoch(pairs), None, num_workers=1, multiprocessing_context="fork")
    [(private, milliseconds)] = loader
    return seconds, size, private, milliseconds


def run(setting: Setting) -> None:
    file = write_coco(setting.scratch / "coco")
    (seconds, size, private, milliseconds), peak = alone(open_and_fork, file.parents[1])
    print(f"  {IMAGES:,} images and {SHAPES:,} shapes, in {file.stat().st_size >> 20} MB of JSON")
    times = {"open": seconds, "a minute": 60}
    report(f"without the scan, peak {peak:.0f} MB", times, tuple(times), unit="s", at_most=1)
    memory = {"a worker's own": private, "the index": size}
    report("after an epoch", memory, tuple(memory), unit="MB", at_most=0.5)
    print(f"  drawing a {WIDTH}x{HEIGHT} mask: {milliseconds:.2f} ms")
