"""The checkpoint file.

It is a dict with the keys `model` and `opt`, which is all that `Learner.load` accepts. The rest of
the run's state is under `opt["fastai_ext"]`, where torch's optimizers don't look.
"""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from fastai_ext.errors import CheckpointError
from fastai_ext.files import load_tensors

__all__ = ["FORMAT", "DamagedError", "peek", "read_checkpoint", "run_state", "serialise"]

FORMAT = 1
_KEY = "fastai_ext"


class DamagedError(CheckpointError):
    """A checkpoint's bytes aren't those that were written."""


def serialise(model: dict[str, Any], optimizer: dict[str, Any], run: dict[str, Any]) -> memoryview:
    """Return a checkpoint's bytes. torch, writing to a file itself, would hide a full disk."""
    buffer = io.BytesIO()
    torch.save({"model": model, "opt": {**optimizer, _KEY: {**run, "format": FORMAT}}}, buffer)
    return buffer.getbuffer()


def run_state(checkpoint: Any) -> dict[str, Any] | None:
    """Return a checkpoint's run state, or None for a file that `learn.save` wrote."""
    optimizer = checkpoint.get("opt") if isinstance(checkpoint, dict) else None
    return optimizer.get(_KEY) if isinstance(optimizer, dict) else None


def _load(path: Path, **options: Any) -> Any:
    try:
        if not options.get("mmap") and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch doesn't look at the checksums
                if member := archive.testzip():
                    raise ValueError(f"{member} fails its checksum")
        return load_tensors(path, map_location="cpu", **options)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged file can fail anywhere in its parser
        reason = str(error).partition("\n")[0][:80]
        raise DamagedError(f"{path} is damaged ({type(error).__name__}: {reason})") from error


def peek(path: Path) -> dict[str, Any] | None:
    """Return a file's run state without reading its tensors, or None if it shows none."""
    try:
        return run_state(_load(path, mmap=True))
    except DamagedError:
        return None


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a whole checkpoint, and refuse one from a newer version of the pack."""
    checkpoint = _load(path)
    if (run := run_state(checkpoint)) and run["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has checkpoint format {run['format']}, and this fastai_ext reads up to "
            f"format {FORMAT}. Upgrade fastai_ext to continue the run."
        )
    return checkpoint
