"""The files of one run: where they are, which are its own, and its lock."""

import glob
import itertools
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fastai_ext.base.files import UNSUPPORTED, atomic_write, remove_leftovers
from fastai_ext.checkpoints.format import read_origin
from fastai_ext.checkpoints.policy import Keep, kept_epochs
from fastai_ext.checkpoints.state import RunState
from fastai_ext.errors import CheckpointError, InputError, some

__all__ = ["RunFiles", "run_lock"]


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
        self.previous = self.csv.with_name(f"{self.name}.previous")
        self.checkpoints: dict[int, Path] = {}

    def usual_path(self, epoch: int) -> Path:
        """Return `<save>_<epoch>.pth`."""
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
        remove_leftovers(self.best, self.within_epoch, self.csv)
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

    def saved_state(self) -> RunState | None:
        """Return the state from which the run would go on, if a checkpoint is whole."""
        from fastai_ext.checkpoints.start import find_start

        with self.claimed(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is damaged")  # the fit says so itself
            return find_start(self, resume=True, start_epoch=0, can_load=False).run

    def write(self, path: Path, content: bytes | memoryview) -> None:
        """Write a file of the run, whole or not at all."""
        try:
            with atomic_write(path) as file:
                file.write(content)
        except OSError as error:
            raise CheckpointError(
                f"Can't write {path} ({error.strerror}). The earlier files are whole: make room, "
                "and run again with resume=True."
            ) from error

    def add_checkpoint(self, epoch: int, content: memoryview) -> None:
        """Write an epoch's checkpoint."""
        path = self.usual_path(epoch)
        if path.exists() or self._is_another_run(path.stem):
            path = self._spare_path(self.name, epoch)
            warnings.warn(
                f"{self.usual_path(epoch)} is another run's, so epoch {epoch} is in {path}.",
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
