"""Pair each split's folders, where an image may have a mask for each class or each object."""

import re
from collections import defaultdict
from collections.abc import Container
from pathlib import Path

from fastai_ext.data.discover.pairing import (
    Pairing,
    by_name,
    files_to_pair,
    pair_files,
    shared_ending,
)
from fastai_ext.data.formats.layer_classes import Layer, Layered, compose_layers
from fastai_ext.data.formats.layout import Layout, Search, split_folders, subfolders
from fastai_ext.data.listing import is_array, list_images
from fastai_ext.errors import DataError

__all__ = ["SplitFolders", "pair_splits"]

SplitFolders = tuple[str, Path, Path | None]  # a split, its images, and its masks if it has any


def pair_splits(search: Search, folders: list[SplitFolders], *, compose: bool = True) -> Layout:
    """Pair each image with its one mask, or with several if the files that are left over fit."""
    plain = {
        split: Pairing(lone_images=list_images(images))
        if masks is None
        else pair_files(images, masks, mask_suffix=search.mask_suffix)
        for split, images, masks in folders
    }
    layout = Layout("folders", plain)
    if not (compose and any(own.has_spare_files or own.lone_images for own in plain.values())):
        return layout
    has_pairs = any(pairing.pairs for pairing in plain.values())
    labelled = [(split, images, masks) for split, images, masks in folders if masks is not None]
    found, in_folders = {}, False
    if search.mask_suffix is None:
        found = {split: _by_name(images, masks, plain[split]) for split, images, masks in labelled}
    if not has_pairs and not any(own.layers for own in found.values()):
        in_folders = True
        found = {
            split: _by_folder(search, split, images, masks) for split, images, masks in labelled
        }
    used = {path for pairing in plain.values() for pair in pairing.pairs for path in pair.files}
    if all(layer.path in used for own in found.values() for layer in own.all_layers()):
        return layout
    # A run that began on one file for each image goes on with it.
    may_go_on = has_pairs and search.run_classes and not any(own.faults for own in plain.values())
    try:
        composed = compose_layers(search, found, in_folders=in_folders, is_needed=not has_pairs)
    except DataError as error:
        if not may_go_on:
            raise
        layout.doubts.append(f"The run goes on with one mask for each image. A new one has {error}")
        return layout
    if composed is None:
        return layout
    if may_go_on and composed.table and search.run_classes != composed.table.names:
        layout.doubts.append("The run goes on with one mask for each image, though there are more.")
        return layout
    composed.splits = plain | composed.splits
    return composed


def _owner(name: str, stems: Container[str], *, whole: bool = True) -> str | None:
    """Return the longest stem that a name begins with, up to a separator or perhaps its end."""
    cuts = [match.start() for match in re.finditer(r"[\W_]", name)] + [len(name)] * whole
    return next((name[:cut] for cut in reversed(cuts) if name[:cut] in stems), None)


def _without_strays(files: list[Path]) -> list[Path]:
    return [path for path in files if not is_array(path)] or files


def _by_name(image_folder: Path, mask_folder: Path, plain: Pairing) -> Layered:
    """Find masks that are named after their image: x_road.png, x_mask_1.png or x/road.png."""
    image_files, mask_files = map(_without_strays, files_to_pair(image_folder, mask_folder))
    images, masks = by_name(image_folder, image_files), by_name(mask_folder, mask_files)
    if image_folder == mask_folder:
        sure = set() if plain.faults else {pair.name for pair in plain.pairs}
        masks = {
            name: files
            for name, files in masks.items()
            if name not in sure and _owner(name, images, whole=False)
        }
        images = {name: files for name, files in images.items() if name not in masks}
    ending = "" if any(_owner(name, images) for name in masks) else shared_ending(images)
    stems = {name.removesuffix(ending): name for name in images}
    found = Layered(mask_folder, images, defaultdict(list))
    for name, files in masks.items():
        if (stem := _owner(name, stems)) is None:
            found.lone_masks += files
        else:
            found.layers[stems[stem]] += [Layer(name[len(stem) :], path) for path in files]
    return found


def _by_folder(search: Search, split: str, image_folder: Path, mask_folder: Path) -> Layered:
    """Find masks in a folder for each class: masks/train/road, or masks/road/train."""
    images = by_name(image_folder, _without_strays(files_to_pair(image_folder, mask_folder)[0]))
    found = Layered(mask_folder, images, defaultdict(list))
    for folder in subfolders(mask_folder).values() if mask_folder != image_folder else ():
        splits = split_folders(folder)
        if own := splits.get(split) if splits else folder:
            pairing = pair_files(image_folder, own, mask_suffix=search.mask_suffix)
            objects = _by_name(image_folder, own, pairing)
            files = {pair.name: [pair.files[1]] for pair in pairing.pairs}
            if objects.layers and search.mask_suffix is None:
                files = {
                    name: [layer.path for layer in each] for name, each in objects.layers.items()
                }
                pairing = Pairing(lone_masks=objects.lone_masks)
            for name, paths in files.items():
                found.layers[name] += [Layer(folder.name, path) for path in paths]
            found.lone_masks += pairing.lone_masks
            found.faults += pairing.faults
    return found
