"""Know a public set by its folders, and give it its classes. Each returns None for other data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fastai_ext.data.classes import ClassTable
from fastai_ext.data.discover.folders import one_mask_each
from fastai_ext.data.discover.labels.class_files import (
    given_classes,
    is_mapillarys,
    read_class_table,
)
from fastai_ext.data.discover.pairing import paired_layout
from fastai_ext.data.formats import nnunet
from fastai_ext.data.formats.layout import Layout, split_folders, split_name, subfolders
from fastai_ext.data.formats.lists import split_by_lists
from fastai_ext.data.formats.pairing import Folders
from fastai_ext.data.listing import list_files, list_pictures
from fastai_ext.data.manifest import DataOptions, Source
from fastai_ext.errors import DataError, Fault, some
from fastai_ext.imaging.decoding import IMAGE_SUFFIXES

__all__ = ["PUBLIC_SETS", "mapillary"]

_VOC = """background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog
horse motorbike person pottedplant sheep sofa train tvmonitor"""
_CAMVID = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
_CITYSCAPES = {  # the 19 training classes, by their labelIds
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole",
    19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky",
    24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle",
    33: "bicycle",
}  # fmt: skip


def _agrees(options: DataOptions, images: str, masks: str) -> bool:
    """Return whether the user has named no other folders than these, which are in lower case."""
    named = ((options.images, images), (options.masks, masks))
    return all(given is None or Path(given.lower()) == Path(usual) for given, usual in named)


def _has(root: Path, options: DataOptions, images: str, masks: str) -> bool:
    return {images, masks} <= subfolders(root).keys() and _agrees(options, images, masks)


def _known_as(name: str, layout: Layout, table: ClassTable | None, **fields: Any) -> Layout:
    source = replace(layout.source, name=name, guessed_classes=table is not None, **fields)
    return split_by_lists(replace(layout, source=source, table=table))


def voc(root: Path, options: DataOptions) -> Layout | None:
    """Know JPEGImages with SegmentationClass, split by the lists in ImageSets."""
    folders, usual = subfolders(root), "segmentationclass"
    # LabelMe's older export keeps arrays in SegmentationClass, and the same as images beside it.
    if f"{usual}png" in folders and not (
        usual in folders and list_files(folders[usual], IMAGE_SUFFIXES)
    ):
        usual += "png"
    images, masks = (options.images or "jpegimages").lower(), (options.masks or usual).lower()
    if not {"jpegimages", usual, images, masks} <= folders.keys():
        return None
    layout = paired_layout(root, {"train": (folders[images], folders[masks])}, options.mask_suffix)
    lists = {f"ImageSets/Segmentation/{split}.txt": split for split in ("train", "val", "test")}
    classes = ClassTable.from_names(_VOC.split(), "Pascal VOC's classes", void=[255])
    table = classes if masks.startswith("segmentationclass") else None
    return _known_as("Pascal VOC", layout, table, lists=lists, skips_lone_images=True)


def ade20k(root: Path, options: DataOptions) -> Layout | None:
    """Know the scene parsing set: images with annotations, whose files are named ADE_*."""
    if not _has(root, options, "images", "annotations"):
        return None
    masks = list_pictures(subfolders(root)["annotations"])
    if not (masks and masks[0].name.startswith("ADE_")):
        return None
    # The names come from objectInfo150.txt, where the set has it.
    names = {value: f"class {value}" for value in range(1, 151)}
    table = ClassTable.from_ids(names, "ADE20K's classes", void=[0])
    return _known_as("ADE20K", one_mask_each(root, options), table)


def cityscapes(root: Path, options: DataOptions) -> Layout | None:
    """Know leftImg8bit with gtFine, whose masks hold labelIds or trainIds."""
    kind = "gtCoarse" if (options.masks or "").lower() == "gtcoarse" else "gtFine"
    if not _has(root, options, "leftimg8bit", kind.lower()):
        return None
    images, masks = subfolders(root)["leftimg8bit"], subfolders(root)[kind.lower()]
    if (suffix := options.mask_suffix) is None:
        has_ids = any(path.stem.endswith("_labelIds") for path in list_pictures(masks))
        suffix = f"_{kind}_labelIds" if has_ids else f"_{kind}_labelTrainIds"
    if "TrainIds" in suffix:
        table = ClassTable.from_names(_CITYSCAPES.values(), "Cityscapes' trainIds", void=[255])
    else:
        table = ClassTable.from_ids(_CITYSCAPES, "Cityscapes' labelIds", void=[*range(34), 255])
    # The test split's masks are placeholders, with no training class in them.
    splits = [split for split in ("train", "val") if split in subfolders(images)]
    folders: Folders = {split: (images / split, masks / split) for split in splits}
    layout = paired_layout(root, folders or {"train": (images, masks)}, suffix, "_leftImg8bit")
    return _known_as("Cityscapes", layout, table)


def camvid(root: Path, options: DataOptions) -> Layout | None:
    """Know train with trainannot, and so on: the 11 classes, as SegNet's authors publish them."""
    splits = (name.removesuffix("annot") for name in subfolders(root) if name.endswith("annot"))
    if not (_agrees(options, "", "annot") and any(map(split_name, splits))):
        return None
    table = ClassTable.from_names(_CAMVID.split(), "CamVid's 11 classes", void=[11])
    return _known_as("CamVid", one_mask_each(root, options), table)


