"""Choose the folders of images and of masks: by the user's word, or by their names and content."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from fastai_ext.data.discover.lists import any_lists
from fastai_ext.data.discover.pairing import guess_pairs, paired_layout
from fastai_ext.data.discover.pixels import are_alike, disagree, few, look_like_masks
from fastai_ext.data.discover.several_masks import folders_layout
from fastai_ext.data.formats.layout import Layout, split_folders, split_name, split_word, subfolders
from fastai_ext.data.formats.lists import split_by_lists
from fastai_ext.data.formats.pairing import Folders
from fastai_ext.data.listing import READABLE_SUFFIXES, is_array, list_files
from fastai_ext.data.manifest import DataOptions
from fastai_ext.data.words import says_images, says_labels, says_other
from fastai_ext.errors import DataError, Fault, some

__all__ = ["NothingFound", "any_folders", "one_mask_each", "question", "with_name_lists"]

_Part = dict[str, Path]  # one kind of file, such as the masks: its folder in each split
_MOST_PARTS = 16  # more folders than this are scenes or patients, and only names are asked
_IMAGE_FOLDERS = (
    *("images", "image", "imgs", "img", "img_dir"),
    *("jpegimages", "photos", "701_stillsraw_full"),
)
_MASK_FOLDERS = (
    *("masks", "mask", "labels", "label", "annotations", "annotation", "annot", "ann", "ann_dir"),
    *("gt", "ground_truth", "segmentations", "seg", "targets", "labeledapproved_full"),
)
_EXPECTED = (
    "If the masks are image files, arrange them as images/train, images/val, masks/train and "
    "masks/val, name your own folders with images= and masks=, or list the pairs in train.txt and "
    "val.txt."
)


class NothingFound(DataError):
    """The folders hold no pairs, as opposed to pairs that could be read in several ways."""


def any_folders(root: Path, options: DataOptions) -> Layout:
    """Try the folders that the user named, the usual names, any list, and then any names."""
    if options.images is not None or options.masks is not None:
        return with_name_lists(_not_empty(_named_layout(root, options)))
    layout = folders_layout(root, options, folders := _usual_folders(root))
    is_guess = any(split.rule and split.rule.by_words for split in layout.splits.values())
    if (is_guess or not layout.pairs) and (listed := any_lists(root)):
        return listed
    if layout.pairs:
        layout.warnings += _check_ambiguous_folders(folders, layout)
    else:
        layout = _own_layout(root, options) or layout
    return with_name_lists(_not_empty(layout))


def one_mask_each(root: Path, options: DataOptions) -> Layout:
    """Pair each image in the folders of the usual names with one mask, whatever else is there."""
    return _not_empty(paired_layout(root, _usual_folders(root), options.mask_suffix))


def with_name_lists(layout: Layout) -> Layout:
    """Split a single folder of pairs by the names in train.txt and val.txt, if it has those."""
    texts = {split_name(path.stem): path.name for path in sorted(layout.root.glob("*.txt"))}
    if layout.splits.keys() != {"train"} or not {"train", "val"} <= texts.keys():
        return layout
    lists = {name: split for split, name in texts.items() if split}
    source = replace(layout.source, name=f"{layout.source.name}, split by lists", lists=lists)
    return split_by_lists(replace(layout, source=source))


def _not_empty(layout: Layout) -> Layout:
    if not any(split.pairs or split.lone_masks for split in layout.splits.values()):
        raise NothingFound([Fault(str(layout.root), "holds no images with masks", _EXPECTED)])
    return layout


def _usual_folders(root: Path) -> Folders:
    """Find images/train with masks/train, train/images with train/masks, and the like."""
    images, masks = _first_named(root, _IMAGE_FOLDERS), _first_named(root, _MASK_FOLDERS)
    if images and masks:
        image_splits, mask_splits = split_folders(images), split_folders(masks)
        # As in masks/road/train, the classes may come before the splits.
        if image_splits and not mask_splits and any(map(split_folders, subfolders(masks).values())):
            mask_splits = dict.fromkeys(image_splits, masks)
        return _side_by_side(image_splits, mask_splits) or {"train": (images, masks)}
    siblings, folders = subfolders(root), Folders()
    masks_beside = {_split_in(name, _MASK_FOLDERS): path for name, path in siblings.items()}
    for name, folder in siblings.items():
        if split := _split_in(name, ("", *_IMAGE_FOLDERS)):
            inner = _first_named(folder, _IMAGE_FOLDERS)
            masks = (inner and _first_named(folder, _MASK_FOLDERS)) or masks_beside.get(split)
            folders[split] = inner or folder, masks or inner or folder
    if not folders and (images or _count_files(root) > 1 or not siblings):
        folders["train"] = images or root, images or root
    return folders


def _first_named(folder: Path, names: tuple[str, ...]) -> Path | None:
    present, arrays = subfolders(folder), None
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


def _count_files(folder: Path) -> int:
    return sum(path.suffix.lower() in READABLE_SUFFIXES for path in folder.iterdir())


def _side_by_side(images: _Part, masks: _Part) -> Folders:
    return {split: (folder, masks.get(split)) for split, folder in images.items()}


def _first(part: _Part) -> Path:
    return part.get("train") or next(iter(part.values()))


def _parts(root: Path) -> dict[str, _Part]:
    """Find NAME/train, train/NAME and train_NAME. Files directly in a split have the name "."."""
    parts: dict[str, _Part] = defaultdict(dict)
    for name, folder in subfolders(root).items():
        if split := split_name(name):
            for inner in subfolders(folder).values():
                says_split, others = split_word(inner.name)
                parts[others if says_split and others else inner.name][split] = inner
            if _count_files(folder):
                parts["."][split] = folder
            continue
        split, others = split_word(folder.name)
        if split and others and split not in parts[others]:
            parts[others][split] = folder
        else:
            named = ((split_name(name), path) for name, path in subfolders(folder).items())
            splits = {split: path for split, path in named if split}
            parts[folder.name] |= splits or {"train": folder}
    if "." not in parts and _count_files(root):
        parts["."] = {"train": root}
    return {name: part for name, part in parts.items() if part}


def _named(root: Path, parts: dict[str, _Part], option: str, name: str | None) -> _Part:
    """Return the folders that an option names. It may be a path, such as labels/semantic."""
    if name is None:
        return {}
    first, *rest = Path(name).parts or ["."]
    known = {key.lower(): part for key, part in parts.items()}
    part = known.get(first.lower()) or known.get(split_word(first)[1], {})
    found = {split: path for split in part if (path := part[split].joinpath(*rest)).is_dir()}
    if found and not (rest and (root / name).is_dir()):
        return found
    if (folder := root / name).is_dir():
        return split_folders(folder) or {"train": folder}
    remedy = f"Set {option}= to one of: {some(parts, 20)}."
    raise NothingFound([Fault(str(root), f"has no folder {name!r}", remedy)])


def _named_layout(root: Path, options: DataOptions) -> Layout:
    """Read the folders that `images` and `masks` name. One that isn't named is looked for."""
    parts = _parts(root)
    images = _named(root, parts, "images", options.images)
    masks = _named(root, parts, "masks", options.masks)
    chosen = None if images and masks else _choose(root, options, parts, images, masks)
    # Failing that, the masks may lie beside their images.
    return chosen or folders_layout(root, options, _side_by_side(images or masks, masks or images))


