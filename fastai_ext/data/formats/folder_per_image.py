"""A folder for each image, with `images` and `masks` in it, as in the 2018 Data Science Bowl."""

import os
from pathlib import Path

from fastai_ext.data.discover.pairing import Pairing
from fastai_ext.data.formats.layer_classes import Layer, Layered, compose_layers
from fastai_ext.data.formats.layout import Layout, Search, split_name, split_word, subfolders
from fastai_ext.data.layers import ObjectLayers
from fastai_ext.data.listing import list_images
from fastai_ext.data.pair import Pair
from fastai_ext.data.words import words_in
from fastai_ext.errors import DataError, Fault

__all__ = ["read"]


def read(search: Search) -> Layout | None:
    """Read ID/images with ID/masks, in the set's folder or in those of its splits."""
    images = (search.images.lower(),) if search.images else ("images", "image")
    masks = (search.masks.lower(),) if search.masks else ("masks", "mask", "labels")
    folders = subfolders(search.root)
    if _inner(search.root, images):
        return None
    splits = ((split_word(name)[0], path) for name, path in folders.items())
    parents = [(split, path) for split, path in splits if split and not _inner(path, images)]
    found: dict[str, Layered] = {}
    for split, parent in parents or [("train", search.root)]:
        for folder in subfolders(parent).values():
            if (inner := _inner(folder, images)) is None:
                continue
            if len(files := list_images(inner)) != 1 or split_name(folder.name):
                return None
            own = found.setdefault(split, Layered(parent, {}, {}))
            if own.images.setdefault(folder.name, files) != files:
                finding = f"has the same name as {own.images[folder.name][0].parents[1]}"
                raise DataError([Fault(str(folder), finding, "Remove or rename one of the two.")])
            if layers := _inner(folder, masks):
                paths = [
                    path
                    for path in list_images(layers)
                    if path.stem.endswith(search.mask_suffix or "")
                ]
                tags = (path.stem.removeprefix(files[0].stem) for path in paths)
                own.layers[folder.name] = [
                    Layer(f"/{tag}", path) for tag, path in zip(tags, paths, strict=True)
                ]
    layers_found = [layer for own in found.values() for layer in own.all_layers()]
    if not layers_found or sum(len(own.images) for own in found.values()) < 2:
        return None
    if any(len(words_in(layer.label)) > 4 for layer in layers_found):  # hashes
        return _united(found)
    composed = compose_layers(search, found, in_folders=False, is_needed=True)
    return composed or _united(found)


def _inner(folder: Path, names: tuple[str, ...]) -> Path | None:
    present = subfolders(folder) if os.access(folder, os.R_OK) else {}  # such as lost+found
    return next((present[name] for name in names if name in present), None)


def _united(found: dict[str, Layered]) -> Layout:
    layout = Layout("a folder for each image", notes=["The masks of each image are united."])
    for split, own in found.items():
        pairing = layout.splits[split] = Pairing()
        for name, [image] in own.images.items():
            if name in own.layers:
                files = tuple(layer.path for layer in own.layers[name])
                pairing.pairs.append(Pair(name, image, ObjectLayers(image, files)))
            else:
                pairing.lone_images.append(image)
    return layout
