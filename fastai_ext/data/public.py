"""The native layouts and label conventions of public data sets."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fastai_ext.data.classes import ClassTable
from fastai_ext.data.layouts import Layout, children, folder_layout, split_name
from fastai_ext.data.lists import split_by_lists
from fastai_ext.data.pairing import list_images, pair_files

__all__ = ["public_layout"]

_VOC = """background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse
motorbike person pottedplant sheep sofa train tvmonitor"""
_CAMVID = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
_CITYSCAPES = {  # the 19 training classes, by their labelIds
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole",
    19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky",
    24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle",
    33: "bicycle",
}  # fmt: skip


def _table(names: dict[int, str], void: list[int], source: str) -> ClassTable:
    ids = dict.fromkeys(void) | {value: index for index, value in enumerate(names)}
    return ClassTable(list(names.values()), ids, source=source)


def _voc(root: Path, mask_suffix: str | None) -> Layout | None:
    folders = children(root)
    if not {"jpegimages", "segmentationclass"} <= folders.keys():
        return None
    pairing = pair_files(
        folders["jpegimages"], folders["segmentationclass"], mask_suffix=mask_suffix
    )
    lists = {
        it: root / "ImageSets" / "Segmentation" / f"{it}.txt" for it in ("train", "val", "test")
    }
    table = _table(dict(enumerate(_VOC.split())), [255], "Pascal VOC's classes")
    return Layout("Pascal VOC", split_by_lists(pairing, lists), table, lone_images_are_normal=True)


def _ade20k(root: Path, mask_suffix: str | None) -> Layout | None:
    folders = children(root)
    if not {"images", "annotations"} <= folders.keys():
        return None
    if not any(path.name.startswith("ADE_") for path in list_images(folders["annotations"])[:1]):
        return None
    layout = folder_layout(root, mask_suffix)
    # The names come from objectInfo150.txt, where the set has it.
    table = _table({value: f"class {value}" for value in range(1, 151)}, [0], "ADE20K's classes")
    return replace(layout, name="ADE20K", table=table)


def _cityscapes(root: Path, mask_suffix: str | None) -> Layout | None:
    folders = children(root)
    if not {"leftimg8bit", "gtfine"} <= folders.keys():
        return None
    images, masks = folders["leftimg8bit"], folders["gtfine"]
    if mask_suffix is None:
        has_ids = any(path.stem.endswith("_labelIds") for path in list_images(masks))
        mask_suffix = "_gtFine_labelIds" if has_ids else "_gtFine_labelTrainIds"
    table = _table(_CITYSCAPES, [*range(34), 255], "Cityscapes' labelIds")
    if "TrainIds" in mask_suffix:
        table = _table(dict(enumerate(_CITYSCAPES.values())), [255], "Cityscapes' trainIds")
    # The test split's masks are placeholders, with no training class in them.
    subfolders: list[tuple[str, str]] = [
        (name, name) for name in ("train", "val") if name in children(images)
    ]
    splits = {
        split: pair_files(
            images / it, masks / it, mask_suffix=mask_suffix, image_suffix="_leftImg8bit"
        )
        for split, it in subfolders or [("train", ".")]
    }
    return Layout("Cityscapes", splits, table)


def _camvid(root: Path, mask_suffix: str | None) -> Layout | None:
    if not any(
        split_name(it.removesuffix("annot")) for it in children(root) if it.endswith("annot")
    ):
        return None
    table = _table(dict(enumerate(_CAMVID.split())), [11], "CamVid's 11 classes")
    return replace(folder_layout(root, mask_suffix), name="CamVid", table=table)


def _oxford_pets(root: Path, mask_suffix: str | None) -> Layout | None:
    notes = root / "annotations"
    if not ((notes / "trimaps").is_dir() and (root / "images").is_dir()):
        return None
    pairing = pair_files(root / "images", notes / "trimaps", mask_suffix=mask_suffix)
    splits = split_by_lists(pairing, {"train": notes / "trainval.txt", "test": notes / "test.txt"})
    table = _table({1: "pet", 2: "background", 3: "border"}, [], "Oxford Pets' trimaps")
    return Layout("Oxford Pets", splits, table)


_READERS: list[Callable[[Path, str | None], Layout | None]] = [
    _voc,
    _ade20k,
    _cityscapes,
    _camvid,
    _oxford_pets,
]


def public_layout(root: Path, mask_suffix: str | None) -> Layout | None:
    """Return the layout of the public data set that `root` holds, if it is one."""
    return next(filter(None, (read(root, mask_suffix) for read in _READERS)), None)
