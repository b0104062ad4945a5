"""Folders of images and of masks: images/train with masks/train, train/images, and the like."""

from collections.abc import Iterator
from pathlib import Path

from fastai_ext.data.pairing import Pairing, list_images, pair_files
from fastai_ext.data.sources.layout import Layout, Search, split_name, subfolders
from fastai_ext.data.sources.split_lists import split_by_lists
from fastai_ext.errors import DataError, Fault
from fastai_ext.images import IMAGE_SUFFIXES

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
    "or list the pairs in train.txt and val.txt."
)


def read(search: Search) -> Layout:
    """Read the folders. A single one is split by the names in train.txt and val.txt, if any."""
    splits = pair_folders(search)
    texts = sorted(search.root.glob("*.txt"))
    lists = {split: path for path in texts if (split := split_name(path.stem))}
    if splits.keys() == {"train"} and {"train", "val"} <= lists.keys():
        return Layout("folders, split by lists", split_by_lists(splits["train"], lists))
    return Layout("folders", splits)


def pair_folders(search: Search) -> dict[str, Pairing]:
    """Return the pairs in each split's folders, or raise if there are none."""
    splits = {}
    for split, images, masks in _folders_by_split(search.root):
        if masks is None:
            splits[split] = Pairing(lone_images=list_images(images))
        else:
            splits[split] = pair_files(images, masks, mask_suffix=search.mask_suffix)
    if not any(pairing.pairs or pairing.lone_masks for pairing in splits.values()):
        raise DataError([Fault(str(search.root), "holds no images with masks", _EXPECTED)])
    return splits


def _folders_by_split(root: Path) -> Iterator[tuple[str, Path, Path | None]]:
    """Yield each split's folder of images, and its folder of masks if it has one."""
    images, masks = _first_named(root, _IMAGE_FOLDERS), _first_named(root, _MASK_FOLDERS)
    if images and masks:
        image_splits, mask_splits = _split_folders(images), _split_folders(masks)
        for name, folder in image_splits.items():
            yield name, folder, mask_splits.get(name)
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
    has_own_images = sum(path.suffix.lower() in IMAGE_SUFFIXES for path in root.iterdir()) > 1
    if not any(splits) and (images or has_own_images or not siblings):
        yield "train", images or root, images or root


def _first_named(folder: Path, names: tuple[str, ...]) -> Path | None:
    present = subfolders(folder)
    # "labels" may hold another tool's text files, beside the real masks.
    return next(filter(list_images, (present[name] for name in names if name in present)), None)


def _split_folders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name, path in subfolders(folder).items():
        if (split := split_name(name)) and found.setdefault(split, path) != path:
            finding = f"and {found[split].name} are both the {split} split"
            raise DataError([Fault(str(path), finding, "Merge them, or rename one.")])
    return found


def _split_in(folder_name: str, words: tuple[str, ...]) -> str | None:
    """Return the split of a folder such as train_images or labels-val, given its other word."""
    names = (folder_name.replace(word, "").strip("_-") for word in words if word in folder_name)
    return next(filter(None, map(split_name, names)), None)
