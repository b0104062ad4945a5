"""Time per image and peak memory, at ten times the images and ten times the epochs."""

import io
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import fastai_ext as fx
from benchmarks.measure import Setting, report, seconds_of
from benchmarks.processes import alone

# A tiny model, so that what does grow isn't hidden behind it.
TINY = [
    *("model.backbone=test_efficientnet", "model.pretrained=false", "model.width=8"),
    *("data.size=64", "data.batch_size=16", "data.cache_mb=0", "data.workers=0"),
]


def repeated(source: Path, root: Path, times: int) -> Path:
    """Return a data set that holds each pair of `source` so many times."""
    for folder in (f"{kind}/{split}" for kind in ("images", "masks") for split in ("train", "val")):
        for copy in range(times):
            shutil.copytree(source / folder, root / folder / str(copy))
    shutil.copy(source / "classes.txt", root)
    return root


def scan(root: Path) -> float:
    return seconds_of(lambda: fx.open_dataset(root))


def train(root: Path, epochs: int, device: str) -> float:
    config = fx.load_config(None, [f"data.path={root}", f"{epochs=}", f"device={device}", *TINY])
    learn = fx.build_learner(config, root.with_name(f"{root.name} run"))
    with redirect_stdout(io.StringIO()):
        return seconds_of(lambda: fx.fit_and_log(learn, **fx.fit_options(config, learn)))


def compare(work: str, once: tuple[float, float], tenfold: tuple[float, float], n: int) -> None:
    times = {"10x": 100 * tenfold[0] / n, "1x": 1000 * once[0] / n}
    report(f"{work}, time per image", times, ("10x", "1x"))
    report(f"{work}, memory", {"10x": tenfold[1], "1x": once[1]}, ("10x", "1x"), unit="MB")


def run(setting: Setting) -> None:
    small, large = (
        repeated(setting.data, setting.scratch / f"{times}x", times) for times in (1, 10)
    )
    n, device = len(list((small / "masks").rglob("*.png"))), str(setting.device)
    compare("the first scan", alone(scan, small), alone(scan, large), n)
    compare("opening again", alone(scan, small), alone(scan, large), n)
    once = alone(train, small, 2, device)
    compare("training on more images", once, alone(train, large, 2, device), 2 * n)
    compare("training for more epochs", once, alone(train, small, 20, device), 2 * n)
