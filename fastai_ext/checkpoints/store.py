"""The files of one run: where they are, which are its own, its lock, and where it goes on."""

import glob
import itertools
import math
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from fastai_ext.base.files import UNSUPPORTED, atomic_write, remove_leftovers
from fastai_ext.checkpoints.format import (
    Checkpoint,
    DamagedError,
    Origin,
    read_checkpoint,
    read_origin,
    serialise_best,
)
from fastai_ext.checkpoints.policy import Keep, kept_epochs
from fastai_ext.checkpoints.state import RunState, Weights
from fastai_ext.errors import CheckpointError, InputError, MissingFileError, printable, some

__all__ = ["RunFiles", "explained_write", "run_lock"]


@contextmanager
def run_lock(path: Path, what: str) -> Iterator[None]:
    """Hold the lock file `path`. The system frees it when its process dies."""
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise CheckpointError(
            f"Another process is running {what} (it holds {path}). Wait for it to end, or choose "
            "another name."
        ) from None
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise CheckpointError(
                f"Can't lock {path} ({error.strerror}). Choose a folder that you can write to."
            ) from error
        warnings.warn(
            f"The file system of {path.parent} has no locks ({error.strerror}), so nothing keeps a "
            f"second process from running {what}. Start only one.",
            stacklevel=3,
        )
    try:
        yield
    finally:
        if os.name == "posix":
            path.unlink(missing_ok=True)
        lock.release()


