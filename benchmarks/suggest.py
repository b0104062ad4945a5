"""Train on the images that `suggest` chooses, and on five random draws of as many.

For another data set, count or recipe:
python -m benchmarks.suggest DATA SCRATCH --count 10 [CONFIG.yaml] [KEY=VALUE ...]
"""

import argparse
import csv
import io
import shutil
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from benchmarks.measure import Setting
from fastai_ext.cli import main
from fastai_ext.suggest.folder import suggest_images


def _score(data: Path, images: Sequence[Path], folder: Path, settings: Sequence[str]) -> float:
    """Train on some of the training images, and return the mIoU on val, or the object's IoU."""
    for kind in ("images", "masks"):
        shutil.copytree(data / kind / "val", folder / "data" / kind / "val")
        (folder / "data" / kind / "train").mkdir()
    shutil.copy(data / "classes.txt", folder / "data")
    for image in images:
        shutil.copy(image, folder / "data/images/train")
        shutil.copy(data / "masks/train" / f"{image.stem}.png", folder / "data/masks/train")
    words = ["train", "--data", str(folder / "data"), "--out", str(folder / "run"), *settings]
    with redirect_stdout(io.StringIO()):
        main([*words, "--debug"])
    with (folder / "run/class_scores.csv").open(encoding="utf-8-sig") as file:
        ious = [float(row["iou"] or "nan") for row in csv.DictReader(file)]
    return 100 * float(ious[1] if len(ious) == 2 else np.nanmean(ious))


def compare(data: Path, scratch: Path, count: int, settings: Sequence[str]) -> None:
    """`suggest` has no seed, so its other draws are from random four fifths of the images."""
    images = sorted((data / "images/train").iterdir())
    scores: dict[str, list[float]] = {"random": [], "suggest": []}
    for name, draws in (("random", 5), ("suggest", 3)):
        for seed in range(draws):
            folder = scratch / f"{name}_{seed}"
            order = np.random.default_rng(seed).permutation(len(images))
            chosen = [images[place] for place in order[:count]]
            if name == "suggest":
                (pool := folder / "pool").mkdir(parents=True)
                for place in order[: len(images) * 4 // 5 if seed else None]:
                    shutil.copy(images[place], pool)
                chosen = suggest_images(pool, count).images
            scores[name].append(_score(data, chosen, folder, [*settings, f"seed={seed}"]))
    for name, own in scores.items():
        print(f"  {name}: mean {np.mean(own):.1f} of {np.round(own, 1).tolist()}", flush=True)


def run(setting: Setting) -> None:
    compare(setting.data, setting.scratch / "suggest", 20, [f"device={setting.device}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder laid out like CamVid")
    parser.add_argument("scratch", type=Path, help="a new folder for the runs")
    parser.add_argument("settings", nargs="*", help="as train takes them")
    parser.add_argument("--count", type=int, default=20)
    args = parser.parse_intermixed_args()
    compare(args.data, args.scratch, args.count, args.settings)
