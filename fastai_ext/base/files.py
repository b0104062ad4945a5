"""Write files so that nothing is lost, and read saved tensors without running code."""

import csv
import errno
import hashlib
import io
import os
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from fastai_ext.errors import FastaiExtError, InputError, WriteError, printable

__all__ = [
    "NOT_OURS",
    "Signature",
    "atomic_write",
    "claim",
    "encode_csv",
    "leftovers",
    "load_tensors",
    "locked",
    "remove_leftovers",
    "write_bytes",
    "write_csv",
    "write_text",
    "writing",
]

PathLike = str | os.PathLike[str]
_PARTIAL = re.compile(r"\.(.+)\.\d+\.partial", re.DOTALL)
_LONGEST_TAG = 120  # bytes; an encrypted home folder allows names of only 143
_SECONDS_TO_WRITE = 600
_WAITS_TO_REPLACE = (0.05, 0.15, 0.4)
NOT_OURS = "isn't an earlier output of this kind"
# The errors with which network file systems refuse a sync or a lock.
UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Make a failed write in the block name `path`.

    Raises:
        WriteError: The disk is full, or the like. An `OSError` with a type of its own, such as
            `PermissionError`, keeps that type.
    """
    try:
        yield
    except FastaiExtError:
        raise
    except OSError as error:
        kind = WriteError if type(error) is OSError else type(error)
        raise kind(error.errno, error.strerror or str(error), os.fspath(path)) from error


def _tag(path: Path) -> str:
    """Return what stands for a file in its temporary's name, which must not grow too long."""
    name = os.fsencode(path.name)
    return path.name if len(name) <= _LONGEST_TAG else hashlib.sha256(name).hexdigest()


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only once it is whole and on the disk.

    Raises:
        OSError: As `writing`. The earlier file is whole, and no temporary file is left.
    """
    path = Path(path)
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{_tag(path)}.{os.getpid()}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        if os.name == "posix":  # the rename must reach the disk before anything older is pruned
            _sync_folder(path.parent)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while another program, such as a virus scanner, has either file open."""
    for seconds in _WAITS_TO_REPLACE:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(seconds)
    return os.replace(source, target)


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in UNSUPPORTED:  # such a file system has no sync to wait for
            raise
    finally:
        os.close(folder)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Keep other processes that ask the same from `path`. The lock ends when its process dies.

    Raises:
        InputError: Another process has it, at once or with `wait` for ten minutes.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(file := path.with_name(f".{_tag(path)}.lock"))
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=_SECONDS_TO_WRITE if wait else 0)
        except Timeout:
            remedy = "Wait for it to end, or write to another place."
            finding = f"Another process is writing to {path.parent}."
            raise InputError(printable(f"{finding} {remedy}")) from None
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            warnings.warn(
                f"The file system of {path.parent} has no locks ({error.strerror}), so let only "
                "one command write there at a time.",
                stacklevel=3,
            )
    try:
        yield
    finally:
        if os.name == "posix":  # elsewhere, releasing it deletes it
            file.unlink(missing_ok=True)
        lock.release()


def leftovers(*paths: Path) -> dict[Path, list[Path]]:
    """Return the temporary files of `atomic_write` for each path. Each folder is listed once."""
    tags: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        tags[path.parent][_tag(path)] = path
    found: dict[Path, list[Path]] = {}
    for folder, own in tags.items():
        for leftover in folder.glob(".*.partial"):
            if (match := _PARTIAL.fullmatch(leftover.name)) and match[1] in own:
                found.setdefault(own[match[1]], []).append(leftover)
    return found


def remove_leftovers(*paths: Path, shared: bool = False) -> None:
    """Delete the temporary files that a killed `atomic_write` of these paths left behind.

    Args:
        paths: The files that were to be written.
        shared: Another process may be writing them now, so spare the recent ones.
    """
    for leftover in chain.from_iterable(leftovers(*paths).values()):
        with suppress(FileNotFoundError):  # its writer has just finished
            if not shared or leftover.stat().st_mtime < time.time() - _SECONDS_TO_WRITE:
                leftover.unlink()


@dataclass(frozen=True)
class Signature:
    """What tells one kind of file that we write from the user's own, by its contents.

    Args:
        mark: A regular expression that is found in the file's first `reach` bytes, or all for -1.
        check: For a file with the mark, says why it is the user's even so, such as an edit.
    """

    mark: bytes
    check: Callable[[Path], str | None] = lambda path: None
    reach: int = 4096

    def is_in(self, path: Path) -> bool:
        """Return whether `path` is a file with the mark."""
        if not os.path.isfile(path):
            return False
        with path.open("rb") as file:
            return re.search(self.mark, file.read(self.reach), re.DOTALL) is not None

    def objection(self, path: Path) -> str | None:
        """Say why `path` may not be replaced, or return None if it is new, empty or ours."""
        if not os.path.lexists(path) or (path.is_file() and not path.stat().st_size):
            return None
        if path.is_dir():
            return "is a folder"
        return self.check(path) if self.is_in(path) else NOT_OURS


def claim(files: Mapping[Path, Signature], *, shared: bool = False) -> None:
    """Make sure that writing `files` will lose nothing, and clear what a kill left of them.

    Args:
        files: How an earlier output is known, at each path.
        shared: As in `remove_leftovers`.

    Raises:
        InputError: One holds something of the user's, or a file stands in its folder's place.
    """
    for path, signature in files.items():
        if not (folder := next(filter(os.path.lexists, path.absolute().parents))).is_dir():
            raise InputError(printable(f"{folder} is no folder. Write to another place."))
        if finding := signature.objection(path):
            remedy = "Move it, or write to another place."
            raise InputError(printable(f"{path} is there already, and {finding}. {remedy}"))
    remove_leftovers(*files, shared=shared)


def write_bytes(path: PathLike, content: bytes) -> None:
    """Write a file atomically."""
    with atomic_write(path) as file:
        file.write(content)


def write_text(path: PathLike, text: str) -> None:
    r"""Write UTF-8 text atomically. A surrogate becomes `\udce9`, as JSON spells it."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_csv(path: PathLike, rows: Iterable[Iterable[object]], *, bom: bool = False) -> None:
    """Write rows atomically, at full precision, escaping text that a spreadsheet would run.

    Control characters are spelt out. `bom` marks a file that isn't ASCII as UTF-8, for Excel.
    """
    write_bytes(path, encode_csv(rows, bom=bom))


def encode_csv(rows: Iterable[Iterable[object]], *, bom: bool = False) -> bytes:
    """Return what `write_csv` writes."""
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in rows)
    mark = "" if text.getvalue().isascii() or not bom else "\ufeff"
    return (mark + text.getvalue()).encode(errors="backslashreplace")


def _inert(cell: object) -> object:
    if not isinstance(cell, str | os.PathLike):
        return cell
    text = printable(os.fspath(cell), keep="\t\r\n")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def load_tensors(file: Any, **options: Any) -> Any:
    """Call `torch.load` with `weights_only=True`, also allowing the numpy scalars fastai saves."""
    import numpy as np
    import torch

    scalar = np.float64(0).__reduce__()[0]
    numpy_types: list[Any] = [
        (scalar, "numpy.core.multiarray.scalar"),
        (scalar, "numpy._core.multiarray.scalar"),
        np.dtype,
        *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"},
    ]
    # Leaving the context withdraws its entries, even those that the user had allowed.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([kind for kind in numpy_types if kind not in allowed]):
        return torch.load(file, **{**options, "weights_only": True})
