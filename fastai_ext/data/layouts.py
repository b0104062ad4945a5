"""Find the images, masks and splits of a data set, however its folders are arranged."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fastai_ext.data.classes import ClassTable
from fastai_ext.data.pairing import Pairing, is_hidden, list_images, pair_files
from fastai_ext.errors import DataError, Fault
from fastai_ext.images import IMAGE_SUFFIXES

__all__ = ["Layout", "children", "folder_layout", "split_name"]

_SPLITS = {
    "train": ("train", "training", "trn"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}
_IMAGE_FOLDERS = (
    *("images", "image", "imgs", "img", "img_dir"),
    *("jpegimages", "photos", "701_stillsraw_full"),
)
_MASK_FOLDERS = (
    *("masks", "mask", "labels", "label", "annotations", "annotation", "annot", "ann", "ann_dir"),
    *("gt", "ground_truth", "segmentations", "seg", "targets", "labeledapproved_full"),
)
_EXPECTED = (
    "Arrange it as images/train, images/val, masks/train and masks/val, "
    "or list the pairs in train.txt and val.txt."
)


@dataclass
class Layout:
    """Where a data set's files are. `table` holds a public set's own label convention."""

    name: str
    splits: dict[str, Pairing] = field(default_factory=dict)
    table: ClassTable | None = None
    lone_images_are_normal: bool = False


def split_name(name: str) -> str | None:
    """Return "train", "val" or "test" for any of their usual names."""
    word = re.sub(r"[ _-]?(set|20\d\d)$", "", name.lower())
    return next((split for split, names in _SPLITS.items() if word in names), None)


def children(folder: Path) -> dict[str, Path]:
    """Return a folder's visible subfolders, by their names in lower case."""
    with os.scandir(folder) as entries:
        names = sorted(it.name for it in entries if it.is_dir() and not is_hidden(it.name))
    return {name.lower(): folder / name for name in names}


def _one_of(folder: Path, names: tuple[str, ...]) -> Path | None:
    present = children(folder)
    # "labels" may hold another tool's text files, beside the real masks.
    return next((present[it] for it in names if it in present and list_images(present[it])), None)


def _split_folders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name, path in children(folder).items():
        if (split := split_name(name)) and found.setdefault(split, path) != path:
            finding = f"and {found[split].name} are both the {split} split"
            raise DataError([Fault(str(path), finding, "Merge them, or rename one.")])
    return found


def _split_of(folder_name: str, words: tuple[str, ...]) -> str | None:
    """Return the split of a folder such as train_images or labels-val, given its other word."""
    names = (folder_name.replace(word, "").strip("_-") for word in words if word in folder_name)
    return next(filter(None, map(split_name, names)), None)


def _folder_pairs(root: Path) -> Iterator[tuple[str, Path, Path | None]]:
    """Yield each split's folder of images, and its folder of masks if it has one."""
    images, masks = _one_of(root, _IMAGE_FOLDERS), _one_of(root, _MASK_FOLDERS)
    if images and masks:
        image_splits, mask_splits = _split_folders(images), _split_folders(masks)
        yield from ((split, it, mask_splits.get(split)) for split, it in image_splits.items())
        if not image_splits:
            yield "train", images, masks
        return

    siblings = children(root)
    splits = {_split_of(name, ("", *_IMAGE_FOLDERS)): it for name, it in siblings.items()}
    masks_beside = {_split_of(name, _MASK_FOLDERS): it for name, it in siblings.items()}
    for split, folder in splits.items():
        if split is not None:
            inner = _one_of(folder, _IMAGE_FOLDERS)
            own_masks = _one_of(folder, _MASK_FOLDERS) if inner else None
            yield split, inner or folder, own_masks or masks_beside.get(split) or inner or folder
    has_own_images = sum(it.suffix.lower() in IMAGE_SUFFIXES for it in root.iterdir()) > 1
    if not any(splits) and (images or has_own_images or not siblings):
        yield "train", images or root, images or root


def folder_layout(root: Path, mask_suffix: str | None) -> Layout:
    """Read images/train with masks/train, train/images with train/masks, or their kin."""
    layout = Layout("folders")
    for split, images, masks in _folder_pairs(root):
        if masks is None:
            pairing = Pairing(lone_images=list_images(images))
        else:
            pairing = pair_files(images, masks, mask_suffix=mask_suffix)
        layout.splits[split] = pairing
    if not any(it.pairs or it.lone_masks for it in layout.splits.values()):
        raise DataError([Fault(str(root), "holds no images with masks", _EXPECTED)])
    return layout
