"""Find images and masks whose folders lie deeper: by region, by site or by kind of defect."""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from fastai_ext.data.discover.folders import question, with_name_lists
from fastai_ext.data.discover.labels.class_files import find_class_file
from fastai_ext.data.discover.pairing import guess_names
from fastai_ext.data.formats import regions
from fastai_ext.data.formats.layout import Layout, split_name, split_word, subfolders
from fastai_ext.data.listing import list_files, walk
from fastai_ext.data.manifest import DataOptions, PairingRule, Source
from fastai_ext.data.words import says_images, says_labels, says_other, says_sound

__all__ = ["by_region", "inspection_set"]


def inspection_set(root: Path, options: DataOptions) -> Layout | None:
    """Know a folder such as `good` beside the kinds of defect, as in MVTec AD or VisA.

    Each folder may number its images from 0, so other guesses would give the sound parts masks.
    """
    if not any(says_sound(os.path.basename(folder)) for folder, _, _ in walk(root)):
        return None
    return by_region(root, options, needs_sound=True)


def by_region(root: Path, options: DataOptions, *, needs_sound: bool = False) -> Layout | None:
    """Pair the files whose paths differ only in folders such as `images` and `ground_truth`."""
    while len(inner := subfolders(root)) == 1 and not find_class_file(root):
        [(name, folder)] = inner.items()
        if split_name(name) or folder.is_symlink():
            break
        root = folder  # an archive's own folder
    parents = {file.parent for file in list_files(root, predictions=True)}
    folders = [tuple(map(str.lower, folder.relative_to(root).parts)) for folder in parents]
    masks = _kind(root, folders, "masks", options.masks, says_labels)
    if not masks:
        return None
    images = _kind(root, folders, "images", options.images, says_images)
    if options.images and not images:
        return None
    kinds = PairingRule(image_words=images, mask_words=masks)
    found = regions.sorted_files(root, kinds)
    paired = guess_names(root, found.images, found.masks, options.mask_suffix)
    if not (paired.pairs and paired.rule):
        return None
    is_doubtful = paired.faults or len(paired.lone_masks) > len(paired.pairs)
    if needs_sound and (is_doubtful or not found.sound):
        return None
    # A set for anomaly detection trains on sound parts alone, from which no defect can be learnt.
    splits = {found.splits[pair.image.parent] or "train" for pair in paired.pairs}
    is_pooled = bool(found.sound) and "train" not in splits
    source = Source(
        reader="regions",
        name="folders by region or kind",
        splits={"train": (".", ".")} if is_pooled else {},
        rules={regions.FOLDERS: kinds, regions.FILES: paired.rule},
    )
    layout = regions.read(source, root, options)
    layout.faults += paired.faults
    image, mask = paired.pairs[0].files
    layout.notes.append(f"Files are paired as {image} is with its mask {mask}.")
    if is_pooled:
        layout.notes.append("The set's own train split shows no defect, so all splits are pooled.")
    return with_name_lists(layout)


def _kind(
    root: Path,
    folders: list[tuple[str, ...]],
    option: str,
    given: str | None,
    fits: Callable[[str], bool],
) -> tuple[str, ...]:
    """Return the names of one kind's folders, or raise if two of them lie side by side."""
    beside = defaultdict(set)
    for parts in folders:
        named = [n for n, part in enumerate(parts) if says_images(part) or says_labels(part)]
        if given is not None:
            named = [n for n, part in enumerate(parts) if part == given.lower()]
        if named and (given or (fits(name := parts[named[-1]]) and not says_other(name))):
            name = parts[named[-1]]
            beside[parts[: named[-1]], split_word(name)[0]].add(name)
    for rivals in (names for names in beside.values() if len(names) > 1):
        raise question(root, option, sorted(rivals))
    return tuple(sorted(set().union(*beside.values())))
