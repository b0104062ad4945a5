"""Where a mask's pixels come from: a file, or anything else that can produce them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from fastai_ext.imaging.decoding import RawMask, read_mask

__all__ = ["FileKey", "MaskFile", "MaskSource", "file_key"]


class MaskSource(Protocol):
    """One mask, decoded or drawn when it is needed. It must be hashable and picklable."""

    @property
    def name(self) -> str:
        """What an error calls this mask."""

    def read(self) -> RawMask:
        """Return the stored values, or raise a `DataError`."""

    def cache_key(self) -> Sequence[object]:
        """Return plain values that change whenever `read` would return something else."""


@dataclass(frozen=True)
class MaskFile:
    """A mask that is an image file."""

    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    def read(self) -> RawMask:
        return read_mask(self.path)

    def cache_key(self) -> Sequence[object]:
        return file_key(self.path)


class FileKey(NamedTuple):
    """What identifies a file's content. The change time also shows an edit that kept the date."""

    path: str
    size: int = -1
    modified: int = 0
    changed: int = 0


def file_key(path: Path) -> FileKey:
    """Identify a file's present content."""
    try:
        stat = os.stat(path)
    except OSError:  # a broken link, which decoding will report
        return FileKey(str(path))
    return FileKey(os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
