"""Notice the files that change after a data set is opened."""

import time
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fastai_ext.data.pair import FileKey, Pair, file_hash, file_key
from fastai_ext.data.scan import SampleStats, image_digest, mask_digest, stamp_of
from fastai_ext.errors import DataError, Fault, printable
from fastai_ext.imaging.decoding import RawMask

__all__ = ["AnnotationWatch", "read_unchanged"]

_CHANGED = "changed after it was checked, and now"
_REMEDY = (
    "Put the earlier file back, or keep the change. Then run the command again, or in Python "
    "open the data set again."
)
_PAUSE, _MOST_PAUSES = 0.5, 60  # seconds, for a copy that is under way


def read_unchanged(pair: Pair, facts: SampleStats) -> tuple[np.ndarray, RawMask, int]:
    """Return a pair's image, mask and stamp. Under a new stamp, the pixels must be the scan's.

    Raises:
        DataError: A file is gone, or its pixels have changed.
    """
    pauses = 0
    while True:
        stamp = stamp_of(pair)
        try:
            return *_read(pair, facts, compare=stamp != facts.stamp), stamp
        except DataError as error:
            time.sleep(_PAUSE)
            now, pauses = stamp_of(pair), pauses + 1
            if now == facts.stamp:  # the file is the same, so the fault is the disk's
                raise
            if now == stamp or pauses == _MOST_PAUSES:
                raise DataError(
                    Fault(file, f"{_CHANGED} {finding}", _REMEDY)
                    for file, finding, _ in error.faults
                ) from None


def _read(pair: Pair, facts: SampleStats, *, compare: bool) -> tuple[np.ndarray, RawMask]:
    image = pair.read_image()
    finding = _other_size(image, facts)
    if finding or (compare and image_digest(image) != facts.digest):
        parts = pair.image_source.cache_key() if pair.image_source else ()
        raise _fault(_newest(parts) or str(pair.image), finding)
    source = pair.mask_source
    mask = source.read()
    finding = _other_size(mask.values, facts)
    if finding or (compare and facts.mask_digest not in (None, mask_digest(mask, facts.values))):
        raise _fault(_newest(source.cache_key()) or source.name, finding)
    return image, mask


def _other_size(pixels: np.ndarray, facts: SampleStats) -> str | None:
    if pixels.shape[:2] == (facts.height, facts.width):
        return None
    return f"is {pixels.shape[1]}x{len(pixels)}, not {facts.width}x{facts.height}"


def _fault(name: str, finding: str | None) -> DataError:
    return DataError([Fault(name, finding or "has other pixels", _REMEDY)])


def _newest(key: Sequence[object]) -> str | None:
    """Return the file that changed last, of an image or a mask that is made from several."""
    files = [part for part in key if isinstance(part, FileKey)]
    return max(files, key=lambda file: file.changed).path if files else None


class AnnotationWatch:
    """Warns once of each annotation file that changes. Its shapes are in memory, and still hold."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._seen = {path: (hash(file_key(path)[1:]), file_hash(path)) for path in files}

    def check(self, path: Path | None) -> None:
        """Warn if a file's bytes aren't those that it had at first."""
        if path is None or path not in self._seen:
            return
        (earlier, digest), now = self._seen[path], hash(file_key(path)[1:])
        if now == earlier:
            return
        self._seen[path] = now, digest
        if file_hash(path) != digest:
            del self._seen[path]
            warnings.warn(
                f"{printable(str(path))} changed after it was read. Its earlier shapes are used "
                "until the data set is opened again.",
                stacklevel=2,
            )
