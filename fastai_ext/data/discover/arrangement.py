"""Guess how a data set is arranged: as a public set, in lists, in folders or as annotations."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from fastai_ext.data.discover.folders import any_folders
from fastai_ext.data.discover.lists import named_list, usual_lists
from fastai_ext.data.discover.public_sets import PUBLIC_SETS
from fastai_ext.data.discover.several_masks import folder_per_image
from fastai_ext.data.formats.labelme import is_converted
from fastai_ext.data.formats.layout import TRAINING, Layout, other_splits, subfolders
from fastai_ext.data.formats.readers import (
    ENDINGS,
    annotation_files,
    is_uncorrected,
    read_annotations,
)
from fastai_ext.data.listing import (
    is_prediction,
    list_files,
    list_images,
    list_unreadable,
    unreadable_ending,
    unreadable_faults,
)
from fastai_ext.data.manifest import DataOptions, Source, name_within
from fastai_ext.errors import DataError, Fault, some
from fastai_ext.imaging.decoding import IMAGE_SUFFIXES

__all__ = ["GUESSES", "discover", "find_annotations", "unreadable_halves"]

_Guess = Callable[[Path, DataOptions], Layout | None]
# The first that returns a layout wins, so the particular comes before the general.
# The last one takes any folder, or raises the error that says what was expected.
GUESSES: list[_Guess] = [*PUBLIC_SETS, usual_lists, folder_per_image, any_folders]
_MASK_WORD = re.compile("(?i)mask|label|seg|gt|truth|ann|target")


def discover(path: Path, options: DataOptions, guesses: Sequence[_Guess] = ()) -> Layout:
    """Find the pairs in a folder, a list or an annotation file, and the source that gives them.

    Raises:
        DataError: There are none, or the files could be read in several ways.
    """
    unreadable = list_unreadable(path)
    try:
        layout = _find(path, options, guesses or GUESSES)
    except DataError as error:
        if error.faults and unreadable:  # they may be the cause
            raise DataError([*unreadable_faults(unreadable), *error.faults]) from None
        raise
    layout.unreadable = unreadable
    if path.is_dir():
        layout.warnings += _unused_folders(layout, options)
        layout.source = _for_later_files(layout, options, name_within(path, layout.root))
    return layout


def _find(path: Path, options: DataOptions, guesses: Sequence[_Guess]) -> Layout:
    """Mask files come first, unless they are predictions whose polygons have been corrected."""
    if path.is_file():
        return find_annotations(path, options) or named_list(path, options)
    if (options.masks or "").lower().endswith(ENDINGS):
        return find_annotations(path, options) or _find_masks(path, options, guesses)
    try:
        layout = _find_masks(path, options, guesses)
    except DataError:
        if annotated := find_annotations(path, options):
            return annotated
        raise
    masks = {pair.image: pair.mask for pair in layout.pairs if isinstance(pair.mask, Path)}
    if _are_masks(layout, masks) and not any(map(_has_corrected_polygons, masks.values())):
        return layout
    return find_annotations(path, options) or layout


def _find_masks(root: Path, options: DataOptions, guesses: Sequence[_Guess]) -> Layout:
    try:
        return next(filter(None, (guess(root, options) for guess in guesses)))
    except DataError:
        inner = list(subfolders(root).values())
        if len(inner) != 1 or not subfolders(inner[0]):
            raise
    return _find_masks(inner[0], options, guesses)  # an archive's own folder, such as VOCdevkit


def _are_masks(layout: Layout, masks: dict[Path, Path]) -> bool:
    """Return whether a layout's pairs are more than photos whose names happen to be alike."""
    if any(map(is_converted, masks.values())):
        return False
    for image, mask in masks.items():
        added = "/".join(part for part in mask.parts if part not in image.parts)
        if _MASK_WORD.search(added.replace(image.stem, "")):
            return True
    jpegs = {mask for mask in masks.values() if mask.suffix.lower() in (".jpg", ".jpeg")}
    twins = sum(mask.name == image.name and mask in jpegs for image, mask in masks.items())
    lone = sum(len(split.lone_images) for split in layout.splits.values())
    return len(layout.pairs) - twins > lone or any(
        mask not in jpegs and (mask.parent, mask.suffix) != (image.parent, image.suffix)
        for image, mask in masks.items()
    )


