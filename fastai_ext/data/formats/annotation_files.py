"""Find a data set's annotation files, and hand them to their format's reader."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fastai_ext.data.discover.pairing import is_hidden, list_images
from fastai_ext.data.formats import coco, cvat, kaggle, label_studio, labelme, labelme_folders, yolo
from fastai_ext.data.formats.image_finder import ImageFinder
from fastai_ext.data.formats.layout import Layout, Search
from fastai_ext.data.listing import is_prediction
from fastai_ext.data.predicted import checksum_path, has_signature, is_untouched
from fastai_ext.data.rasterize.index import reading
from fastai_ext.errors import DataError, Fault, some

__all__ = ["FORMATS", "are_chosen", "has_corrected_polygons", "has_mask_files", "read"]

_ENDINGS = (".json", ".xml", ".yaml", ".yml", ".csv", ".tsv", labelme_folders.NAMES_FILE)
_MASK_WORD = re.compile("(?i)mask|label|seg|gt|truth|ann|target")
_DEPTH = 3  # of the folders that are searched for annotation files
_SAMPLE = 2**15  # bytes, from each end of a file


class Format(NamedTuple):
    """How to tell a format's files by their text, and how to read them."""

    knows: Callable[[Path, str], bool]
    read: Callable[[Sequence[Path], ImageFinder], Layout]


FORMATS = {
    "LabelMe": Format(labelme.knows, labelme.read),
    "converted LabelMe": Format(labelme_folders.knows, labelme_folders.read),
    "COCO": Format(coco.knows, coco.read),
    "Label Studio": Format(label_studio.knows, label_studio.read),
    "CVAT": Format(cvat.knows, cvat.read),
    "YOLO": Format(yolo.knows, yolo.read),
    "Kaggle": Format(kaggle.knows, kaggle.read),
}


def are_chosen(search: Search) -> bool:
    """Return whether `masks` names annotation files, and not a folder."""
    return (search.masks or "").lower().endswith(_ENDINGS)


def has_mask_files(layout: Layout) -> bool:
    """Return whether a layout's pairs are more than photos whose names happen to be alike."""
    pairs = [pair for split in layout.splits.values() for pair in split.pairs]
    masks = {pair.image: pair.mask for pair in pairs if isinstance(pair.mask, Path)}
    if any(map(labelme_folders.is_converted, masks.values())):
        return False
    if any(_MASK_WORD.search(_own_part(mask, image)) for image, mask in masks.items()):
        return True
    twins = sum(mask.name == image.name and _is_jpeg(mask) for image, mask in masks.items())
    lone = sum(len(split.lone_images) for split in layout.splits.values())
    return len(pairs) - twins > lone or any(
        not _is_jpeg(mask) and (mask.parent, mask.suffix) != (image.parent, image.suffix)
        for image, mask in masks.items()
    )


def has_corrected_polygons(layout: Layout) -> bool:
    """Return whether a layout's masks are predictions, whose polygons have been edited since."""
    masks = (pair.mask for split in layout.splits.values() for pair in split.pairs)
    beside = (
        (mask, f"{os.path.splitext(mask)[0]}.json") for mask in masks if isinstance(mask, Path)
    )
    return any(
        os.path.isfile(file) and is_prediction(mask) and not _is_untouched(Path(file))
        for mask, file in beside
    )


def _is_untouched(path: Path) -> bool:
    return is_prediction(path) and is_untouched(path.read_bytes())


def _own_part(mask: Path, image: Path) -> str:
    """Return what a mask's path has that its image's lacks."""
    return "/".join(part for part in mask.parts if part not in image.parts).replace(image.stem, "")


def _is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg")


def read(search: Search) -> tuple[Path, Layout] | None:
    """Return the root and the layout of the annotation files, or None if there are none.

    Raises:
        DataError: The files are damaged, or are of several formats.
    """
    root, (found, untouched, left_out) = search.root, _files_by_format(search)
    if "LabelMe" in found:  # the folders were made from these files
        found.pop("converted LabelMe", None)
    if len(found) > 1:
        finding = f"has annotations as {some(f'{name} ({own[0]})' for name, own in found.items())}"
        remedy = 'Pass one file as the data set, or choose some with masks=, as in masks="*.json".'
        raise DataError([Fault(str(root), finding, remedy)])
    for name, files in found.items():
        if root.is_file():
            root = root.parent if name == "YOLO" else _root_above(root, search.images)
        layout = FORMATS[name].read(files, ImageFinder(root, search.images))
        if left_out:
            layout.doubts.append(
                f"{len(left_out)} uncorrected prediction(s) are left out: {some(left_out, 3)}. To "
                'train on them too, choose the files with masks=, as in masks="*.json".'
            )
        elif untouched:
            layout.notes.append(f"{len(untouched)} file(s) are predictions that nobody corrected.")
        return root, layout
    return None


def _files_by_format(search: Search) -> tuple[dict[str, list[Path]], list[Path], list[Path]]:
    """Return each format's files, the uncorrected predictions, and those of them that are left out.

    Beside annotations that didn't begin as predictions, they count only if `masks` chooses them.
    """
    root, formats, predicted = search.root, {}, []
    for path in [root] if root.is_file() else _candidates(root, _DEPTH):
        if path == root or _is_chosen(path.relative_to(root), search.masks):
            sample = _sample(path)
            name = next((name for name, own in FORMATS.items() if own.knows(path, sample)), None)
            if name and not checksum_path(path).exists():  # a table of predicted areas has one
                formats[path] = name
                predicted += [path] * has_signature(sample.encode())
    untouched = list(filter(_is_untouched, predicted))
    left_out = untouched if len(formats) > len(predicted) and not search.masks else []
    found = defaultdict(list)
    for path in left_out:
        del formats[path]
    for path, name in formats.items():
        found[name].append(path)
    return found, untouched, left_out


def _root_above(file: Path, images: str | None) -> Path:
    """Return a file's folder, or the one above where it is `annotations` or the like."""
    folder = file.parent
    has_images = (folder / images).is_dir() if images else bool(list_images(folder))
    is_apart = re.search("(?i)ann|label|json|xml|csv|coco|export", folder.absolute().name)
    return Path(os.path.normpath(folder / "..")) if is_apart and not has_images else folder


def _candidates(folder: Path, depth: int) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_hidden(entry.name)]
    for entry in sorted(visible, key=lambda entry: entry.name):
        if entry.is_file() and entry.name.lower().endswith(_ENDINGS):
            yield folder / entry.name
        elif depth and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):  # not lost+found
            yield from _candidates(folder / entry.name, depth - 1)


def _is_chosen(path: Path, masks: str | None) -> bool:
    """Return whether `masks` matches a file, or one of its folders."""
    return not masks or any(own.match(masks) for own in (path, *path.parents))


def _sample(path: Path) -> str:
    """Return the ASCII in a file's start and end, which is enough to tell its format."""
    with reading(path), path.open("rb") as file:
        start = file.read(_SAMPLE)
        file.seek(max(len(start), file.seek(0, os.SEEK_END) - _SAMPLE))
        return (start + file.read()).replace(b"\0", b"").decode("ascii", "ignore").lstrip()
