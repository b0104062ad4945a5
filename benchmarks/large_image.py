"""An 8000x8000 image with 150 classes, through the sliding window, under a memory cap."""

import resource

import numpy as np
import torch

import fastai_ext as fx
from benchmarks.measure import Setting, report, seconds_of
from benchmarks.processes import alone

SIZE, N_CLASSES, WINDOW, CAP = 8000, 150, 512, 5 * 2**30


def predict() -> float:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))  # the kernel refuses any more
    torch.manual_seed(0)
    predictor = fx.Predictor(fx.UPerNet(N_CLASSES, width=64), list(map(str, range(N_CLASSES))))
    image, masks = torch.randint(256, (3, SIZE, SIZE), dtype=torch.uint8), []
    seconds = seconds_of(lambda: masks.append(predictor.predict(image, window=WINDOW)))

    corner = np.s_[: WINDOW // 2, : WINDOW // 2]  # only the first window covers it
    expected = predictor.predict(image[:, :WINDOW, :WINDOW])[corner]
    np.testing.assert_array_less(
        (masks[0][corner] != expected).mean(), 1e-3
    )  # rounding breaks ties
    return seconds


def run(setting: Setting) -> None:
    seconds, peak = alone(predict)
    memory = {"peak": peak / 2**10, "all logits": 4 * N_CLASSES * SIZE**2 / 2**30}
    report(
        f"{seconds:.0f} s on the CPU, capped at {CAP >> 30} GB", memory, tuple(memory), unit="GB"
    )
