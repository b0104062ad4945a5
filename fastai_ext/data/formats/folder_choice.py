"""Choose the folders of images and of masks: by the user's word, or by their names and content."""

import os
from collections import defaultdict
from pathlib import Path

from fastai_ext.data.discover.pairing import pair_files
from fastai_ext.data.formats.layout import (
    Layout,
    Search,
    split_folders,
    split_name,
    split_word,
    subfolders,
)
from fastai_ext.data.formats.several_masks import SplitFolders, pair_splits
from fastai_ext.data.listing import READABLE_SUFFIXES, is_array, list_files
from fastai_ext.data.samples import are_alike, disagree, few, look_like_masks
from fastai_ext.data.words import says_images, says_labels, says_other
from fastai_ext.errors import DataError, Fault, some

__all__ = ["check_rivals", "named_folders", "own_folders"]

Part = dict[str, Path]  # one kind of file, such as the masks: its folder in each split
_MOST_PARTS = 16  # more folders than this are scenes or patients, and only names are asked


def _parts(root: Path) -> dict[str, Part]:
    """Find NAME/train, train/NAME and train_NAME. Files directly in a split have the name "."."""
    parts: dict[str, Part] = defaultdict(dict)
    for name, folder in subfolders(root).items():
        if not os.access(folder, os.R_OK):  # such as lost+found
            continue
        if split := split_name(name):
            for inner in subfolders(folder).values():
                says_split, others = split_word(inner.name)
                parts[others if says_split and others else inner.name][split] = inner
            if _has_own_files(folder):
                parts["."][split] = folder
            continue
        split, others = split_word(folder.name)
        if split and others and split not in parts[others]:
            parts[others][split] = folder
        else:
            parts[folder.name] |= _splits_in(folder)
    if "." not in parts and _has_own_files(root):
        parts["."] = {"train": root}
    return {name: part for name, part in parts.items() if part}


def _splits_in(folder: Path) -> Part:
    named = ((split_name(name), path) for name, path in subfolders(folder).items())
    return {split: path for split, path in named if split} or {"train": folder}


def _has_own_files(folder: Path) -> bool:
    return any(path.suffix.lower() in READABLE_SUFFIXES for path in folder.iterdir())


def _named(search: Search, parts: dict[str, Part], option: str, name: str) -> Part:
    """Return the folders that an option names. It may be a path, such as labels/semantic."""
    first, *rest = Path(name).parts or ["."]
    known = {key.lower(): part for key, part in parts.items()}
    part = known.get(first.lower()) or known.get(split_word(first)[1], {})
    found = {split: path for split, own in part.items() if (path := own.joinpath(*rest)).is_dir()}
    if found and not (rest and (search.root / name).is_dir()):
        return found
    if (folder := search.root / name).is_dir():
        return split_folders(folder) or {"train": folder}
    remedy = f"Set {option}= to one of: {some(parts, 20)}."
    raise DataError([Fault(str(search.root), f"has no folder {name!r}", remedy)])


def _side_by_side(images: Part, masks: Part) -> list[SplitFolders]:
    return [(split, folder, masks.get(split)) for split, folder in images.items()]


def named_folders(search: Search) -> list[SplitFolders]:
    """Return the folders that `images=` and `masks=` name. One that isn't named is looked for."""
    parts = _parts(search.root)
    images = None if search.images is None else _named(search, parts, "images", search.images)
    masks = None if search.masks is None else _named(search, parts, "masks", search.masks)
    if images and masks:
        return _side_by_side(images, masks)
    alone = images or masks or {}  # the masks may lie beside their images
    return _choose(search, parts, images, masks) or _side_by_side(alone, alone)


def own_folders(search: Search) -> list[SplitFolders]:
    """Return the only folders that hold images and their masks, or none, or raise if several do."""
    parts = _parts(search.root)
    if len(parts) == 1 and _has_own_files(_first(alone := next(iter(parts.values())))):
        together = _side_by_side(alone, alone)
        return together if _have_pairs(search, together) else []
    if chosen := _choose(search, parts, None, None):
        return chosen
    # Each folder may be a patient or a kind, with the masks beside the images.
    root = search.root
    if not parts or not all(
        own.keys() == {"train"} and _has_own_files(own["train"]) for own in parts.values()
    ):
        return []
    masks = [pair.files[1] for pair in pair_files(root, root, mask_suffix=search.mask_suffix).pairs]
    return [("train", root, root)] if look_like_masks(masks) else []


