"""Pascal VOC, as it is published and as labelling tools export it."""

from fastai_ext.data.discover.labels.classes import ClassTable
from fastai_ext.data.discover.pairing import pair_files
from fastai_ext.data.formats.layout import Layout, Search, subfolders
from fastai_ext.data.formats.split_lists import split_by_lists
from fastai_ext.data.listing import list_files
from fastai_ext.imaging.decoding import IMAGE_SUFFIXES

__all__ = ["read"]

_NAMES = """background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog
horse motorbike person pottedplant sheep sofa train tvmonitor"""


def read(search: Search) -> Layout | None:
    """Read JPEGImages with SegmentationClass, split by the lists in ImageSets."""
    folders = subfolders(search.root)
    # LabelMe's older export keeps arrays in SegmentationClass, and the same as images beside it.
    usual = "segmentationclasspng" if "segmentationclasspng" in folders else "segmentationclass"
    if "segmentationclass" in folders and list_files(folders["segmentationclass"], IMAGE_SUFFIXES):
        usual = "segmentationclass"
    names = ((search.images or "jpegimages").lower(), (search.masks or usual).lower())
    if not {"jpegimages", usual, *names} <= folders.keys():
        return None
    images, masks = folders[names[0]], folders[names[1]]
    pairing = pair_files(images, masks, mask_suffix=search.mask_suffix)
    lists = search.root / "ImageSets" / "Segmentation"
    splits = split_by_lists(
        pairing, {split: lists / f"{split}.txt" for split in ("train", "val", "test")}
    )
    table = ClassTable.from_names(_NAMES.split(), "Pascal VOC's classes", void=[255])
    has_classes = names[1].startswith("segmentationclass")
    return Layout("Pascal VOC", splits, table if has_classes else None, lone_images_are_normal=True)
