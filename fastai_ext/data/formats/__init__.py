"""Find a data set's images, masks and splits. Each way to arrange them has a reader."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fastai_ext.base.files import PathLike
from fastai_ext.data.formats import (
    ade20k,
    annotation_files,
    camvid,
    cityscapes,
    folder_per_image,
    folders,
    lists,
    nnunet,
    oxford_pets,
    voc,
)
from fastai_ext.data.formats.layout import Layout, Search, subfolders
from fastai_ext.data.manifest import DataOptions
from fastai_ext.data.unreadable import naming_unreadable
from fastai_ext.errors import DataError, Fault

__all__ = ["READERS", "find_layout"]

# The first reader that returns a layout wins, so the particular comes before the general.
# The last one takes any folder, or raises the error that says what was expected.
READERS: list[Callable[[Search], Layout | None]] = [
    voc.read,
    ade20k.read,
    cityscapes.read,
    camvid.read,
    oxford_pets.read,
    nnunet.read,
    lists.read,
    folder_per_image.read,
    folders.read,
]


def discover(root: PathLike, options: DataOptions, begun: list[str] | None = None) -> Layout:
    """Guess how the data set in a folder, a list or an annotation file is arranged."""
    if not os.path.exists(path := Path(root).expanduser()):
        raise DataError([Fault(str(path), "doesn't exist", "Check the path.")])
    search = Search(
        path,
        options.mask_suffix,
        options.images,
        options.masks,
        options.classes,
        options.threshold,
        options.skip_unpaired,
        begun,
    )
    with naming_unreadable(path):
        folder, layout = find_layout(search)
    return replace(layout, root=folder, search=search)


def find_layout(search: Search) -> tuple[Path, Layout]:
    """Return the root folder and the layout of the data set in a folder, a list or annotations.

    Mask files come first, so annotation files that lie beside them change nothing. Only masks
    that were predicted give way, to their corrected polygons.
    """
    if search.root.is_file() or annotation_files.are_chosen(search):
        return annotation_files.read(search) or _find_masks(search)
    try:
        root, layout = _find_masks(search)
    except DataError:
        if annotated := annotation_files.read(search):
            return annotated
        raise
    if annotation_files.has_mask_files(layout) and not annotation_files.has_corrected_polygons(
        layout
    ):
        return root, layout
    return annotation_files.read(search) or (root, layout)


def _find_masks(search: Search) -> tuple[Path, Layout]:
    if (path := search.root).is_file():
        if search.images is not None or search.masks is not None:
            remedy = "Pass the data set's folder, or leave those options out."
            raise DataError(
                [Fault(str(path), "is a file, so images= and masks= can't apply", remedy)]
            )
        return path.parent, lists.read_file(path)
    try:
        return path, next(filter(None, (read(search) for read in READERS)))
    except DataError:
        inner = list(subfolders(path).values())
        if len(inner) != 1 or not subfolders(inner[0]):
            raise
    return _find_masks(replace(search, root=inner[0]))  # an archive's own, such as VOCdevkit
