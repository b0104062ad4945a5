"""Tell the files that our commands wrote from the user's own, which are never replaced."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from fastai_ext.base.files import remove_leftovers
from fastai_ext.data.synthetic import write_scenes
from fastai_ext.errors import InputError
from fastai_ext.inference.onnx.file import is_our_onnx
from fastai_ext.inference.predictor_file import is_predictor

__all__ = [
    "CURVE_SIGNATURE",
    "claim",
    "claim_files",
    "demo_scenes",
    "is_curve",
    "is_export",
]

CURVE_SIGNATURE = "fastai-ext find-lr"


def claim(path: Path, is_ours: Callable[[Path], bool], remedy: str) -> None:
    """Refuse to write `path` unless it is new, empty or ours, and clear what a kill left of it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Move it, or {remedy}.")
    if os.path.lexists(path) and not (
        path.is_file() and (not path.stat().st_size or is_ours(path))
    ):
        raise InputError(
            f"{path} is there already, and this command didn't write it. Move it, or {remedy}."
        )
    remove_leftovers(path)


def claim_files(out: Path, files: Mapping[str, Callable[[Path], bool]]) -> list[Path]:
    """Claim a folder's files by name, before work that may take hours, and return their paths."""
    if not next(path for path in (out, *out.parents) if os.path.lexists(path)).is_dir():
        raise InputError(f"{out} is no folder. Choose another --out.")
    for name, is_ours in files.items():
        claim(out / name, is_ours, "choose another --out")
    return [out / name for name in files]


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def is_export(path: Path) -> bool:
    """Return whether `export` wrote this file, or the start of it."""
    return is_predictor(path) or is_our_onnx(_start(path))


def is_curve(path: Path) -> bool:
    """Return whether `find-lr` drew this file."""
    return CURVE_SIGNATURE.encode() in _start(path)


def demo_scenes(folder: Path) -> Path:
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
