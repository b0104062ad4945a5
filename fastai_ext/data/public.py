"""The native layouts and label conventions of public data sets."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fastai_ext.data.classes import ClassTable
from fastai_ext.data.layouts import Layout, children, folder_layout, split_name
from fastai_ext.data.pairing import Pairing, list_images, pair_files
from fastai_ext.data.text import read_lines
from fastai_ext.errors import Fault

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


def _by_lists(everything: Pairing, lists: dict[str, Path]) -> dict[str, Pairing]:
    """Deal pairs into splits by lists of their names. With no list, all are for training."""
    pairs, splits = {pair.name: pair for pair in everything.pairs}, {}
    for split, path in lists.items():
        if path.is_file():
            names = [line.split()[0] for _, line in read_lines(path)]
            splits[split] = Pairing([pairs[name] for name in names if name in pairs])
            if split != "test":  # VOC keeps its test masks to itself
                remedy = "Restore the files, or take the name off the list."
                absent = [name for name in names if name not in pairs]
                splits[split].faults += [
                    Fault(str(path), f"lists {it}, which has no pair", remedy) for it in absent
                ]
    if "train" not in splits:
        return {"train": everything}
    splits["train"].faults += everything.faults
    return splits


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
    return Layout("Pascal VOC", _by_lists(pairing, lists), table, lone_images_are_normal=True)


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
    subfolders: dict[str, str] = {
        name: name for name in ("train", "val") if name in children(images)
    }
    splits = {
        split: pair_files(
            images / it, masks / it, mask_suffix=mask_suffix, image_suffix="_leftImg8bit"
        )
        for split, it in (subfolders or {"train": "."}).items()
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
    splits = _by_lists(pairing, {"train": notes / "trainval.txt", "test": notes / "test.txt"})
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
