"""Finding relatives: what a signature adds to decoding, and the time for 100,000 images."""

import time
from collections.abc import Callable
from typing import TypeVar

import cv2
import numpy as np

from benchmarks.measure import Setting, race, report
from fastai_ext.data.fingerprints import fingerprint, is_among
from fastai_ext.data.relatives import find_groups, signature
from fastai_ext.imaging.decoding import read_image

Result = TypeVar("Result")
SIZES = 10_000, 100_000


def picture(index: int) -> np.ndarray:
    """Return a texture. Of each four, the second is the first mirrored, cropped and noisier."""
    is_variant = index % 4 == 1
    rng = np.random.default_rng(index - is_variant)
    layers = (rng.random((side, side), np.float32) for side in (6, 16, 48))
    grey = 80 * sum(cv2.resize(it, (96, 96), interpolation=cv2.INTER_CUBIC) for it in layers)
    if is_variant:
        grey = grey[4:, :5:-1] + rng.normal(0, 4, (92, 90))
    return grey.clip(0, 255).astype(np.uint8)[..., None]


def timed(work: Callable[..., Result], *args: object) -> tuple[Result, float]:
    start = time.process_time()
    return work(*args), time.process_time() - start


def run(setting: Setting) -> None:
    paths = sorted((setting.data / "images").rglob("*.jpg"))[:100]
    photos = [read_image(path) for path in paths]
    rivals = {
        "signing": lambda: [signature(photo) for photo in photos],
        "decoding": lambda: [read_image(path) for path in paths],
    }
    report(f"{len(paths)} photos", race(rivals, 5), ("signing", "decoding"))

    signatures = [signature(picture(index)) for index in range(max(SIZES))]
    # Names in no order, so that only the pixels can bring a variant to its source.
    names = [f"{number}.png" for number in np.random.default_rng(0).permutation(max(SIZES))]
    for size in SIZES:
        groups, seconds = timed(find_groups, signatures[:size], names[:size])
        times = {"grouping": seconds, "a minute": 60}
        report(f"{size:,} images", times, ("grouping", "a minute"), unit="s", at_most=1)
        found = sum(one == other for one, other in zip(groups[::4], groups[1::4], strict=True))
        merged = size - found - len(set(groups))
        print(f"    {found:,} of {size // 4:,} variants found, and {merged} wrong merges")
        prints = [fingerprint(it) for it in signatures[:size]]
        _, seconds = timed(is_among, prints, prints)
        print(f"    their fingerprints are looked up among as many in {seconds:.1f} s")
