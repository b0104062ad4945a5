"""The checkpoint file.

It is a dict with the keys `model` and `opt`, which is all that `Learner.load` accepts. The rest of
the run's state is under `opt["fastai_ext"]`, where torch's optimizers don't look.
"""

import io
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastai_ext.checkpoints.migrations import FORMAT
from fastai_ext.checkpoints.state import RunState, Weights
from fastai_ext.errors import CheckpointError, printable
from fastai_ext.files import load_tensors

__all__ = ["Checkpoint", "DamagedError", "Origin", "read_checkpoint", "read_origin", "serialise"]

_KEY = "fastai_ext"


class DamagedError(CheckpointError):
    """A checkpoint's bytes aren't those that were written."""


class Checkpoint(NamedTuple):
    """A checkpoint's content. One that `learn.save` wrote has no `run`."""

    weights: Weights  # those that `learn.load` opens
    optimizer: dict[str, Any] | None = None
    run: RunState | None = None

    @property
    def raw_weights(self) -> Weights:
        """The weights to resume from."""
        return (self.run and self.run.raw_weights) or self.weights

    def as_best_model(self) -> "Checkpoint":
        """Return the best epoch's checkpoint with the weights to ship on top. It still resumes."""
        if self.run is None or self.run.best is None or self.run.best.weights is None:
            return self
        run = replace(self.run, raw_weights=self.raw_weights)
        return Checkpoint(self.run.best.weights, self.optimizer, run)

    @property
    def best_weights(self) -> Weights | None:
        """The weights to ship, if the run has had a best epoch."""
        if self.run is None or self.run.best is None:
            return None
        return self.run.best.weights or self.weights


class Origin(NamedTuple):
    """The run and the epoch that wrote a checkpoint."""

    name: str
    epoch: int


def serialise(checkpoint: Checkpoint) -> memoryview:
    """Return a checkpoint's bytes. torch, writing to a file itself, would hide a full disk."""
    content = checkpoint.weights
    if checkpoint.optimizer is not None:
        run = {} if checkpoint.run is None else {_KEY: checkpoint.run.to_dict()}
        content = {"model": checkpoint.weights, "opt": checkpoint.optimizer | run}
    torch.save(content, buffer := io.BytesIO())
    return buffer.getbuffer()


def _damaged(path: Path, error: Exception) -> DamagedError:
    reason = str(error).partition("\n")[0][:80]
    return DamagedError(printable(f"{path} is damaged ({type(error).__name__}: {reason})"))


def _load(path: Path, **options: Any) -> Any:
    try:
        if not options.get("mmap") and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch doesn't look at the checksums
                if member := archive.testzip():
                    raise ValueError(f"{member} fails its checksum")
        return load_tensors(path, map_location="cpu", **options)
    except MemoryError:
        raise
    except PermissionError as error:
        raise CheckpointError(
            f"Can't read {path} ({error.strerror}). Make it readable, or move it away."
        ) from error
    except Exception as error:  # a damaged file can fail anywhere in its parser
        raise _damaged(path, error) from error


def _optimizer_in(content: Any) -> dict[str, Any] | None:
    optimizer = content.get("opt") if isinstance(content, dict) else None
    return optimizer if isinstance(optimizer, dict) else None


def read_origin(path: Path) -> Origin | None:
    """Return which run wrote a file, without reading its tensors. None if it doesn't say."""
    try:
        run = (_optimizer_in(_load(path, mmap=True)) or {}).get(_KEY)
    except DamagedError:
        return None
    match run:
        case {"name": str(name), "epoch": int(epoch)}:
            return Origin(name, epoch)
    return None


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a whole checkpoint, of any format so far, and refuse one from a newer release."""
    content = _load(path)
    try:
        return _as_checkpoint(path, content)
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # whole, but not ours
        raise _damaged(path, error) from error


def _as_checkpoint(path: Path, content: Any) -> Checkpoint:
    if not isinstance(content, dict):
        raise TypeError(f"it holds a {type(content).__name__}")
    if (optimizer := _optimizer_in(content)) is None:
        return Checkpoint(content)
    if (run := optimizer.pop(_KEY, None)) is None:
        return Checkpoint(content.get("model", content), optimizer)
    if run["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has checkpoint format {run['format']}, and this fastai_ext reads up to "
            f"format {FORMAT}. Upgrade fastai_ext to continue the run."
        )
    return Checkpoint(content["model"], optimizer, RunState.from_dict(run))