@contextmanager
def explained_write(path: Path) -> Iterator[None]:
    """Say how to go on, if the block can't write the run's file `path`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Can't write {printable(str(path))} ({error.strerror}). The earlier files are whole. "
            "Make room, or move that file away, and run again with resume=True."
        ) from error


def _are_equal(one: Weights, other: Weights) -> bool:
    return one.keys() == other.keys() and all(
        torch.equal(one[key], value) for key, value in other.items() if torch.is_tensor(value)
    )


class RunFiles:
    """The run `save`, with its logs in `folder` and its checkpoints in `model_dir`.

    The name `a_2.pth` is both epoch 2 of the run `a` and the best model of the run `a_2`. The best
    model gets it, and the epoch's checkpoint is then `a.epoch_2.pth`.
    """

    def __init__(self, folder: Path, model_dir: Path, save: str) -> None:
        if not Path(save).name or str(save).endswith(("/", "..")):
            raise InputError(f"save must be a name, such as 'a' or 'exp/a', not {save!r}.")
        self.save, self.name = save, Path(save).name
        self.best = folder / model_dir / f"{save}.pth"
        self.within_epoch = folder / model_dir / f"{save}.within_epoch.pth"
        self.csv, self.log = folder / f"{save}.csv", folder / f"{save}.log"
        self.tensorboard = folder / f"{save}.tensorboard"
        self.trackers = folder / f"{save}.trackers.json"
        self.previous = self.csv.with_name(f"{self.name}.previous")
        self.checkpoints: dict[int, Path] = {}

    def _usual_path(self, epoch: int) -> Path:
        return self.best.with_name(f"{self.name}_{epoch}.pth")

    def _spare_path(self, name: str, epoch: int) -> Path:
        return self.best.with_name(f"{name}.epoch_{epoch}.pth")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Check that the folders are writable, lock the run, clean up, and find its checkpoints."""
        for folder in (self.best.parent, self.csv.parent):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise CheckpointError(
                    f"Can't write to {folder} ({error.strerror}). Set learn.path or "
                    "learn.model_dir to a folder that is writable."
                ) from error
        with run_lock(self.best.with_name(f".{self.name}.lock"), repr(self.name)):
            self._take_best_name()
            self._find_checkpoints()
            yield

    def _take_best_name(self) -> None:
        other = read_origin(self.best) if self.best.exists() else None
        if other and f"{other.name}_{other.epoch}" == self.name:
            spare = self.best.rename(self._spare_path(other.name, other.epoch))
            warnings.warn(
                f"{self.best} was an epoch of another run, and is now {spare}.", stacklevel=2
            )

    def _find_checkpoints(self) -> None:
        remove_leftovers(self.best, self.within_epoch, self.csv, self.trackers)
        self.checkpoints = {}
        pattern = re.compile(rf"(\.?){re.escape(self.name)}(_|\.epoch_)(0|[1-9]\d*)\.pth(\..*)?")
        for path in sorted(self.best.parent.iterdir(), reverse=True):  # spare names last, to win
            if match := pattern.fullmatch(path.name):
                whole = path.with_name(f"{self.name}{match[2]}{match[3]}.pth")
                if match[1] and not self._is_another_run(whole.stem):
                    remove_leftovers(whole)
                elif path == whole and (match[2] != "_" or self._owns(path)):
                    self.checkpoints[int(match[3])] = path

    def _is_another_run(self, name: str) -> bool:
        signs = [self.csv.with_name(f"{name}.csv"), self.best.with_name(f".{name}.lock")]
        own_epochs = self.best.parent.glob(f"{glob.escape(name)}_[0-9]*.pth")
        return any(sign.exists() for sign in signs) or any(own_epochs)

    def _owns(self, path: Path) -> bool:
        if origin := read_origin(path):
            return origin.name != path.stem
        # Damaged, or written by fastai's own callback: judge it by the files around it.
        return (self.csv.exists() or self.best.exists()) and not self._is_another_run(path.stem)

    def _newest(self, *, or_best: bool) -> Checkpoint | None:
        """Read the newest whole checkpoint. The run's best model is the last resort."""
        paths = {float(epoch): path for epoch, path in self.checkpoints.items()}
        if self.within_epoch.exists():
            origin = read_origin(self.within_epoch)
            paths[origin.epoch - 0.5 if origin else math.inf] = self.within_epoch
        if paths and self.best.exists():
            paths[-math.inf] = self.best
        for _, path in sorted(paths.items(), reverse=True):
            try:
                checkpoint = read_checkpoint(path)
            except DamagedError as error:
                warnings.warn(f"{error}. Falling back to what was saved before it.", stacklevel=2)
                continue
            if checkpoint.run or (or_best and self._wrote(checkpoint)):
                return checkpoint
        return None

    def _wrote(self, checkpoint: Checkpoint | None) -> bool:
        return bool(checkpoint and checkpoint.origin and checkpoint.origin.name == self.name)

    def saved_state(self) -> RunState | None:
        """Return the state from which the run would go on, if a checkpoint is whole."""
        with self.claimed(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is damaged")  # the fit says so itself
            checkpoint = self._newest(or_best=False)
        return checkpoint.run if checkpoint else None

    def find_start(
        self, *, resume: bool, start_epoch: int, can_load: bool
    ) -> tuple[int, Checkpoint | None]:
        """Return the first epoch that has work left, and the checkpoint to go on from, if any.

        That is the newest whole one for `resume`, or else the one before `start_epoch`.
        """
        newest = self._newest(or_best=not start_epoch) if resume else None
        if newest and newest.run:
            return newest.run.next_epoch, newest
        if newest and newest.origin:
            warnings.warn(
                f"Only the best model is whole, so the run goes on from epoch {newest.origin.epoch}"
                " with a new optimizer, and isn't bit-identical to an unbroken one.",
                stacklevel=2,
            )
            return newest.origin.epoch + 1, newest
        if path := self.checkpoints.get(start_epoch - 1):
            try:
                return start_epoch, read_checkpoint(path)
            except DamagedError as error:
                raise DamagedError(
                    f"{error}. Pass resume=True in place of start_epoch, to go on from the newest "
                    "whole checkpoint."
                ) from error
        if start_epoch and not can_load:
            raise MissingFileError(
                f"start_epoch={start_epoch} needs {self._usual_path(start_epoch - 1)}, which isn't "
                f"there. The saved epochs are: {some(sorted(self.checkpoints), 10) or 'none'}. "
                "Choose one of those, or name the weights to start from with load."
            )
        return start_epoch, None

    def make_way(self, epoch: int, start: Checkpoint | None, load: Path | None) -> Path | None:
        """Set aside what a run from `epoch` would overwrite, and return where it went."""
        later = [path for number, path in sorted(self.checkpoints.items()) if number >= epoch]
        if self.within_epoch.exists() and not (start and start.path == self.within_epoch):
            origin = read_origin(self.within_epoch)
            if start and start.run and origin and origin.name == self.name and origin.epoch < epoch:
                self.within_epoch.unlink()  # a kill came just after its epoch's own save
            else:
                later.append(self.within_epoch)
        # Until an epoch is saved, the same command needs its starting weights where they are.
        needs_best = not epoch and load is not None and load.resolve() == self.best.resolve()
        if start and start.run:
            return self._agree_with(start, start.run, later, needs_best=needs_best)
        if epoch:
            return self.set_aside(later, [self.best, self.csv])
        moved = [*later, self.best, self.csv]
        if any(path.exists() for path in moved):  # a log alone is of an attempt that saved nothing
            moved += [self.log, self.tensorboard, self.trackers]
        copied = [self.best] if needs_best else []
        return self.set_aside([path for path in moved if path not in copied], copied)

    def _agree_with(
        self, start: Checkpoint, run: RunState, later: list[Path], *, needs_best: bool
    ) -> Path | None:
        """Set the `later` checkpoints aside, and make the best model that of `start`."""
        present, wanted = None, start.best_weights
        with suppress(DamagedError):  # or missing
            present = read_checkpoint(self.best)
        is_right = needs_best or (present and wanted and _are_equal(present.weights, wanted))
        copied = [self.best, self.csv] if later else []
        if self.best.exists() and not is_right and not self._wrote(present):
            fault = "is damaged" if present is None else "isn't this run's best model"
            remedy = "" if wanted is None else ", and rebuilt from the checkpoint"
            message = f"{self.best} {fault}. It is moved aside{remedy}."
            warnings.warn(printable(message), stacklevel=2)
            later, copied = [*later, self.best], copied[1:]
        folder = self.set_aside(later, copied)
        if not is_right and wanted and run.best:
            self.write_best(wanted, run.best.epoch, run)
        elif not is_right:
            self.best.unlink(missing_ok=True)  # of a later epoch, and copied aside with it
        return folder

    def write_best(self, weights: Weights, epoch: int, run: RunState) -> None:
        """Replace the best model."""
        self.write(self.best, serialise_best(weights, Origin(self.name, epoch), run))

    def write(self, path: Path, content: bytes | memoryview) -> None:
        """Write a file of the run, whole or not at all."""
        with explained_write(path), atomic_write(path) as file:
            file.write(content)

    def add_checkpoint(self, epoch: int, content: memoryview) -> None:
        """Write an epoch's checkpoint."""
        path = self._usual_path(epoch)
        if path.exists() or self._is_another_run(path.stem):
            path = self._spare_path(self.name, epoch)
            warnings.warn(
                f"{self._usual_path(epoch)} is another run's, so epoch {epoch} is in {path}.",
                stacklevel=2,
            )
        self.write(path, content)
        self.checkpoints[epoch] = path
        self.within_epoch.unlink(missing_ok=True)

    def prune(self, keep: Keep) -> None:
        """Delete the checkpoints that `keep` doesn't cover, if this run wrote them."""
        for epoch in self.checkpoints.keys() - kept_epochs(keep, self.checkpoints):
            path = self.checkpoints.pop(epoch)
            with suppress(FileNotFoundError):  # the user has tidied up
                if read_origin(path) and self._owns(path):
                    path.unlink()

    def set_aside(self, moved: list[Path], copied: list[Path] | None = None) -> Path | None:
        """Put files into a new folder `<save>.previous/N`, and return it if there were any."""
        moved = [path for path in moved if path.exists()]
        copied = [path for path in copied or [] if path.exists()]
        if not moved and not copied:
            return None
        folders = (self.previous / str(n) for n in itertools.count(1))
        folder = next(path for path in folders if not path.exists())
        try:
            folder.mkdir(parents=True)
            for path in copied:
                shutil.copy2(path, folder)
            for path in moved:
                shutil.move(path, folder)
        except OSError as error:
            raise CheckpointError(
                f"Can't keep {some([*moved, *copied])} in {folder} ({error.strerror}). Make room "
                "there, or move them away yourself."
            ) from error
        self.checkpoints = {
            epoch: path for epoch, path in self.checkpoints.items() if path not in moved
        }
        return folder
