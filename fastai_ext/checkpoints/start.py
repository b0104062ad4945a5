"""Decide where a run starts, and bring its files into line with that. Only rank 0 does this."""

import csv
import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastai_ext.checkpoints.format import Checkpoint, DamagedError, read_checkpoint, serialise
from fastai_ext.checkpoints.state import Best, RunState, Weights
from fastai_ext.checkpoints.store import RunFiles
from fastai_ext.errors import MissingFileError, some

__all__ = ["Start", "find_start", "old_rows", "tidy_files"]


@dataclass
class Start:
    """The first epoch to train, and the checkpoint before it, if there is one."""

    epoch: int = 0
    path: Path | None = None
    checkpoint: Checkpoint | None = None

    @property
    def run(self) -> RunState | None:
        """The run's state, unless the checkpoint is one that fastai itself wrote."""
        return None if self.checkpoint is None else self.checkpoint.run


def find_start(files: RunFiles, *, resume: bool, start_epoch: int, can_load: bool) -> Start:
    """Return the newest whole checkpoint for `resume`, or else the one before `start_epoch`."""
    if resume:
        newest_first = [
            files.checkpoints[epoch] for epoch in sorted(files.checkpoints, reverse=True)
        ]
        # The best model is a whole checkpoint too, and the last resort.
        for path in [
            *newest_first,
            *([files.best] if newest_first and files.best.exists() else []),
        ]:
            try:
                checkpoint = read_checkpoint(path)
            except DamagedError as error:
                warnings.warn(f"{error}. Falling back to what was saved before it.", stacklevel=2)
                continue
            if checkpoint.run is not None:
                return Start(checkpoint.run.epoch + 1, path, checkpoint)
    if start_epoch - 1 in files.checkpoints:
        path = files.checkpoints[start_epoch - 1]
        return Start(start_epoch, path, read_checkpoint(path))
    if start_epoch and not can_load:
        raise MissingFileError(
            f"start_epoch={start_epoch} needs {files.usual_path(start_epoch - 1)}, which isn't "
            f"there. The saved epochs are: {some(sorted(files.checkpoints), 10) or 'none'}. Choose "
            "one of those, or name the weights to start from with load."
        )
    return Start(start_epoch)


def old_rows(files: RunFiles, columns: list[str], start: Start) -> list[list[Any]]:
    """Return the CSV's rows before the start, for a run that has no checkpoint of ours there."""
    if not start.epoch or not files.csv.exists():
        return []
    header, *rows = list(csv.reader(io.StringIO(files.csv.read_text("utf-8")))) or [[]]
    if header != columns:
        return []  # `tidy_files` keeps a copy
    earlier = {
        int(row[0]): row for row in rows if row and row[0].isdigit() and len(row) == len(columns)
    }
    return [
        [epoch, *map(_value, row[1:])]
        for epoch, row in sorted(earlier.items())
        if epoch < start.epoch
    ]


def _value(cell: str) -> float | None:
    if ":" in cell:  # fastai's h:mm:ss
        return float(sum(int(part) * 60**power for power, part in enumerate(cell.split(":")[::-1])))
    return None if cell in ("", "#na#") else float(cell)


def tidy_files(files: RunFiles, start: Start, load: Path | None) -> None:
    """Move aside whatever the run would overwrite, and make the best model agree with the start."""
    later = [path for epoch, path in sorted(files.checkpoints.items()) if epoch >= start.epoch]
    if not start.epoch:
        # A log alone is from an attempt that died in its first epoch.
        results = [*later, files.best, files.csv]
        logs = [files.log, files.tensorboard] if any(path.exists() for path in results) else []
        # Until an epoch is saved, the same command needs its starting weights where they are.
        needed = [files.best] if load and load.resolve() == files.best.resolve() else []
        folder = files.set_aside([path for path in [*results, *logs] if path not in needed], needed)
    else:
        folder = files.set_aside(later, [files.best, files.csv] if later or not start.run else [])
    if folder is not None:
        print(f"Earlier files of {files.name!r} were moved to {folder}")
    if start.checkpoint and start.run:
        _restore_best(files, start.checkpoint, start.run.best)


def _restore_best(files: RunFiles, checkpoint: Checkpoint, best: Best | None) -> None:
    if best is None or (wanted := checkpoint.best_weights) is None:
        files.best.unlink(missing_ok=True)  # of a later epoch, and copied aside with it
    elif not _has_weights(_read_if_whole(files.best), wanted):
        own = _read_if_whole(files.checkpoints.get(best.epoch))
        whole = own and own.as_best_model()
        rebuilt = whole if whole and _has_weights(whole, wanted) else Checkpoint(wanted)
        files.write(files.best, serialise(rebuilt))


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
