"""The Oxford-IIIT Pet set, as it is published."""

from fastai_ext.data.discover.labels.classes import ClassTable
from fastai_ext.data.discover.pairing import pair_files
from fastai_ext.data.formats.layout import Layout, Search
from fastai_ext.data.formats.split_lists import split_by_lists

__all__ = ["read"]


def read(search: Search) -> Layout | None:
    """Read images with annotations/trimaps, split by trainval.txt and test.txt."""
    images, annotations = search.root / "images", search.root / "annotations"
    if not ((annotations / "trimaps").is_dir() and images.is_dir()):
        return None
    if search.names_other_folders("images", "annotations/trimaps"):
        return None
    pairing = pair_files(images, annotations / "trimaps", mask_suffix=search.mask_suffix)
    lists = {"train": annotations / "trainval.txt", "test": annotations / "test.txt"}
    table = ClassTable.from_ids({1: "pet", 2: "background", 3: "border"}, "Oxford Pets' trimaps")
    return Layout("Oxford Pets", split_by_lists(pairing, lists), table)
