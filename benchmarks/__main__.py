"""Run the benchmarks on one CPU thread, and on the GPU where there is one."""

import argparse
import os
import platform
import tempfile
from importlib import import_module
from pathlib import Path

import cv2
import torch
from PIL import Image

from benchmarks.measure import Setting
from fastai_ext.base.devices import default_device
from fastai_ext.data.synthetic import write_scenes

USUAL = ["kernels", "pipeline", "tiles", "upernet", "predict", "step", "loop", "startup"]
LONG = [
    "growth",
    "large_image",
    "kills",
    "resume",
    "annotations",
    "choices",
    "audit",
    "step_profile",
    "relatives",
    "objects",
    "suggest",
]


def camvid_like(root: Path) -> Path:
    """Write synthetic scenes of CamVid's number, size and formats."""
    write_scenes(root, train=367, val=101, height=360, width=480)
    for path in list((root / "images").rglob("*.png")):
        Image.open(path).save(path.with_suffix(".jpg"), quality=90)
        path.unlink()
    return root


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {USUAL}, the default, and {LONG}")
    parser.add_argument("--data", type=Path, help="CamVid's folder; by default, synthetic scenes")
    parser.add_argument("--device", type=torch.device, default=default_device())
    args = parser.parse_args()
    if unknown := set(args.names) - {*USUAL, *LONG}:
        parser.error(f"there is no benchmark {sorted(unknown)}")

    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    on_gpu = args.device.type == "cuda"
    place = torch.cuda.get_device_name(args.device) if on_gpu else platform.machine()
    print(f"torch {torch.__version__}, one thread, {place}; {args.data or 'synthetic scenes'}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", OMP_NUM_THREADS="1", XDG_CACHE_HOME=scratch)
        setting = Setting(
            args.device, args.data or camvid_like(Path(scratch, "data")), Path(scratch)
        )
        for name in args.names or USUAL:
            benchmark = import_module(f"benchmarks.{name}")
            print(f"\n{benchmark.__doc__.splitlines()[0]}", flush=True)
            torch.manual_seed(0)
            benchmark.run(setting)


if __name__ == "__main__":
    main()
