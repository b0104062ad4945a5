"""`Predictor.predict` at 288x384, beside the first release's, which is taken from git."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import fastai_ext as fx
from benchmarks.measure import Setting, race, report
from fastai_ext.base.devices import precision_on

FIRST_RELEASE = "39ccb73"
# It saves a predictor and its mask, and then predicts once for each line that it is sent.
PEER = """
import os, sys, numpy, torch, fastai_ext as fx
assert os.path.realpath(fx.__file__).startswith(os.getcwd())
torch.manual_seed(0)
model = fx.UPerNet(11, width=64)
for _ in range(20):  # statistics as after training, or all pixels would get one label
    model(torch.randn(2, 3, 64, 64))
fx.Predictor(model, list("abcdefghijk"), preprocessing=fx.Preprocessing(size=288)).save("model")
predictor, image = fx.Predictor.load("model", device=sys.argv[1]), numpy.load("image.npy")
numpy.save("mask.npy", predictor.predict(image))
for _ in sys.stdin:
    predictor.predict(image)
    print(flush=True)
"""


def check_out(folder: Path) -> bool:
    """Write the first release's package into `folder`, if this clone has that commit."""
    command = ["git", "archive", FIRST_RELEASE, "fastai_ext"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE)
    if not archive.returncode:
        subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    return not archive.returncode


def run(setting: Setting) -> None:
    (folder := setting.scratch / "first_release").mkdir()
    if not check_out(folder):
        print(f"  not measured: it needs a clone that has the commit {FIRST_RELEASE}")
        return
    image = np.array(Image.open(fx.open_dataset(setting.data)["val"].pairs[0].image))
    np.save(folder / "image.npy", image)
    command, pipe = [sys.executable, "-c", PEER, str(setting.device)], subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, bufsize=0) as peer:

        def first_release() -> None:
            peer.stdin.write(b"\n")
            if not peer.stdout.readline():
                raise RuntimeError("The first release's process has failed.")

        first_release()
        for precision, target, agreement in (("fp32", 1.3, 0.999), ("bf16", 2, 0.97)):
            if precision == "bf16" and precision_on(setting.device, "auto") != "bf16":
                print("  bf16: not measured, since this device has no native bf16")
                continue
            predictor = fx.Predictor.load(folder / "model", device=setting.device)
            predictor.precision = precision
            same = np.mean(predictor.predict(image) == np.load(folder / "mask.npy"))
            np.testing.assert_array_less(agreement, same)
            rivals = {"first release": first_release, "ours": partial(predictor.predict, image)}
            report(precision, race(rivals, 21), ("first release", "ours"), at_least=target)
