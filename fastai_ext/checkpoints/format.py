"""The checkpoint file.

It is a dict with the keys `model` and `opt`, which is all that `Learner.load` accepts. The rest of
the run's state is under `opt["fastai_ext"]`, where torch's optimizers don't look. The best model is
the file that people hand on, so its `opt` has only the run's name, the epoch, and how the model's
images were prepared.
"""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastai_ext.base.files import load_tensors
from fastai_ext.checkpoints.migrations import FORMAT, migrate
from fastai_ext.checkpoints.state import RunState, Weights
from fastai_ext.errors import CheckpointError, printable

__all__ = [
    "Checkpoint",
    "DamagedError",
    "Origin",
    "read_checkpoint",
    "read_monitor",
    "read_origin",
    "serialise",
    "serialise_best",
]

_KEY = "fastai_ext"


class DamagedError(CheckpointError):
    """A checkpoint's bytes aren't those that were written."""


class Origin(NamedTuple):
    """The run and the epoch that wrote a checkpoint."""

    name: str
    epoch: int


class Checkpoint(NamedTuple):
    """A checkpoint's content. A best model has no `run`, and one of `learn.save` no `origin`."""

    path: Path
    weights: Weights  # those that `learn.load` opens
    optimizer: dict[str, Any] | None = None
    run: RunState | None = None
    origin: Origin | None = None

    @property
    def raw_weights(self) -> Weights:
        """The weights to resume from."""
        return (self.run and self.run.raw_weights) or self.weights

    @property
    def best_weights(self) -> Weights | None:
        """The weights to ship, if the run has had a best epoch."""
        if self.run is None or self.run.best is None:
            return None
        return self.run.best.weights or self.weights


def serialise_best(weights: Weights, origin: Origin, run: RunState) -> memoryview:
    """Return the bytes of a best model."""
    about = {"format": FORMAT, **origin._asdict(), "input": run.input}
    return _bytes_of({"model": weights, "opt": {_KEY: about}})


def serialise(weights: Weights, optimizer: dict[str, Any], run: RunState) -> memoryview:
    """Return the bytes of a checkpoint to resume from."""
    state = run.to_dict() | {"format": FORMAT}
    return _bytes_of({"model": weights, "opt": optimizer | {_KEY: state}})


def _bytes_of(content: dict[str, Any]) -> memoryview:
    """torch, writing to a file itself, would hide a full disk."""
    torch.save(content, buffer := io.BytesIO())
    return buffer.getbuffer()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, CheckpointError):
        raise
    except PermissionError as error:
        raise CheckpointError(
            f"Can't read {path} ({error.strerror}). Make it readable, or move it away."
        ) from error
    except Exception as error:  # a damaged file can fail anywhere in its parser
        reason = str(error).partition("\n")[0][:80]
        message = f"{path} is damaged ({type(error).__name__}: {reason})"
        raise DamagedError(printable(message)) from error


def _optimizer_in(content: Any) -> dict[str, Any] | None:
    optimizer = content.get("opt") if isinstance(content, dict) else None
    return optimizer if isinstance(optimizer, dict) else None


def _stored_run(path: Path) -> Any:
    """Return the run's state as it is stored, without reading the file's tensors."""
    with suppress(DamagedError), _reading(path):
        return (_optimizer_in(load_tensors(path, map_location="cpu", mmap=True)) or {}).get(_KEY)
    return None


def read_monitor(path: Path) -> str | None:
    """Return the column that a checkpoint's run monitors, or None if it doesn't say."""
    match run := _stored_run(path):
        case {"format": int(), "setup": dict()}:
            return migrate(run)["setup"]["monitor"]
    return None


def read_origin(path: Path) -> Origin | None:
    """Return which run wrote a file, or None if it doesn't say."""
    match _stored_run(path):
        case {"name": str(name), "epoch": int(epoch)}:
            return Origin(name, epoch)
    return None


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a whole checkpoint, of any format so far, and refuse one from a newer release."""
    with _reading(path):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch doesn't look at the checksums
                if member := archive.testzip():
                    raise ValueError(f"{member} fails its checksum")
        return _as_checkpoint(path, load_tensors(path, map_location="cpu"))


def _as_checkpoint(path: Path, content: Any) -> Checkpoint:
    if not isinstance(content, dict):
        raise TypeError(f"it holds a {type(content).__name__}")
    if (optimizer := _optimizer_in(content)) is None:
        return Checkpoint(path, content)
    if (run := optimizer.pop(_KEY, None)) is None:
        return Checkpoint(path, content.get("model", content), optimizer)
    if run["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has checkpoint format {run['format']}, and this fastai_ext reads up to "
            f"format {FORMAT}. Upgrade fastai_ext to continue the run."
        )
    origin = Origin(run["name"], run["epoch"])
    if not optimizer:
        return Checkpoint(path, content["model"], origin=origin)
    return Checkpoint(path, content["model"], optimizer, RunState.from_dict(migrate(run)), origin)
