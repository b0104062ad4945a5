"""Crops from one 10,000-pixel image, beside cached crops from small ones."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import fastai_ext as fx
from benchmarks.measure import Setting, race, report

SIZE, CROP, BS = 10_000, 256, 16


def write_mosaic(dataset: fx.SegmentationData, root: Path) -> Path:
    """Repeat a pair until it fills the large image, so that both have like content."""
    image, mask = dataset["train"][0]
    for folder, pixels in (("images", image.permute(1, 2, 0).numpy()), ("masks", mask.numpy())):
        repeats = [-(-SIZE // length) for length in pixels.shape[:2]] + [1] * (pixels.ndim - 2)
        (root / folder).mkdir(parents=True)
        cv2.imwrite(str(root / folder / "mosaic.png"), np.tile(pixels, repeats)[:SIZE, :SIZE])
    return root


def batches_of(dataset: fx.SegmentationData, **options: Any) -> Callable[[], Any]:
    augmentation = fx.Augmentation(crop=CROP)
    data = fx.segmentation_bunch(
        dataset, bs=BS, augmentation=augmentation, num_workers=0, device="cpu", **options
    )
    batches = itertools.chain.from_iterable(itertools.repeat(data.train_dl))
    for _ in range(len(dataset["train"]) // BS * 3):  # fill the cache
        next(batches)
    return lambda: next(batches)


def run(setting: Setting) -> None:
    small = fx.open_dataset(setting.data)
    mosaic = write_mosaic(small, setting.scratch / "mosaic")
    large = fx.open_dataset(mosaic, classes=small.classes, val_share=0)
    rivals = {"large": batches_of(large, tiles=True), "small": batches_of(small, cache_mb=512)}
    report(f"{BS} crops of {CROP}x{CROP}", race(rivals, 61), ("large", "small"), at_most=2)
