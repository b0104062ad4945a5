"""Folders of images and of masks: images/train with masks/train, train/images, and the like."""

from collections.abc import Iterator
from pathlib import Path

from fastai_ext.data.discover.pairing import Pairing
from fastai_ext.data.formats import lists
from fastai_ext.data.formats.folder_choice import check_rivals, named_folders, own_folders
from fastai_ext.data.formats.layout import Layout, Search, split_folders, split_name, subfolders
from fastai_ext.data.formats.several_masks import SplitFolders, pair_splits
from fastai_ext.data.formats.split_lists import split_by_lists
from fastai_ext.data.listing import READABLE_SUFFIXES, is_array, list_files
from fastai_ext.errors import DataError, Fault

__all__ = ["pair_folders", "read"]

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
    "name your own folders with images= and masks=, or list the pairs in train.txt and val.txt."
)


def read(search: Search) -> Layout:
    """Read the folders. A single one is split by the names in train.txt and val.txt, if any."""
    layout = _find(search)
    texts = sorted(search.root.glob("*.txt"))
    names = {split: path for path in texts if (split := split_name(path.stem))}
    if layout.splits.keys() == {"train"} and {"train", "val"} <= names.keys():
        layout.name += ", split by lists"
        layout.splits = split_by_lists(layout.splits["train"], names)
    return layout


def pair_folders(search: Search) -> dict[str, Pairing]:
    """Return the pairs in each split's folders of the usual names, or raise if there are none."""
    folders = list(_folders_by_split(search.root))
    return _not_empty(search, pair_splits(search, folders, compose=False)).splits


def _find(search: Search) -> Layout:
    """Try the folders that the user named, the usual names, any list, and then any names."""
    if search.images is not None or search.masks is not None:
        return _not_empty(search, pair_splits(search, named_folders(search)))
    folders = list(_folders_by_split(search.root))
    layout = pair_splits(search, folders)
    has_pairs = any(pairing.pairs for pairing in layout.splits.values())
    is_guess = any(pairing.note for pairing in layout.splits.values())
    if (is_guess or not has_pairs) and (listed := lists.read_any(search)):
        return listed
    if has_pairs:
        layout.doubts += check_rivals(search, folders, layout)
    elif own := own_folders(search):
        layout, (_, images, masks) = pair_splits(search, own), own[0]
        layout.notes.append(f"The images are in {images}, and their masks in {masks}.")
    return _not_empty(search, layout)


def _not_empty(search: Search, layout: Layout) -> Layout:
    if not any(pairing.pairs or pairing.lone_masks for pairing in layout.splits.values()):
        raise DataError([Fault(str(search.root), "holds no images with masks", _EXPECTED)])
    return layout


def _folders_by_split(root: Path) -> Iterator[SplitFolders]:
    """Yield each split's folder of images, and its folder of masks if it has one."""
    images, masks = _first_named(root, _IMAGE_FOLDERS), _first_named(root, _MASK_FOLDERS)
    if images and masks:
        image_splits, mask_splits = split_folders(images), split_folders(masks)
        # As in masks/road/train, the classes may come before the splits.
        by_class = (
            image_splits and not mask_splits and any(map(split_folders, subfolders(masks).values()))
        )
        for name, folder in image_splits.items():
            yield name, folder, masks if by_class else mask_splits.get(name)
        if not image_splits:
            yield "train", images, masks
        return

    siblings = subfolders(root)
    splits = {_split_in(name, ("", *_IMAGE_FOLDERS)): path for name, path in siblings.items()}
    masks_beside = {_split_in(name, _MASK_FOLDERS): path for name, path in siblings.items()}
    for split, folder in splits.items():
        if split is not None:
            inner = _first_named(folder, _IMAGE_FOLDERS)
            own_masks = _first_named(folder, _MASK_FOLDERS) if inner else None
            yield split, inner or folder, own_masks or masks_beside.get(split) or inner or folder
    has_own_images = sum(path.suffix.lower() in READABLE_SUFFIXES for path in root.iterdir()) > 1
    if not any(splits) and (images or has_own_images or not siblings):
        yield "train", images or root, images or root


def _first_named(folder: Path, names: tuple[str, ...]) -> Path | None:
    present = subfolders(folder)
    arrays = None
    # "labels" may hold another tool's text files or arrays, beside the real masks.
    for path in (present[name] for name in names if name in present):
        if files := list_files(path, predictions=True):
            if not all(map(is_array, files)):
                return path
            arrays = arrays or path
    return arrays


def _split_in(folder_name: str, words: tuple[str, ...]) -> str | None:
    """Return the split of a folder such as train_images or labels-val, given its other word."""
    names = (folder_name.replace(word, "").strip("_-") for word in words if word in folder_name)
    return next(filter(None, map(split_name, names)), None)
