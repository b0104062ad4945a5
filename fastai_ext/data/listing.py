"""List the files of a data set, without what tools and runs have left among them."""

import os
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from fastai_ext.errors import Fault, printable, some
from fastai_ext.imaging.decoding import ARRAY_SUFFIXES, IMAGE_SUFFIXES, UNREADABLE_FORMATS

__all__ = [
    "PREDICTION_SIGNATURE",
    "READABLE_SUFFIXES",
    "UNREADABLE_REMEDY",
    "holds_only_runs",
    "is_array",
    "is_hidden",
    "is_prediction",
    "list_files",
    "list_images",
    "list_pictures",
    "list_unreadable",
    "unreadable_ending",
    "unreadable_faults",
    "unreadable_formats",
    "walk",
    "without_arrays",
]

READABLE_SUFFIXES = IMAGE_SUFFIXES | ARRAY_SUFFIXES
PREDICTION_SIGNATURE = "predicted by fastai_ext"
UNREADABLE_REMEDY = "Convert such files to PNG or TIFF, with one file for each slice."
_PICTURES = (".overlay.jpg", ".confidence.png")  # what `predict` writes beside a mask
_RUN_FILES = ("run.json", "config.yaml")
_UNREADABLE = tuple(UNREADABLE_FORMATS)


def is_hidden(name: str) -> bool:
    """Return whether a file or folder is one that systems and tools leave beside the data."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")


def is_array(path: Path) -> bool:
    """Return whether a file is a saved array, which need not be an image."""
    return path.suffix.lower() in ARRAY_SUFFIXES


def without_arrays(files: list[Path]) -> list[Path]:
    """Leave out the arrays, unless there are no other files."""
    return [path for path in files if not is_array(path)] or files


def unreadable_formats(files: Iterable[Path]) -> str:
    """Name the formats of DICOM, NIfTI or HEIC files."""
    return " and ".join(
        sorted({UNREADABLE_FORMATS[unreadable_ending(path.name)] for path in files})
    )


def unreadable_faults(files: Iterable[Path]) -> list[Fault]:
    """Return the fault of each such file."""
    return [
        Fault(str(path), f"is {unreadable_formats([path])}, which can't be read", UNREADABLE_REMEDY)
        for path in files
    ]


def unreadable_ending(name: str) -> str:
    """Return the key in `UNREADABLE_FORMATS` that a file's name ends in, if there is one."""
    return next((ending for ending in _UNREADABLE if name.lower().endswith(ending)), "")


def is_prediction(path: Path) -> bool:
    """Return whether `predict` wrote this file."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # decoding will report it
        return False
    with path.open("rb") as file:
        return PREDICTION_SIGNATURE.encode() in file.read(2048)


def _is_run(folder: str | Path) -> bool:
    return all(os.path.isfile(os.path.join(folder, name)) for name in _RUN_FILES)


def holds_only_runs(folder: Path) -> bool:
    """Return whether a folder is a run, or holds runs and nothing else."""
    if _is_run(folder):
        return True
    if not os.access(folder, os.R_OK):
        return False
    with os.scandir(folder) as entries:
        runs = (_is_run(entry.path) for entry in entries if not is_hidden(entry.name))
        return next(runs, False) and all(runs)


def walk(folder: Path, *, with_hidden: bool = False) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield each folder with its visible and its hidden files, sorted, following links.

    Runs and hidden folders are entered only on request, and all their files count as hidden.
    """
    visited: set[str] = set()
    for parent, folders, files in os.walk(folder, onerror=_warn_unlisted, followlinks=True):
        is_run = all(name in files for name in _RUN_FILES)
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        if is_run and visited:
            hidden, shown = [*folders], []
        else:
            hidden = [name for name in folders if is_hidden(name)]
            picture = "predictions.png" if is_run else None  # a run in the data's own folder
            shown = sorted(name for name in files if not is_hidden(name) and name != picture)
        visited.add(real)
        folders[:] = sorted(set(folders) - set(hidden))
        yield parent, shown, sorted(set(files) - set(shown)) if with_hidden else []
        for name in sorted(hidden) if with_hidden else ():
            for inner, _, names in os.walk(os.path.join(parent, name)):
                yield inner, [], sorted(names)


def _warn_unlisted(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):  # then nothing is there
        text = f"{error.filename} can't be listed ({error.strerror}), so its files are left out."
        warnings.warn(printable(text), stacklevel=1)


def _without_predictions(parent: str, names: list[str]) -> list[str]:
    """Drop one folder's predictions. Opening every file is slow, so one of each kind goes first."""
    parts = [os.path.splitext(name) for name in names]
    stems = Counter(stem for stem, _ in parts)
    endings = ".overlay", ".mask", ".confidence"
    kinds = [(end, stems[stem] > 1, stem.endswith(endings)) for stem, end in parts]
    samples = dict(zip(kinds, names, strict=True))
    suspect = {kind for kind, name in samples.items() if is_prediction(Path(parent, name))}
    return [
        name
        for name, kind in zip(names, kinds, strict=True)
        if not (kind in suspect and is_prediction(Path(parent, name)))
    ]


def list_files(
    folder: Path, suffixes: Collection[str] = READABLE_SUFFIXES, *, predictions: bool = False
) -> list[Path]:
    """Return the files with these suffixes at any depth, sorted. Predicted masks on request."""
    found: list[Path] = []
    for parent, names, _ in walk(folder):
        names = [name for name in names if os.path.splitext(name)[1].lower() in suffixes]
        paths = map(
            Path(parent).joinpath, names if predictions else _without_predictions(parent, names)
        )
        found += (
            path for path in paths if not (path.name.endswith(_PICTURES) and is_prediction(path))
        )
    return found


def list_unreadable(folder: Path) -> list[Path]:
    """Return the DICOM, NIfTI and HEIC files at any depth."""
    return [
        Path(parent, name)
        for parent, names, _ in walk(folder)
        for name in names
        if name.lower().endswith(_UNREADABLE)
    ]


def list_pictures(folder: Path) -> list[Path]:
    """Return the image files at any depth under `folder`, following links.

    Arrays count where there are no other images. DICOM and the like come last, so that decoding
    refuses them by name, unless they have been converted to a file of the same stem.
    """
    images = without_arrays(list_files(folder))
    if unreadable := list_unreadable(folder):
        stems = {path.with_suffix("") for path in images}
        images += [path for path in unreadable if path.with_suffix("") not in stems]
    return images


def list_images(folder: Path) -> list[Path]:
    """Return `list_pictures` of a folder of inputs, and warn of the arrays that are passed over."""
    images = list_pictures(folder)
    if arrays := sorted(set(list_files(folder, ARRAY_SUFFIXES)) - set(images)):
        warnings.warn(
            f"{len(arrays)} array(s) beside other images are left out: {some(arrays, 3)}. If "
            "they are images too, name the files, or give them a folder of their own.",
            stacklevel=2,
        )
    return images
