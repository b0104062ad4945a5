"""Folders of images and of masks, with one mask for an image, or one for each class or object."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fastai_ext.base.tables import plain
from fastai_ext.data.formats.layout import (
    TRAINING,
    Layout,
    Pairing,
    other_splits,
    split_folders,
    split_name,
    split_word,
    subfolders,
)
from fastai_ext.data.formats.lists import split_by_lists
from fastai_ext.data.formats.pairing import (
    Folders,
    Named,
    Pairer,
    by_name,
    files_to_pair,
    pair_folders,
    pair_names,
    pair_splits,
)
from fastai_ext.data.layers import SMALLER_WINS, ClassLayers, ObjectLayers
from fastai_ext.data.listing import list_pictures, without_arrays
from fastai_ext.data.manifest import DataOptions, Layers, PairingRule, Source, name_within
from fastai_ext.data.pair import MaskSource, Pair
from fastai_ext.data.words import shared_ending
from fastai_ext.errors import DataError, Fault, some

__all__ = [
    "COUNT",
    "Layer",
    "Layered",
    "composed",
    "layer_key",
    "layers_by_folder",
    "layers_by_name",
    "layers_per_image",
    "read",
    "read_per_image",
]

_MARK = r"(?:class|mask|label|seg|segmentation|gt|object|obj|instance|inst)"
_MARKS = re.compile(rf"(?i)^[\W_]*(?:{_MARK}(?![^\W\d_])[\W_]*)*|(?:[\W_]+{_MARK})*[\W_]*$")
COUNT = re.compile(r"[\W_]*\d+$")  # in x_car_2, the number counts the cars


class Layer(NamedTuple):
    """One of an image's masks, with its folder's name or what its own adds to the image's."""

    tag: str
    path: Path

    @property
    def label(self) -> str:
        """The tag without words such as `mask`: a class's name, a number, or nothing."""
        return _MARKS.sub("", self.tag)


@dataclass
class Layered:
    """A split's images, and the masks of each, both by the image's name."""

    folder: Path
    images: Named
    layers: dict[str, list[Layer]] = field(default_factory=lambda: defaultdict(list))
    lone_masks: list[Path] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def read(source: Source, root: Path, options: DataOptions) -> Layout:
    """Read the source's folders, and those of any split that has been added."""
    names, usual = source.splits, next(iter(source.rules.values()), PairingRule())
    if source.takes_new_splits and "train" in names:
        images, masks = (name or "" for name in names["train"])
        shared = None if TRAINING.match(masks) else masks  # as by masks/road/train
        new, new_masks = other_splits(root, images), other_splits(root, masks)
        names = {split: (new[split], new_masks.get(split, shared)) for split in new} | names
    folders = {
        split: (root / images, root / masks if masks else None)
        for split, (images, masks) in names.items()
    }

    def pair(images: Path, masks: Path) -> Pairing:
        rule = source.rules.get(name_within(root, masks), usual)
        return pair_folders(images, masks, partial(pair_names, rule, images == masks))

    layout = Layout(source, root, pair_splits(folders, pair))
    if source.layers and source.layers.in_folders:
        layout = composed(layout, layers_by_folder(folders, pair, options), options)
    elif source.layers:
        layout = composed(layout, layers_by_name(folders, layout.splits), options)
    return split_by_lists(layout)


def read_per_image(source: Source, root: Path, options: DataOptions) -> Layout:
    """Read a folder for each image, as in the 2018 Data Science Bowl."""
    return composed(Layout(source, root, {}), layers_per_image(root, options), options)


def layers_by_name(folders: Folders, pairings: Mapping[str, Pairing]) -> dict[str, Layered]:
    """Find masks that are named after their image: x_road.png, x_mask_1.png or x/road.png."""
    return {
        split: _by_name(images, masks, pairings[split])
        for split, (images, masks) in folders.items()
        if masks
    }


def _owner(name: str, stems: Container[str], *, whole: bool = True) -> str | None:
    """Return the longest stem that a name begins with, up to a separator or perhaps its end."""
    cuts = [match.start() for match in re.finditer(r"[\W_]", name)] + [len(name)] * whole
    return next((name[:cut] for cut in reversed(cuts) if name[:cut] in stems), None)


def _by_name(image_folder: Path, mask_folder: Path, pairing: Pairing) -> Layered:
    image_files, mask_files = map(without_arrays, files_to_pair(image_folder, mask_folder))
    images, masks = by_name(image_folder, image_files), by_name(mask_folder, mask_files)
    if image_folder == mask_folder:
        paired = set() if pairing.faults else {pair.name for pair in pairing.pairs}
        masks = {
            name: masks[name]
            for name in masks
            if name not in paired and _owner(name, images, whole=False)
        }
        images = {name: files for name, files in images.items() if name not in masks}
    ending = "" if any(_owner(name, images) for name in masks) else shared_ending(images)
    stems = {name.removesuffix(ending): name for name in images}
    found = Layered(mask_folder, images)
    for name, files in masks.items():
        if (stem := _owner(name, stems)) is None:
            found.lone_masks += files
        else:
            found.layers[stems[stem]] += [Layer(name[len(stem) :], path) for path in files]
    return found