def _own_layout(root: Path, options: DataOptions) -> Layout | None:
    """Read the only folders that hold images and their masks, or raise if several do."""
    parts = _parts(root)
    if len(parts) == 1 and _count_files(_first(alone := next(iter(parts.values())))):
        layout = folders_layout(root, options, _side_by_side(alone, alone))
    elif chosen := _choose(root, options, parts, {}, {}):
        layout = chosen
    elif _each_has_pairs(root, options, parts):
        layout = folders_layout(root, options, {"train": (root, root)})
    else:
        return None
    images, masks = (name and root / name for name in next(iter(layout.source.splits.values())))
    place = "beside them" if masks == images else f"in {masks}"
    layout.notes.append(f"The images are in {images}, and their masks {place}.")
    return layout if layout.pairs else None


def _each_has_pairs(root: Path, options: DataOptions, parts: dict[str, _Part]) -> bool:
    """Return whether each folder is a patient or a kind, with the masks beside the images."""
    if any(part.keys() != {"train"} for part in parts.values()):
        return False
    is_deep = not all(_count_files(part["train"]) for part in parts.values())
    if not parts or (is_deep and len(parts) == 1):  # an archive's own folder is entered later
        return False
    pairs = guess_pairs(root, root, options.mask_suffix).pairs
    if is_deep and any(split_name(part) for pair in pairs for part in pair.name.split("/")[:-1]):
        return False
    return look_like_masks([pair.files[1] for pair in pairs])


