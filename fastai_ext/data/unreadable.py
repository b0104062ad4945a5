"""Name the DICOM, NIfTI and HEIC files in a data set, so that none is skipped in silence."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastai_ext.data.listing import list_unreadable, unreadable_ending
from fastai_ext.errors import DataError, Fault, some
from fastai_ext.imaging.decoding import UNREADABLE_FORMATS

__all__ = ["naming_unreadable", "unreadable_files"]

_REMEDY = "Convert such files to PNG or TIFF, with one file for each slice."


def _format(path: Path) -> str:
    return UNREADABLE_FORMATS[unreadable_ending(path.name) or ""]


def _faults(files: list[Path]) -> list[Fault]:
    return [Fault(str(path), f"is {_format(path)}, which can't be read", _REMEDY) for path in files]


@contextmanager
def naming_unreadable(root: Path) -> Iterator[None]:
    """Add such files to a `DataError` about `root`, since they may be its cause."""
    try:
        yield
    except DataError as error:
        if error.faults and (files := list_unreadable(root)):
            raise DataError([*_faults(files), *error.faults]) from None
        raise


def unreadable_files(search: Any, layout: Any) -> tuple[list[Fault], list[str]]:
    """Return faults if such files are the missing halves of pairs, or else a warning."""
    pairings = layout.splits.values()
    if not (files := list_unreadable(search.root)):
        return [], []
    used = {path for pairing in pairings for pair in pairing.pairs for path in pair.files}
    lone = {path.stem for own in pairings for path in (*own.lone_images, *own.lone_masks)}
    prefixes = {
        stem[:end] for stem in lone for end in range(len(stem) + 1) if not stem[end:][:1].isalnum()
    }
    halves = {
        path for path in files if path.name[: -len(unreadable_ending(path.name) or "")] in prefixes
    }
    if not used:
        return _faults(files), []
    may_skip = search.skip_unpaired or search.run_classes is not None
    refused = [path for path in files if path in used or (path in halves and not may_skip)]
    formats = " and ".join(sorted(set(map(_format, files))))
    warning = f"{len(files)} {formats} file(s) can't be read, and are left out: {some(files, 3)}."
    return _faults(refused), [f"{warning} {_REMEDY}"]
