"""`fastai-ext demo`: train a small model on synthetic scenes."""

import shutil
from argparse import Namespace
from pathlib import Path

from fastai_ext.commands.flags import (
    data_override,
)
from fastai_ext.commands.output import say
from fastai_ext.commands.train import train_and_report
from fastai_ext.data.synthetic import write_scenes
from fastai_ext.errors import InputError

__all__ = ["run"]

_SETTINGS = (
    *("model.backbone=resnet10t", "model.pretrained=false", "model.width=32", "epochs=8"),
    *("data.batch_size=8", "augmentation.crop=96", "optimizer.lr=6e-3"),
)


def run(args: Namespace) -> None:
    say(
        "Generating street-like scenes. They are synthetic, so the scores say nothing of real ones."
    )
    scenes = _scenes(args.out / "synthetic_scenes")
    train_and_report(None, [data_override(scenes), *_SETTINGS], args.out)


def _scenes(folder: Path) -> Path:
    """Write the demo's scenes, unless an earlier demo has, and return `folder`."""
    if not folder.exists():
        stage = folder.with_name(f".{folder.name}.partial")
        if stage.exists():
            shutil.rmtree(stage)
        write_scenes(stage).rename(folder)
    elif not all(
        (folder / name).exists() for name in ("classes.txt", "images/train/scene_000.png")
    ):
        raise InputError(f"{folder} doesn't hold the demo's scenes. Move it, or change --out.")
    return folder