def oxford_pets(root: Path, options: DataOptions) -> Layout | None:
    """Know images with annotations/trimaps, split by trainval.txt and test.txt."""
    images, masks = root / "images", root / "annotations/trimaps"
    if not (
        masks.is_dir() and images.is_dir() and _agrees(options, "images", "annotations/trimaps")
    ):
        return None
    layout = paired_layout(root, {"train": (images, masks)}, options.mask_suffix)
    lists = {"annotations/trainval.txt": "train", "annotations/test.txt": "test"}
    table = ClassTable.from_ids({1: "pet", 2: "background", 3: "border"}, "Oxford Pets' trimaps")
    return _known_as("Oxford Pets", layout, table, lists=lists)


def nnunet_raw(root: Path, options: DataOptions) -> Layout | None:
    """Know imagesTr with labelsTr. Where regions overlap, the user must name the stored values."""
    path = root / "dataset.json"
    if not (path.is_file() and _has(root, options, "imagestr", "labelstr")):
        return None
    layout = nnunet.read(Source(reader="nnU-Net", name="nnU-Net"), root, options)
    if layout.table:
        return layout
    about, given = nnunet.read_description(path), given_classes(root, options.classes)
    if not given.names:
        regions = some(name for name, ids in about.values.items() if len(ids) > 1) or some(
            about.values
        )
        finding = f"has regions that overlap ({regions}), and a pixel can have only one class"
        remedy = "To train on the stored values, name each of them in classes.txt or with classes=."
        raise DataError([Fault(str(path), finding, remedy)])
    ids = dict.fromkeys(about.ignored) | given.ids
    table = ClassTable(given.names, ids, source=given.source, file=given.file)
    return _known_as("nnU-Net", replace(layout, ids_are_known=True), table)


def mapillary(root: Path, options: DataOptions) -> Layout | None:
    """Know training/images with training/v2.0/labels, whose classes config_v2.0.json names."""
    splits = split_folders(root) if any(root.glob("config_v*.json")) else {}
    for config in sorted(root.glob("config_v*.json"), reverse=True):  # the newest version first
        masks = f"{config.stem.removeprefix('config_')}/labels"
        folders: Folders = {
            split: (folder / "images", folder / masks if (folder / masks).is_dir() else None)
            for split, folder in splits.items()
        }
        is_there = any(labels for _, labels in folders.values())
        if is_there and _agrees(options, "images", masks) and is_mapillarys(config):
            layout = replace(paired_layout(root, folders, options.mask_suffix), ids_are_known=True)
            layout.notes.append(f"The masks are those in {masks}.")
            return _known_as("Mapillary Vistas", layout, read_class_table(config))
    return None


PUBLIC_SETS = [voc, ade20k, cityscapes, camvid, oxford_pets, nnunet_raw, mapillary]