def layers_by_folder(folders: Folders, pair: Pairer, options: DataOptions) -> dict[str, Layered]:
    """Find masks in a folder for each class: masks/train/road, or masks/road/train."""
    splits = {}
    for split, (images, masks) in folders.items():
        if masks is None:
            continue
        files = without_arrays(files_to_pair(images, masks)[0])
        found = splits[split] = Layered(masks, by_name(images, files))
        for folder in subfolders(masks).values() if masks != images and masks.is_dir() else ():
            if inner := (split_folders(folder) or {split: folder}).get(split):
                pairing = pair(images, inner)
                several = _by_name(images, inner, pairing)
                if options.mask_suffix is not None or not several.layers:
                    single = {pair.name: [Layer("", pair.files[1])] for pair in pairing.pairs}
                    several = Layered(inner, {}, single, pairing.lone_masks, pairing.faults)
                for name, layers in several.layers.items():
                    found.layers[name] += [Layer(folder.name, layer.path) for layer in layers]
                found.lone_masks += several.lone_masks
                found.faults += several.faults
    return splits


def layers_per_image(root: Path, options: DataOptions) -> dict[str, Layered]:
    """Find ID/images with ID/masks, in `root` or its splits, unless an ID has several images."""
    images = (options.images.lower(),) if options.images else ("images", "image")
    masks = (options.masks.lower(),) if options.masks else ("masks", "mask", "labels")
    splits = ((split_word(name)[0], path) for name, path in subfolders(root).items())
    parents = [(split, path) for split, path in splits if split and not _inner(path, images)]
    found: dict[str, Layered] = {}
    for split, parent in [] if _inner(root, images) else parents or [("train", root)]:
        for folder in subfolders(parent).values():
            if (inner := _inner(folder, images)) is None:
                continue
            if len(files := list_pictures(inner)) != 1 or split_name(folder.name):
                return {}
            layered = found.setdefault(split, Layered(parent, {}))
            if (first := layered.images.setdefault(folder.name, files)) != files:
                finding = f"has the same name as {first[0].parents[1]}"
                raise DataError([Fault(str(folder), finding, "Remove or rename one of the two.")])
            if inner := _inner(folder, masks):
                layered.layers[folder.name] = [
                    Layer(f"/{path.stem.removeprefix(files[0].stem)}", path)
                    for path in list_pictures(inner)
                    if path.stem.endswith(options.mask_suffix or "")
                ]
    return found


def _inner(folder: Path, names: tuple[str, ...]) -> Path | None:
    present = subfolders(folder)
    return next((present[name] for name in names if name in present), None)


def layer_key(name: str) -> str:
    """Return the key in `Layers.ids` of a class's name or number."""
    return f"#{int(name)}" if name.isdecimal() else plain(name)


def _id_of(label: str, how: Layers) -> int:
    """Return the value to draw for a label, with or without its count, or -1 if it has none."""
    ids, uncounted = how.ids or {}, label if how.in_folders else COUNT.sub("", label)
    return ids.get(layer_key(label), ids.get(layer_key(uncounted), -1))


def composed(layout: Layout, found: Mapping[str, Layered], options: DataOptions) -> Layout:
    """Return the layout with each image's layers made into one mask, as its source says."""
    splits, empty, how = dict(layout.splits), [], layout.source.layers or Layers()
    every = (layer for split in found.values() for layer in chain(*split.layers.values()))
    ids = {label: _id_of(label, how) for label in {layer.label for layer in every}}
    if how.ids is not None and (unknown := sorted(label for label in ids if ids[label] < 0)):
        listed = (layout.table and layout.table.file) or "the list of classes"
        finding = f"has masks of {some(unknown)}, which {listed} doesn't have"
        folder = next(iter(found.values())).folder
        raise DataError([Fault(str(folder), finding, "Add those classes, or rename the masks.")])

    def mask(image: Path, layers: list[Layer]) -> Path | MaskSource:
        files = tuple(layer.path for layer in layers)
        if how.ids is None:
            return files[0] if len(files) == 1 else ObjectLayers(image, files)
        values = tuple(ids[layer.label] for layer in layers)
        return ClassLayers(image, files, values, options.threshold)

    for split, layered in found.items():
        pairing = splits[split] = Pairing(lone_masks=layered.lone_masks, faults=layered.faults)
        for name, files in layered.images.items():
            image, layers = pairing.only(files), layered.layers.get(name)
            if layers is None and not (how.blanks and layered.layers and not options.skip_unpaired):
                pairing.lone_images.append(image)
            else:
                pairing.pairs.append(Pair(name, image, mask(image, layers or [])))
                empty += [image] * (layers is None)
    note = "Where an image has several masks, they are united." if how.ids is None else SMALLER_WINS
    warning = (
        f"{len(empty)} image(s) have no mask of any class, and count as background: "
        f"{some(empty, 3)}. To leave them out, set skip_unpaired=True."
    )
    return replace(layout, splits=splits, notes=[note], warnings=[warning] * bool(empty))
