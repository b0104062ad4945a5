"""Match the images in one folder with the masks in another, by a `PairingRule`."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path

from fastai_ext.data.formats.layout import Pairing
from fastai_ext.data.listing import READABLE_SUFFIXES, list_files, list_pictures, without_arrays
from fastai_ext.data.manifest import PairingRule
from fastai_ext.data.pair import Pair
from fastai_ext.data.words import words_in

__all__ = [
    "Folders",
    "Named",
    "Pairer",
    "by_name",
    "divided",
    "files_to_pair",
    "key_of",
    "name_words",
    "pair_folders",
    "pair_names",
    "pair_splits",
    "without_extension",
]

Named = dict[str, list[Path]]  # files by their path in a folder, less the extension
Folders = dict[str, tuple[Path, Path | None]]  # each split's images, and its masks if it has any
Pairer = Callable[[Path, Path], Pairing]  # given the folders of images and of masks


def by_name(folder: Path, files: Iterable[Path]) -> Named:
    """Group files by their path in `folder`, less the extension."""
    named, depth = defaultdict(list), len(folder.parts)
    for path in files:
        # macOS stores an accent apart from its letter.
        name = unicodedata.normalize("NFC", "/".join([*path.parts[depth:-1], path.stem]))
        named[name].append(path)
    return dict(named)


def files_to_pair(image_folder: Path, mask_folder: Path) -> tuple[list[Path], list[Path]]:
    """List both folders. Predictions count only in a folder of masks, as pseudo-labels."""
    images = list_files(image_folder)
    if image_folder == mask_folder:
        return images, images
    if mask_folder.is_relative_to(image_folder):
        images = [path for path in images if not path.is_relative_to(mask_folder)]
    masks = list_files(mask_folder, predictions=True)
    if image_folder.is_relative_to(mask_folder):
        masks = [path for path in masks if not path.is_relative_to(image_folder)]
    return images, masks


def pair_splits(folders: Folders, pair: Pairer) -> dict[str, Pairing]:
    """Pair each split's folders."""
    return {
        split: pair(images, masks) if masks else Pairing(lone_images=list_pictures(images))
        for split, (images, masks) in folders.items()
    }


def pair_folders(
    image_folder: Path, mask_folder: Path, match: Callable[[Named, Named], Pairing]
) -> Pairing:
    """List two folders, which may be one, and `match` their names.

    An array may be a stray, so arrays count only if the other files leave something over.
    """
    together, pairings = image_folder == mask_folder, []
    choices = (
        [files] if (ordinary := without_arrays(files)) == files else [ordinary, files]
        for files in files_to_pair(image_folder, mask_folder)
    )
    for images, masks in (zip if together else product)(*choices):
        pairing = match(by_name(image_folder, images), by_name(mask_folder, masks))
        pairing.has_spare_files = len(masks) > len(pairing.pairs) * (1 + together)
        if pairing.pairs and not (pairing.lone_images or pairing.lone_masks):
            return pairing
        pairings.append(pairing)
    return max(pairings, key=lambda pairing: len(pairing.pairs))


def pair_names(rule: PairingRule, together: bool, images: Named, masks: Named) -> Pairing:
    """Pair the names that the rule makes equal. If `together`, both sides list one folder."""
    if together:
        images, masks = divided(images, rule)
    masks_by_key: Named = {}
    for name, files in masks.items():
        if not (together or rule.by_words or name in images):
            name = without_extension(name)
        if name.endswith(rule.mask_suffix):
            key = key_of(name, rule, is_mask=True)
            masks_by_key[key] = [*masks_by_key.get(key, ()), *files] if rule.by_words else files
    pairing = Pairing(rule=rule)
    for name, files in images.items():
        if (key := key_of(name, rule, is_mask=False)) in masks_by_key and key != "/":
            image = pairing.only(without_arrays(files))
            mask = pairing.only(without_arrays(masks_by_key.pop(key)))
            pairing.pairs.append(Pair(name, image, mask))
        else:
            pairing.lone_images += files
    pairing.lone_masks = sorted(path for files in masks_by_key.values() for path in files)
    return pairing


def divided(named: Named, rule: PairingRule) -> tuple[Named, Named]:
    """Divide one folder's files into images and masks."""
    images: Named = {}
    masks: Named = {}
    for name, files in named.items():
        for path in files:
            is_mask = name.endswith(rule.mask_suffix)
            if rule.by_words:
                is_mask = not {*name_words(name), path.suffix.lower()}.isdisjoint(rule.marks)
            (masks if is_mask else images).setdefault(name, []).append(path)
    return images, masks


def key_of(name: str, rule: PairingRule, *, is_mask: bool) -> str:
    """Return the part of a name that an image and its mask share."""
    if not rule.by_words:
        return name.removesuffix(rule.mask_suffix if is_mask else rule.image_suffix)
    dropped = rule.mask_words if is_mask else rule.image_words
    kept = (word for word in name_words(name) if word not in dropped)
    return f"{name.rpartition('/')[0]}/{' '.join(kept)}"


def name_words(name: str) -> list[str]:
    """Return the words of a file's name, without its folders'."""
    return words_in(name.rpartition("/")[2])


def without_extension(name: str) -> str:
    """Cut the image's extension from a mask's name, as in `photo.jpg.png`."""
    stem, extension = os.path.splitext(name)
    return stem if extension.lower() in READABLE_SUFFIXES else name
