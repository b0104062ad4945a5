"""CamVid with 11 classes, as SegNet's authors publish it."""

from fastai_ext.data.discover.labels.classes import ClassTable
from fastai_ext.data.formats.folders import pair_folders
from fastai_ext.data.formats.layout import Layout, Search, split_name, subfolders

__all__ = ["read"]

_NAMES = "sky building pole road pavement tree sign fence car pedestrian bicyclist"


def read(search: Search) -> Layout | None:
    """Read train with trainannot, and so on for each split."""
    if search.names_other_folders("", "annot"):
        return None
    mask_folders = [name for name in subfolders(search.root) if name.endswith("annot")]
    if not any(split_name(name.removesuffix("annot")) for name in mask_folders):
        return None
    table = ClassTable.from_names(_NAMES.split(), "CamVid's 11 classes", void=[11])
    return Layout("CamVid", pair_folders(search), table)