def _choose(
    root: Path, options: DataOptions, parts: dict[str, _Part], images: _Part, masks: _Part
) -> Layout | None:
    """Try each likely part as the images and as the masks, where those are empty."""
    if len(parts) > _MOST_PARTS:
        parts = {name: parts[name] for name in parts if says_labels(name) or says_images(name)}
    photos, labels = dict[str, _Part](), dict[str, _Part]()
    for name, part in parts.items():
        if part not in (images, masks) and (files := list_files(_first(part))):
            may_be_labels = name != "." and not says_images(name)
            are_labels = may_be_labels and (says_labels(name) or look_like_masks(files))
            (labels if are_labels else photos)[name] = part
    fits: dict[str, dict[str, Layout]] = defaultdict(dict)
    for image, image_part in ({"": images} if images else photos).items():
        for mask, mask_part in ({"": masks} if masks else labels).items():
            layout = folders_layout(root, options, _side_by_side(image_part, mask_part))
            if layout.pairs:
                fits[image][mask] = layout
    if not fits:
        return None
    likely = [name for name in fits if not says_other(name)] or list(fits)
    usual = [name for name in likely if name.lower() == "images"]
    if len(likely := usual or list(filter(says_images, likely)) or likely) > 1:
        raise question(root, "images", likely)
    layouts = fits[likely[0]]
    if len(chosen := [name for name in layouts if not says_other(name)]) != 1:
        raise question(root, "masks", chosen or list(layouts))
    return layouts[chosen[0]]


def question(root: Path, option: str, names: list[str]) -> DataError:
    """Return the error that asks which of these folders the option `images` or `masks` means."""
    finding = f"has folders that could each hold the {option}: {some(names, 20)}"
    if len(names) == 1:
        finding = f"has no sure folder of {option}, only {names[0]}"
    remedy = f"Name the right one with the option {option}, as in {option}={names[-1]!r}."
    return DataError([Fault(str(root), finding, remedy)])


def _check_ambiguous_folders(folders: Folders, layout: Layout) -> list[str]:
    """Raise if another folder is as likely to hold the labels. Return a warning of others."""
    paired = [split for split in folders if layout.splits[split].pairs]
    split = "train" if "train" in paired else paired[0]
    (images, masks), pairs = folders[split], layout.splits[split].pairs
    labels = {pair.name: pair.mask for pair in pairs if isinstance(pair.mask, Path)}
    if masks is None or masks == images or not labels:
        return []
    parts = {name: part[split] for name, part in _parts(layout.root).items() if split in part}
    rivals = [
        name
        for name, folder in parts.items()
        if not (images.is_relative_to(folder) or masks.is_relative_to(folder) or says_other(name))
        and (says_labels(name) or len(parts) <= _MOST_PARTS)
        and not says_images(name)
        and _has_other_labels(images, folder, labels)
    ]
    if not rivals:
        return []
    usual = next((name for name, folder in parts.items() if folder == masks), masks.name)
    if any(map(says_labels, rivals)) or are_alike(list(labels.values())):
        raise question(layout.root, "masks", [usual, *rivals])
    return [f"The labels are those in {usual}, not {some(rivals)}. If that is wrong, set masks=."]


def _has_other_labels(images: Path, folder: Path, labels: dict[str, Path]) -> bool:
    if all(map(is_array, list_files(folder))):  # also if it is empty, or holds predictions
        return False
    pairs = guess_pairs(images, folder).pairs
    others = {pair.name: pair.files[1] for pair in pairs if pair.name in labels}
    return (
        2 * len(others) > len(labels)
        and look_like_masks(list(others.values()))
        and any(disagree(labels[name], others[name]) for name in few(list(others)))
    )
