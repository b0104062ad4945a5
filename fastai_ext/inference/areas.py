"""The table of each image's area of each class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastai_ext.base.files import atomic_write, encode_csv, remove_leftovers, write_text
from fastai_ext.data.predicted import checksum_path, signature_of
from fastai_ext.data.scan import count_values
from fastai_ext.errors import InputError, printable

__all__ = ["AreaTable"]


class AreaTable:
    """A CSV with a row for each image: its path, its size, and its pixels of each class.

    Raises:
        InputError: `path` holds anything but such a table, as it was written.
    """

    def __init__(self, path: Path, classes: Sequence[str]) -> None:
        self.path, self.classes = path, classes
        self._rows: list[tuple[Path, np.ndarray]] = []
        self._check_replaceable()
        remove_leftovers(path, checksum_path(path))

    def add(self, image: Path, mask: np.ndarray) -> None:
        """Count the `(H,W)` class ids of an image."""
        labels, counts = count_values(mask)
        areas = np.zeros(len(self.classes), np.int64)
        areas[labels] = counts
        self._rows.append((image, np.append(mask.shape[::-1], areas)))

    def write(self) -> None:
        """Replace the file, unless the user has changed it meanwhile."""
        earlier = self._check_replaceable()
        header = ["image", "width", "height", *self.classes]
        rows = ([image, *numbers.tolist()] for image, numbers in self._rows)
        content = encode_csv([header, *rows], bom=True)
        # Both signatures hold until the next time, so a kill between the two files loses nothing.
        write_text(checksum_path(self.path), f"{signature_of(content)}\n{earlier}\n")
        with atomic_write(self.path) as file:
            file.write(content)

    def _check_replaceable(self) -> str:
        """Return the signature of the table that is there, if any."""
        path, checksum = self.path, checksum_path(self.path)
        if not (path.exists() or path.is_symlink()):
            return ""
        finding = "is no prediction"
        if path.is_file() and checksum.is_file():
            if (signature := signature_of(path.read_bytes())).encode() in checksum.read_bytes():
                return signature
            finding = "was edited after it was predicted"
        raise InputError(
            printable(f"{path} {finding}, and would be overwritten. Choose another --out.")
        )