def _choose(
    search: Search, parts: dict[str, Part], images: Part | None, masks: Part | None
) -> list[SplitFolders]:
    if len(parts) > _MOST_PARTS:
        parts = {name: own for name, own in parts.items() if says_labels(name) or says_images(name)}
    files = {
        name: found
        for name, part in parts.items()
        if part not in (images, masks) and (found := list_files(_first(part)))
    }
    labels = {
        name: parts[name]
        for name in files
        if name != "."
        and not says_images(name)
        and (says_labels(name) or look_like_masks(files[name]))
    }
    photos = {"": images} if images else {name: parts[name] for name in files if name not in labels}
    labels = {"": masks} if masks else labels
    fits = [
        (image, mask)
        for image in photos
        for mask in labels
        if _have_pairs(search, _side_by_side(photos[image], labels[mask]))
    ]
    if not fits:
        return []
    image_names = list(dict.fromkeys(image for image, _ in fits))
    likely = [name for name in image_names if not says_other(name)] or image_names
    likely = (
        [name for name in likely if name.lower() == "images"]
        or list(filter(says_images, likely))
        or likely
    )
    if len(likely) > 1:
        raise _question(search, "images", likely)
    mask_names = [mask for image, mask in fits if image == likely[0]]
    chosen = [name for name in mask_names if not says_other(name)]
    if len(chosen) != 1:
        raise _question(search, "masks", chosen or mask_names)
    return _side_by_side(photos[likely[0]], labels[chosen[0]])


def _first(part: Part) -> Path:
    return part.get("train") or next(iter(part.values()))


def _have_pairs(search: Search, folders: list[SplitFolders]) -> bool:
    return any(pairing.pairs for pairing in pair_splits(search, folders).splits.values())


def _question(search: Search, option: str, names: list[str]) -> DataError:
    finding = f"has folders that could each hold the {option}: {some(names, 20)}"
    if len(names) == 1:
        finding = f"has no sure folder of {option}, only {names[0]}"
    remedy = f"Name the right one with the option {option}, as in {option}={names[-1]!r}."
    return DataError([Fault(str(search.root), finding, remedy)])


def check_rivals(search: Search, folders: list[SplitFolders], layout: Layout) -> list[str]:
    """Raise if another folder is as likely to hold the labels. Return warnings of less likely ones.

    A run that has begun keeps the folder of the usual name, and is only warned.
    """
    paired = [own for own in folders if layout.splits[own[0]].pairs]
    split, images, masks = next((own for own in paired if own[0] == "train"), paired[0])
    own = {
        pair.name: pair.mask for pair in layout.splits[split].pairs if isinstance(pair.mask, Path)
    }
    if masks is None or masks == images or not own:
        return []
    parts = {name: part[split] for name, part in _parts(search.root).items() if split in part}
    rivals = [
        name
        for name, folder in parts.items()
        if not (images.is_relative_to(folder) or masks.is_relative_to(folder) or says_other(name))
        and (says_labels(name) or len(parts) <= _MOST_PARTS)
        and not says_images(name)
        and _has_other_labels(images, folder, own)
    ]
    if not rivals:
        return []
    usual = next((name for name, folder in parts.items() if folder == masks), masks.name)
    is_open = any(map(says_labels, rivals)) or are_alike(list(own.values()))
    if is_open and search.run_classes is None:
        raise _question(search, "masks", [usual, *rivals])
    return [f"The labels are those in {usual}, not {some(rivals)}. If that is wrong, set masks=."]


def _has_other_labels(images: Path, folder: Path, own: dict[str, Path]) -> bool:
    if all(map(is_array, list_files(folder))):  # also if it is empty, or holds predictions
        return False
    others = {
        pair.name: pair.files[1] for pair in pair_files(images, folder).pairs if pair.name in own
    }
    return (
        2 * len(others) > len(own)
        and look_like_masks(list(others.values()))
        and any(disagree(own[name], others[name]) for name in few(list(others)))
    )
