"""Pascal VOC, as it is published."""

from fastai_ext.data.labels.classes import ClassTable
from fastai_ext.data.pairing import pair_files
from fastai_ext.data.sources.layout import Layout, Search, subfolders
from fastai_ext.data.sources.split_lists import split_by_lists

__all__ = ["read"]

_NAMES = """background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog
horse motorbike person pottedplant sheep sofa train tvmonitor"""


def read(search: Search) -> Layout | None:
    """Read JPEGImages with SegmentationClass, split by the lists in ImageSets."""
    folders = subfolders(search.root)
    if not {"jpegimages", "segmentationclass"} <= folders.keys():
        return None
    images, masks = folders["jpegimages"], folders["segmentationclass"]
    pairing = pair_files(images, masks, mask_suffix=search.mask_suffix)
    lists = search.root / "ImageSets" / "Segmentation"
    splits = split_by_lists(
        pairing, {split: lists / f"{split}.txt" for split in ("train", "val", "test")}
    )
    table = ClassTable.from_names(_NAMES.split(), "Pascal VOC's classes", void=[255])
    return Layout("Pascal VOC", splits, table, lone_images_are_normal=True)
