"""Decide where a run starts, and bring its files into line with that. Only rank 0 does this."""

import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fastai_ext.checkpoints.format import (
    Checkpoint,
    DamagedError,
    read_checkpoint,
    read_origin,
    serialise_best,
)
from fastai_ext.checkpoints.state import RunState, Weights
from fastai_ext.checkpoints.store import RunFiles
from fastai_ext.errors import MissingFileError, printable, some

__all__ = ["Start", "find_start", "tidy_files"]


@dataclass
class Start:
    """The first epoch that has work left, and the checkpoint to go on from, if there is one."""

    epoch: int = 0
    path: Path | None = None
    checkpoint: Checkpoint | None = None

    @property
    def run(self) -> RunState | None:
        """The run's state, unless the checkpoint is a best model or fastai's own."""
        return None if self.checkpoint is None else self.checkpoint.run


def _newest_first(files: RunFiles) -> list[Path]:
    paths = {float(epoch): path for epoch, path in files.checkpoints.items()}
    if files.within_epoch.exists():
        origin = read_origin(files.within_epoch)
        paths[origin.epoch - 0.5 if origin else math.inf] = files.within_epoch
    last_resort = [files.best] if paths and files.best.exists() else []
    return [*(paths[moment] for moment in sorted(paths, reverse=True)), *last_resort]


def find_start(files: RunFiles, *, resume: bool, start_epoch: int, can_load: bool) -> Start:
    """Return the newest whole checkpoint for `resume`, or else the one before `start_epoch`."""
    for path in _newest_first(files) if resume else ():
        try:
            checkpoint = read_checkpoint(path)
        except DamagedError as error:
            warnings.warn(f"{error}. Falling back to what was saved before it.", stacklevel=2)
            continue
        if checkpoint.run is not None:
            return Start(checkpoint.run.next_epoch, path, checkpoint)
        if (origin := checkpoint.origin) and origin.name == files.name and not start_epoch:
            warnings.warn(
                f"Only the best model is whole, so the run goes on from epoch {origin.epoch} with "
                "a new optimizer, and isn't bit-identical to an unbroken one.",
                stacklevel=2,
            )
            return Start(origin.epoch + 1, path, checkpoint)
    if start_epoch - 1 in files.checkpoints:
        path = files.checkpoints[start_epoch - 1]
        try:
            return Start(start_epoch, path, read_checkpoint(path))
        except DamagedError as error:
            raise DamagedError(
                f"{error}. Pass resume=True in place of start_epoch, to go on from the newest "
                "whole checkpoint."
            ) from error
    if start_epoch and not can_load:
        raise MissingFileError(
            f"start_epoch={start_epoch} needs {files.usual_path(start_epoch - 1)}, which isn't "
            f"there. The saved epochs are: {some(sorted(files.checkpoints), 10) or 'none'}. Choose "
            "one of those, or name the weights to start from with load."
        )
    return Start(start_epoch)


def tidy_files(files: RunFiles, start: Start, load: Path | None) -> None:
    """Move aside whatever the run would overwrite, and make the best model agree with the start."""
    later = [path for epoch, path in sorted(files.checkpoints.items()) if epoch >= start.epoch]
    if files.within_epoch.exists() and files.within_epoch != start.path:
        origin = read_origin(files.within_epoch)
        if start.run and origin and origin.name == files.name and origin.epoch < start.epoch:
            files.within_epoch.unlink()  # a kill came just after its epoch's own save
        else:
            later.append(files.within_epoch)
    # Until an epoch is saved, the same command needs its starting weights where they are.
    is_needed = not start.epoch and load is not None and load.resolve() == files.best.resolve()
    if start.checkpoint and start.run:
        _tidy_for_resume(files, start.checkpoint, later, spares_best=is_needed)
    elif start.epoch:
        _set_aside(files, later, [files.best, files.csv])
    else:
        # A log alone is from an attempt that died in its first epoch.
        results = [*later, files.best, files.csv]
        logs = [files.log, files.tensorboard] if any(path.exists() for path in results) else []
        needed = [files.best] if is_needed else []
        _set_aside(files, [path for path in [*results, *logs] if path not in needed], needed)


def _set_aside(files: RunFiles, moved: list[Path], copied: list[Path]) -> None:
    if folder := files.set_aside(moved, copied):
        print(printable(f"Earlier files of {files.name!r} were moved to {folder}"))


def _tidy_for_resume(
    files: RunFiles, checkpoint: Checkpoint, later: list[Path], *, spares_best: bool
) -> None:
    present, wanted = _read_if_whole(files.best), checkpoint.best_weights
    is_right = spares_best or (wanted is not None and _has_weights(present, wanted))
    is_ours = (
        present is not None and present.origin is not None and present.origin.name == files.name
    )
    if files.best.exists() and not is_right and not is_ours:
        fault = "is damaged" if present is None else "isn't this run's best model"
        remedy = "" if wanted is None else ", and rebuilt from the checkpoint"
        warnings.warn(printable(f"{files.best} {fault}. It is moved aside{remedy}."), stacklevel=2)
        _set_aside(files, [*later, files.best], [files.csv] if later else [])
    else:
        _set_aside(files, later, [files.best, files.csv] if later else [])
    if is_right:
        return
    if wanted is None or checkpoint.run is None or checkpoint.run.best is None:
        files.best.unlink(missing_ok=True)  # of a later epoch, and copied aside with it
        return
    files.write(
        files.best,
        serialise_best(wanted, replace(checkpoint.run, name=files.name), checkpoint.run.best.epoch),
    )


def _read_if_whole(path: Path | None) -> Checkpoint | None:
    try:
        return None if path is None else read_checkpoint(path)
    except DamagedError:  # or missing
        return None


def _has_weights(checkpoint: Checkpoint | None, wanted: Weights) -> bool:
    saved = {} if checkpoint is None else checkpoint.weights
    tensors = [key for key, value in wanted.items() if isinstance(value, torch.Tensor)]
    return saved.keys() == wanted.keys() and all(
        torch.equal(saved[key], wanted[key]) for key in tensors
    )
