"""Hand a source to its reader, and find the files of an annotation format."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fastai_ext.data.formats import (
    coco,
    cvat,
    folders,
    kaggle,
    label_studio,
    labelme,
    lists,
    nnunet,
    yolo,
)
from fastai_ext.data.formats.annotated import Annotations
from fastai_ext.data.formats.image_finder import ImageFinder
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.listing import is_hidden, is_prediction, list_unreadable
from fastai_ext.data.manifest import DataOptions, Source
from fastai_ext.data.predicted import checksum_path, has_signature, is_untouched
from fastai_ext.data.rasterize.index import reading
from fastai_ext.errors import DataError, Fault, some

__all__ = [
    "ENDINGS",
    "FORMATS",
    "READERS",
    "annotation_files",
    "is_uncorrected",
    "read_annotations",
    "read_source",
]

ENDINGS = (".json", ".xml", ".yaml", ".yml", ".csv", ".tsv", labelme.NAMES_FILE)
_DEPTH = 3  # of the folders that are searched for annotation files
_SAMPLE = 2**15  # bytes, from each end of a file


class Format(NamedTuple):
    """How to tell an annotation format's files by a sample of their text, and how to read them."""

    knows: Callable[[Path, str], bool]
    read: Callable[[Sequence[Path], Annotations], Layout]


FORMATS = {
    "LabelMe": Format(labelme.knows, labelme.read),
    "converted LabelMe": Format(labelme.knows_converted, labelme.read_converted),
    "COCO": Format(coco.knows, coco.read),
    "Label Studio": Format(label_studio.knows, label_studio.read),
    "CVAT": Format(cvat.knows, cvat.read),
    "YOLO": Format(yolo.knows, yolo.read),
    "Kaggle": Format(kaggle.knows, kaggle.read),
}
READERS: dict[str, Callable[[Source, Path, DataOptions], Layout]] = {  # of mask files
    "folders": folders.read,
    "a folder for each image": folders.read_per_image,
    "lists": lists.read,
    "nnU-Net": nnunet.read,
}


def read_source(source: Source, path: Path, options: DataOptions) -> Layout:
    """Find the pairs as a source says, among the files that `path` has by now.

    Raises:
        DataError: The data is no longer arranged so.
    """
    layout = None
    if source.reader in FORMATS:
        if source.reader in (found := annotation_files(path, options)).by_format:
            layout = read_annotations(source, path, found, options)
    elif path.is_file():  # a list, under whatever name it has now
        files = {path.name: next(iter(source.lists.values()), "train")}
        layout = lists.read(
            Source(reader="lists", name=source.name, lists=files), path.parent, options
        )
    elif source.reader in READERS:
        layout = READERS[source.reader](source, source.folder_at(path), options)
    if layout is None or not any(split.pairs or split.faults for split in layout.splits.values()):
        places = some(filter(None, [source.name, *source.splits.get("train", ()), *source.lists]))
        remedy = "Arrange the files as they were, or begin a new run."
        raise DataError(
            [Fault(str(path), f"has no pairs where the run found them ({places})", remedy)]
        )
    return replace(layout, unreadable=list_unreadable(path))


class AnnotationFiles(NamedTuple):
    """Each format's files, and the predictions that nobody corrected, which may be left out."""

    by_format: dict[str, list[Path]]
    uncorrected: list[Path]
    leaves_out: bool


def annotation_files(root: Path, options: DataOptions) -> AnnotationFiles:
    """Sort the annotation files that `masks` allows by their format. `root` may be one of them.

    Beside annotations that didn't begin as predictions, uncorrected ones count only if `masks`
    chooses them.
    """
    formats, predicted, masks = {}, [], options.masks
    for path in [root] if root.is_file() else _candidates(root, _DEPTH):
        name = path.relative_to(root)
        if path == root or not masks or any(part.match(masks) for part in (name, *name.parents)):
            sample = _sample(path)
            kind = next((kind for kind in FORMATS if FORMATS[kind].knows(path, sample)), None)
            if kind and not checksum_path(path).exists():  # a table of predicted areas has one
                formats[path] = kind
                predicted += [path] * has_signature(sample.encode())
    uncorrected, by_format = list(filter(is_uncorrected, predicted)), defaultdict(list)
    if leaves_out := len(formats) > len(predicted) and not masks:
        for path in uncorrected:
            del formats[path]
    for path, kind in formats.items():
        by_format[kind].append(path)
    return AnnotationFiles(by_format, uncorrected, leaves_out)


def read_annotations(
    source: Source, path: Path, found: AnnotationFiles, options: DataOptions
) -> Layout:
    """Read the files of the source's format."""
    annotations = Annotations(source, ImageFinder(source.folder_at(path), options.images))
    layout = FORMATS[source.reader].read(found.by_format[source.reader], annotations)
    if (count := len(found.uncorrected)) and found.leaves_out:
        layout.warnings.append(
            f"{count} uncorrected prediction(s) are left out: {some(found.uncorrected, 3)}. To "
            'train on them too, choose the files with masks=, as in masks="*.json".'
        )
    elif count:
        layout.notes.append(f"{count} file(s) are predictions that nobody corrected.")
    return layout


def is_uncorrected(path: Path) -> bool:
    """Return whether an annotation file is just as `predict` wrote it."""
    return is_prediction(path) and is_untouched(path.read_bytes())


def _candidates(folder: Path, depth: int) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_hidden(entry.name)]
    for entry in sorted(visible, key=lambda entry: entry.name):
        if entry.is_file() and entry.name.lower().endswith(ENDINGS):
            yield folder / entry.name
        elif depth and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):  # not lost+found
            yield from _candidates(folder / entry.name, depth - 1)


def _sample(path: Path) -> str:
    """Return the ASCII in a file's start and end, which is enough to tell its format."""
    with reading(path), path.open("rb") as file:
        start = file.read(_SAMPLE)
        file.seek(max(len(start), file.seek(0, os.SEEK_END) - _SAMPLE))
        return (start + file.read()).replace(b"\0", b"").decode("ascii", "ignore").lstrip()
