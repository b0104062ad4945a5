"""`predict --objects`, beside plain `predict`, and on an image with very many regions."""

import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import fastai_ext as fx
from benchmarks.measure import Setting, Work, report
from fastai_ext.inference.batch import predict_files
from fastai_ext.inference.outputs import plan_outputs


def cpu_race(rivals: dict[str, Work], repeats: int) -> dict[str, float]:
    """Return each rival's least milliseconds of CPU time, in all of this process's threads."""
    least = dict.fromkeys(rivals, float("inf"))
    for _ in range(repeats):
        for name, work in rivals.items():
            start = time.process_time()
            work()
            least[name] = min(least[name], 1000 * (time.process_time() - start))
    return least


def predict(predictor: fx.Predictor, images: list[Path], out: Path, **extras: bool) -> None:
    for fault in predict_files(predictor, plan_outputs(images, out, 3, **extras)):
        raise RuntimeError(fault)


def run(setting: Setting) -> None:
    dataset, out = fx.open_dataset(setting.data), setting.scratch / "objects"
    images = dataset["val"].image_paths[:6]
    model = fx.UPerNet(len(dataset.classes), "resnet18", width=64, pretrained=False)
    for _ in range(20):  # statistics as after training, or all pixels would get one label
        model(torch.randn(2, 3, 64, 64))
    work = partial(predict, fx.Predictor(model.to(setting.device), dataset.classes), images, out)
    times = cpu_race({"plain": work, "objects": partial(work, objects=True)}, 4)
    rows = (len((out / "objects.csv").read_text().splitlines()) - 1) // len(images)
    report(f"ResNet-18, {rows:,} regions an image", times, ("objects", "plain"), at_most=1.1)

    by_colour = fx.Predictor(torch.nn.Identity(), ["background", "a", "b"])
    rivals = {}
    for name, side in (("25,000", 158), ("100,000", 316)):
        labels = np.zeros((4 * side, 4 * side), np.uint8)
        labels[::4, ::4] = labels[1::4, 1::4] = 1
        Image.fromarray(255 * np.eye(3, dtype=np.uint8)[labels]).save(image := out / f"{side}.tif")
        rivals[name] = partial(predict, by_colour, [image], out / name, objects=True)
    report("four times the regions", cpu_race(rivals, 2), ("100,000", "25,000"), at_most=5)
