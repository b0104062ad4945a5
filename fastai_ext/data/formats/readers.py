"""Hand a source to its reader, and find the files of an annotation format."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fastai_ext.data.formats import (
    coco,
    cvat,
    folders,
    isat,
    kaggle,
    label_studio,
    labelme,
    lists,
    nnunet,
    regions,
    sound_parts,
    supervisely,
    via,
    yolo,
    yolo_labels,
)
from fastai_ext.data.formats.annotated import EARLY, Annotations
from fastai_ext.data.formats.image_finder import ImageFinder
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.listing import is_prediction, list_files, list_unreadable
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

ENDINGS = (".json", ".xml", ".yaml", ".yml", ".csv", ".tsv", ".txt")
_DEPTH = 3  # files in deeper folders add no format to those that are found above them
_TEXTS = "YOLO text"  # the format that is looked for only where there is no other
_SAMPLE = 2**15  # bytes, from each end of a file


class Format(NamedTuple):
    """How to tell an annotation format's files by a sample of their text, and how to read them."""

    knows: Callable[[Path, str], bool]
    read: Callable[[Sequence[Path], Annotations], Layout]
    names_splits: bool = False  # whether a file's own name may say which split it holds
    is_new: bool = False  # since 0.2


FORMATS = {
    "LabelMe": Format(labelme.knows, labelme.read),
    "converted LabelMe": Format(labelme.knows_converted, labelme.read_converted),
    "COCO": Format(coco.knows, coco.read, names_splits=True),
    "Label Studio": Format(label_studio.knows, label_studio.read, names_splits=True),
    "CVAT": Format(cvat.knows, cvat.read, names_splits=True),
    "YOLO": Format(yolo.knows, yolo.read),
    "Kaggle": Format(kaggle.knows, kaggle.read, names_splits=True),
    "VIA": Format(via.knows, via.read, names_splits=True, is_new=True),
    "Supervisely": Format(supervisely.knows, supervisely.read, is_new=True),
    "ISAT": Format(isat.knows, isat.read, is_new=True),
    _TEXTS: Format(yolo_labels.knows, yolo_labels.read, is_new=True),
}
READERS: dict[str, Callable[[Source, Path, DataOptions], Layout]] = {  # of mask files
    "folders": folders.read,
    "a folder for each image": folders.read_per_image,
    "lists": lists.read,
    "nnU-Net": nnunet.read,
    "regions": regions.read,
    "folders with sound parts": sound_parts.read,
}


def read_source(source: Source, path: Path, options: DataOptions) -> Layout:
    """Find the pairs as a source says, among the files that `path` has by now.

    Raises:
        DataError: The data is no longer arranged so.
    """
    layout = None
    if (kind := source.reader.removesuffix(EARLY)) in FORMATS:
        found = annotation_files(path, options, kind=kind, is_early=kind != source.reader)
        if kind in found.by_format:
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


def annotation_files(
    root: Path, options: DataOptions, *, kind: str | None = None, is_early: bool = False
) -> AnnotationFiles:
    """Sort the annotation files that `masks` allows by their format. `root` may be one of them.

    Beside annotations that didn't begin as predictions, uncorrected ones count only if `masks`
    chooses them. A run names the `kind` that it reads, whose files are then found at any depth.
    """
    formats, predicted, masks = dict[Path, str](), list[Path](), options.masks
    kinds = [name for name, known in FORMATS.items() if not (is_early and known.is_new)]

    def look_at(paths: Iterable[Path], kinds: Sequence[str]) -> None:
        for path in paths if kinds else ():
            sample = _sample(path)
            own = next((name for name in kinds if FORMATS[name].knows(path, sample)), None)
            if own and not checksum_path(path).exists():  # a table of predicted areas has one
                formats[path] = own
                predicted.extend([path] * has_signature(sample.encode()))

    files = [root] if root.is_file() else sorted(list_files(root, ENDINGS, predictions=True))
    texts, near, deep = list[Path](), list[Path](), list[Path]()
    for path in files:
        name = path.relative_to(root)
        if path == root or not masks or any(part.match(masks) for part in (name, *name.parents)):
            is_text = path.suffix.lower() == ".txt" and path.name != labelme.NAMES_FILE
            (texts if is_text else near if len(name.parts) <= _DEPTH + 1 else deep).append(path)
    look_at(near, kinds)
    if not is_early:
        # A second YAML file would only be a rival of the first.
        wanted = [name for name in kinds if name in {kind, *formats.values()}]
        look_at(deep, [it for it in wanted if it != "YOLO" or not formats] if wanted else kinds)
        look_at(texts if root.is_dir() and (kind == _TEXTS or not formats) else (), [_TEXTS])
    uncorrected, by_format = list(filter(is_uncorrected, predicted)), defaultdict(list)
    if leaves_out := len(formats) > len(predicted) and not masks:
        for path in uncorrected:
            del formats[path]
    for path, name_of_format in formats.items():
        by_format[name_of_format].append(path)
    return AnnotationFiles(by_format, uncorrected, leaves_out)


def read_annotations(
    source: Source, path: Path, found: AnnotationFiles, options: DataOptions
) -> Layout:
    """Read the files of the source's format."""
    kind, finder = (
        source.reader.removesuffix(EARLY),
        ImageFinder(source.folder_at(path), options.images, source.lists),
    )
    annotations = Annotations(source, finder, options.skip_unpaired)
    layout = FORMATS[kind].read(found.by_format[kind], annotations)
    if (count := len(found.uncorrected)) and found.leaves_out:
        layout.warnings.append(
            f"{count} uncorrected prediction(s) are left out: {some(found.uncorrected, 3)}. To "
            'train on them too, choose the files with masks=, as in masks="*.json".'
        )
        layout.files += found.uncorrected
    elif count:
        layout.notes.append(f"{count} file(s) are predictions that nobody corrected.")
    return layout


def is_uncorrected(path: Path) -> bool:
    """Return whether an annotation file is just as `predict` wrote it."""
    return is_prediction(path) and is_untouched(path.read_bytes())


def _sample(path: Path) -> str:
    """Return the ASCII in a file's start and end, which is enough to tell its format."""
    with reading(path), path.open("rb") as file:
        start = file.read(_SAMPLE)
        file.seek(max(len(start), file.seek(0, os.SEEK_END) - _SAMPLE))
        return (start + file.read()).replace(b"\0", b"").decode("ascii", "ignore").lstrip()
