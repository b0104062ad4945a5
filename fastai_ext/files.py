"""Write files so that a kill loses nothing, and read saved tensors without running code."""

import csv
import errno
import glob
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

__all__ = ["atomic_write", "load_tensors", "remove_leftovers", "write_csv", "write_text"]

PathLike = str | os.PathLike[str]
_PARTIAL = ".partial"
# The errors with which network file systems refuse a sync or a lock.
UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only once it is whole and on the disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the rename must reach the disk before anything older is pruned
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        except OSError as error:
            if error.errno not in UNSUPPORTED:  # such a file system has no sync to wait for
                raise
        finally:
            os.close(folder)


def remove_leftovers(path: Path) -> None:
    """Delete the temporary files that a killed `atomic_write` of `path` left behind."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*{_PARTIAL}"):
        leftover.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as file:
        file.write(text.encode())


def write_csv(path: PathLike, rows: Iterable[Iterable[object]], *, bom: bool = False) -> None:
    """Write rows atomically, at full precision, escaping text that a spreadsheet would run.

    `bom` marks a file that isn't ASCII as UTF-8, which Excel needs.
    """
    text = io.StringIO()
    csv.writer(text).writerows([_escape_formula(cell) for cell in row] for row in rows)
    write_text(path, ("" if text.getvalue().isascii() or not bom else "\ufeff") + text.getvalue())


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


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
