"""Folders by region, site or kind of defect, each with its images and its masks somewhere."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fastai_ext.data.formats import sound_parts
from fastai_ext.data.formats.layout import Layout, Pairing, split_name, split_word
from fastai_ext.data.formats.lists import split_by_lists
from fastai_ext.data.formats.pairing import Named, by_name, pair_names
from fastai_ext.data.listing import list_files, without_arrays
from fastai_ext.data.manifest import DataOptions, PairingRule, Source
from fastai_ext.data.words import says_other, says_sound

__all__ = ["FILES", "FOLDERS", "Sorted", "read", "sorted_files"]

# The keys of `Source.rules`. The first rule's words are the names of the two kinds of folder.
FOLDERS, FILES = "folders", "files"


class Sorted(NamedTuple):
    """The files, by their paths less the folders that tell an image from its mask."""

    images: Named
    masks: Named
    sound: list[Path]  # the images in folders such as `good`, if those have no masks
    splits: dict[Path, str | None]  # of each image's folder


def sorted_files(root: Path, kinds: PairingRule) -> Sorted:
    """Sort the files under `root` by the names of their folders."""
    found = Sorted({}, {}, [], {})
    masks = _in_folders(root, list_files(root, predictions=True), kinds.mask_words, kinds)
    files = list_files(root)
    images, others = (_in_folders(root, files, words, kinds) for words in (kinds.image_words, ()))
    places = {it: _place(it.relative_to(root), kinds) for it in [*masks, *images, *others]}
    # MVTec's ground_truth lies beside the splits, and has none of its own.
    has_splits = any(places[folder][0] for folder in masks)
    names = {
        folder: [split or "train"] * has_splits + rest for folder, (split, rest) in places.items()
    }
    masked = {tuple(names[folder]) for folder in masks}
    # Having no masks, `good` may need no inner folder of images, as `crack` beside it does.
    beside = {name[:-1] for name in masked if name}
    for folder in others:
        is_sound = says_sound(folder.name) and not says_other(folder.name)
        if is_sound and tuple(names[folder][:-1]) in beside:
            images[folder] = others[folder]
    for side, folders in ((found.masks, masks), (found.images, images)):
        for folder, files in folders.items():
            found.splits[folder] = places[folder][0]
            if tuple(names[folder]) not in masked and any(map(says_sound, names[folder])):
                found.sound.extend(files)
                continue
            for stem, same in by_name(folder, files).items():
                side.setdefault("/".join([*names[folder], stem]), []).extend(same)
    return found


def _in_folders(
    root: Path, files: Iterable[Path], wanted: tuple[str, ...], kinds: PairingRule
) -> dict[Path, list[Path]]:
    """Group the files whose innermost folder of either kind is `wanted`, or which have none."""
    folders: dict[Path, list[Path]] = {}
    for path in without_arrays(list(files)):
        folders.setdefault(path.parent, []).append(path)
    known = kinds.image_words + kinds.mask_words

    def is_wanted(folder: Path) -> bool:
        named = [part for part in map(str.lower, folder.relative_to(root).parts) if part in known]
        return named[-1] in wanted if named else not wanted and folder != root

    return {folder: files for folder, files in folders.items() if is_wanted(folder)}


def _place(folder: Path, kinds: PairingRule) -> tuple[str | None, list[str]]:
    """Return a folder's split, and the parts of its path that name neither that nor a kind."""
    split, rest = None, []
    for part in folder.parts:
        if part.lower() in kinds.image_words + kinds.mask_words or split_name(part):
            split = split_word(part)[0] or split
        else:
            rest.append(part)
    return split, rest


def read(source: Source, root: Path, options: DataOptions) -> Layout:
    """Pair the files. A source that names its `splits` has all pairs in train."""
    found, layout = sorted_files(root, source.rules[FOLDERS]), Layout(source, root, {})
    paired = pair_names(source.rules[FILES], False, found.images, found.masks)

    def side(file: Path) -> Pairing:
        split = None if source.splits else found.splits[file.parent]
        return layout.splits.setdefault(split or "train", Pairing())

    for pair in paired.pairs:
        side(pair.image).pairs.append(pair)
    for image in paired.lone_images + found.sound:
        side(image).lone_images.append(image)
    for mask in paired.lone_masks:
        side(mask).lone_masks.append(mask)
    layout.faults += paired.faults
    return split_by_lists(sound_parts.add(layout, options))