def _has_corrected_polygons(mask: Path) -> bool:
    file = f"{os.path.splitext(mask)[0]}.json"
    return os.path.isfile(file) and is_prediction(mask) and not is_uncorrected(Path(file))


def find_annotations(path: Path, options: DataOptions) -> Layout | None:
    """Read the annotation files, if there are any, or raise if they are of several formats."""
    found = annotation_files(path, options)
    formats = found.by_format
    if "LabelMe" in formats:  # the folders were made from these files
        formats.pop("converted LabelMe", None)
    if len(formats) > 1:
        finding = f"has annotations as {some(f'{name} ({formats[name][0]})' for name in formats)}"
        remedy = 'Pass one file as the data set, or choose some with masks=, as in masks="*.json".'
        raise DataError([Fault(str(path), finding, remedy)])
    for name in formats:
        is_apart = path.is_file() and name != "YOLO" and _is_apart(path.parent, options.images)
        source = Source(reader=name, name=name, is_apart=is_apart)
        return read_annotations(source, path, found, options)
    return None


def _is_apart(folder: Path, images: str | None) -> bool:
    """Return whether a folder is `annotations` or the like, so that the images lie beside it."""
    is_named_so = re.search("(?i)ann|label|json|xml|csv|coco|export", folder.absolute().name)
    return bool(is_named_so) and not ((folder / images).is_dir() if images else list_images(folder))


def _unused_folders(layout: Layout, options: DataOptions) -> list[str]:
    """Before pairs are held out, warn of any folder that may be meant for validation."""
    paired = {name for name, split in layout.splits.items() if split.pairs}
    holds_out = paired & {"train", "val"} == {"train"} and options.val_share and not options.fold
    is_plain = not layout.table and all(isinstance(pair.mask, Path) for pair in layout.pairs)
    if not (holds_out and is_plain) or options.images or options.masks or layout.warnings:
        return []  # other folders are to be expected, or have been named already
    files = [*layout.lone_files, *(file for pair in layout.pairs for file in pair.files)]
    folders = {file.parent for file in list_files(layout.root, IMAGE_SUFFIXES)}
    unused = sorted(folders - {file.parent for file in files} - {layout.root})
    return [f"The images in {some(unused)} are in no split. Is one of them val?"] if unused else []


def _for_later_files(layout: Layout, options: DataOptions, folder: str) -> Source:
    """Let the source take new splits, unless one that is there now has been passed over."""
    source = layout.source
    names = {*source.lists, *(name for both in source.splits.values() for name in both if name)}
    others = {path for name in names for path in other_splits(layout.root, name).values()}
    takes_new = others <= names and not TRAINING.match(f"{options.images} {options.masks}")
    # Where a split has no pair yet, its masks are looked for as those of a new one are.
    splits = {
        name: both
        for name, both in source.splits.items()
        if name == "train" or layout.splits[name].pairs
    }
    return replace(source, folder=folder, splits=splits, takes_new_splits=takes_new)


def unreadable_halves(layout: Layout) -> list[Fault]:
    """Return the faults of the DICOM, NIfTI and HEIC files that would complete a pair."""
    stems = {path.stem for path in layout.lone_files} if layout.unreadable else set()
    prefixes = {
        stem[:end] for stem in stems for end in range(len(stem) + 1) if not stem[end:][:1].isalnum()
    }
    names = {path: path.name[: -len(unreadable_ending(path.name))] for path in layout.unreadable}
    return unreadable_faults(path for path, name in names.items() if name in prefixes)
