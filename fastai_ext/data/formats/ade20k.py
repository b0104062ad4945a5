"""ADE20K's scene parsing set, as it is published."""

from fastai_ext.data.discover.labels.classes import ClassTable
from fastai_ext.data.discover.pairing import list_images
from fastai_ext.data.formats.folders import pair_folders
from fastai_ext.data.formats.layout import Layout, Search, subfolders

__all__ = ["read"]


def read(search: Search) -> Layout | None:
    """Read images with annotations, if the files are named ADE_*."""
    folders = subfolders(search.root)
    if not {"images", "annotations"} <= folders.keys() or search.names_other_folders(
        "images", "annotations"
    ):
        return None
    if not any(path.name.startswith("ADE_") for path in list_images(folders["annotations"])[:1]):
        return None
    # The names come from objectInfo150.txt, where the set has it.
    names = {value: f"class {value}" for value in range(1, 151)}
    table = ClassTable.from_ids(names, "ADE20K's classes", void=[0])
    return Layout("ADE20K", pair_folders(search), table)
