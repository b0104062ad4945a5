"""Guess how a data set is arranged: as a public set, in lists, in folders or as annotations."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fastai_ext.data.discover.annotations import find_annotations
from fastai_ext.data.discover.folders import NothingFound, any_folders
from fastai_ext.data.discover.left_over import check_left_over, unknown_annotations
from fastai_ext.data.discover.lists import named_list, usual_lists
from fastai_ext.data.discover.public_sets import PUBLIC_SETS, mapillary
from fastai_ext.data.discover.regions import by_region, inspection_set
from fastai_ext.data.discover.several_masks import folder_per_image
from fastai_ext.data.discover.unused import (
    notes_on,
    unused_files,
    used_files,
)
from fastai_ext.data.drafts import RECORD_NAME
from fastai_ext.data.formats import sound_parts
from fastai_ext.data.formats.labelme import is_converted
from fastai_ext.data.formats.layout import TRAINING, Layout, other_splits, subfolders
from fastai_ext.data.formats.readers import (
    ENDINGS,
    is_uncorrected,
)
from fastai_ext.data.listing import (
    is_prediction,
    list_unreadable,
    unreadable_ending,
    unreadable_faults,
)
from fastai_ext.data.manifest import DataOptions, Source, name_within
from fastai_ext.errors import DataError, Fault

__all__ = ["GUESSES", "discover", "find_annotations", "unreadable_halves"]

_Guess = Callable[[Path, DataOptions], Layout | None]
# The first that returns a layout wins, so the particular comes before the general.
# The last one takes any folder, or raises the error that says what was expected.
GUESSES: list[_Guess] = [*PUBLIC_SETS, usual_lists, folder_per_image, inspection_set, any_folders]
_SINCE_0_2 = (mapillary, inspection_set)
_MASK_WORD = re.compile("(?i)mask|label|seg|gt|truth|ann|target")


def discover(
    path: Path, options: DataOptions, guesses: Sequence[_Guess] = (), *, is_early: bool = False
) -> Layout:
    """Find the pairs in a folder, a list or an annotation file, and the source that gives them.

    Args:
        path: The data set.
        options: What the user has said about it.
        guesses: The layouts of mask files to try, if not `GUESSES`.
        is_early: Read it as release 0.1 or 0.2 did, for a run that one of them began.

    Raises:
        DataError: There are none, or the files could be read in several ways.
    """
    unreadable = list_unreadable(path)
    guesses = guesses or [guess for guess in GUESSES if not (is_early and guess in _SINCE_0_2)]
    try:
        layout = _find(path, options, guesses, is_early)
    except DataError as error:
        unknown = unknown_annotations(path) if isinstance(error, NothingFound) else []
        if error.faults and (unreadable or unknown):  # they may be the cause
            raise DataError([*unreadable_faults(unreadable), *unknown, *error.faults]) from None
        raise
    layout.unreadable = unreadable
    if path.is_dir():
        unused = unused_files(path, used_files(layout, options))
        if not is_early:
            check_left_over(layout, options, unused)
        layout.notes += notes_on(path, unused)
        layout.source = _for_later_files(layout, options, name_within(path, layout.root))
    return layout


def _find(path: Path, options: DataOptions, guesses: Sequence[_Guess], is_early: bool) -> Layout:
    """Mask files come first, unless they are predictions whose polygons have been corrected."""
    annotations = partial(find_annotations, path, options, is_early=is_early)
    if path.is_file():
        return annotations() or named_list(path, options)
    if (options.masks or "").lower().endswith(ENDINGS):
        return annotations() or _find_masks(path, options, guesses)
    try:
        layout = _find_masks(path, options, guesses)
    except NothingFound:
        if found := annotations() or (None if is_early else by_region(path, options)):
            return found
        raise
    except DataError as doubt:
        try:
            if annotated := annotations():
                return annotated
        except DataError as error:  # such as boxes, beside the folders of masks that are in doubt
            questions = [fault for fault in doubt.faults if os.path.isdir(fault.file)]
            raise DataError([*questions, *error.faults]) from None
        raise
    masks = {pair.image: pair.mask for pair in layout.pairs if isinstance(pair.mask, Path)}
    if not _are_masks(layout, masks) or _are_corrected(masks.values()):
        layout = annotations() or layout
    if is_early or layout.source.reader != "folders" or layout.source.layers or layout.table:
        return layout
    if not layout.pairs:
        return by_region(path, options) or layout
    if sound_parts.among(layout) and not options.skip_unpaired:
        layout.source = replace(layout.source, reader="folders with sound parts")
        sound_parts.add(layout, options)
    return layout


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


def _are_corrected(masks: Collection[Path]) -> bool:
    """Return whether masks were predicted with drafts, LabelMe's or COCO's, that have changed."""
    folders = {folder for own in {mask.parent for mask in masks} for folder in (own, *own.parents)}
    drafts = (folder for folder in folders if os.path.isfile(folder / RECORD_NAME))
    return any(map(_has_corrected_polygons, masks)) or (
        not all(is_uncorrected(file) for folder in drafts for file in folder.glob("*.json"))
        and any(map(is_prediction, masks))
    )


def _has_corrected_polygons(mask: Path) -> bool:
    file = f"{os.path.splitext(mask)[0]}.json"
    return os.path.isfile(file) and is_prediction(mask) and not is_uncorrected(Path(file))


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
