"""Match the images in one folder with the masks in another."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from fastai_ext.data.listing import READABLE_SUFFIXES, is_array, is_hidden, list_files, list_images
from fastai_ext.data.pair import Pair
from fastai_ext.data.samples import look_like_masks
from fastai_ext.data.words import says_labels, words_in
from fastai_ext.errors import Fault

__all__ = [
    "Pairing",
    "by_name",
    "files_to_pair",
    "is_hidden",
    "list_images",
    "pair_files",
    "shared_ending",
]

Named = dict[str, list[Path]]
_JPEG = {".jpg", ".jpeg", ".jpe", ".jfif"}


@dataclass
class Pairing:
    """The pairs that were found, and the files that were left over."""

    pairs: list[Pair] = field(default_factory=list)
    lone_images: list[Path] = field(default_factory=list)
    lone_masks: list[Path] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    has_spare_files: bool = False  # whether the masks' folder has files that are in no pair
    note: str | None = None  # how the files were matched, if not by their stems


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


def _without_extension(name: str) -> str:
    """Cut the image's extension from a mask's name, as in `photo.jpg.png`."""
    stem, extension = os.path.splitext(name)
    return stem if extension.lower() in READABLE_SUFFIXES else name


def shared_ending(names: Iterable[str]) -> str:
    """Return the last word, such as `_sat`, if all the names end in it."""
    matches = (re.search(r"[_.-][^\W\d_]\w*?$", name) for name in names)
    endings = {match[0] if match else "" for match in matches}
    last_words = {re.sub(r".*(?=[_.-])", "", ending) for ending in endings}
    return last_words.pop() if len(last_words) == 1 else ""


def _suffix_votes(images: Iterable[str], masks: Iterable[str]) -> Counter[str]:
    """Count, for each suffix, the images that it would give a mask."""
    stems = set(images)
    return Counter(
        mask[cut:]
        for mask in masks
        for cut in range(mask.rfind("/") + 2, len(mask) + 1)
        # A cut inside a number would pair image 1 with mask 10.
        if mask[:cut] in stems and not mask[cut : cut + 1].isdigit()
    )


def pair_files(
    image_folder: Path, mask_folder: Path, *, mask_suffix: str | None = None, image_suffix: str = ""
) -> Pairing:
    """Pair by relative path and whole stem. The masks' suffix is inferred unless it is given.

    If that pairs nothing, names may differ in a word, as `image_7` and `gt_7` do. The two folders
    may be one, if a word or the extension tells the masks apart.
    """
    together, pairings = image_folder == mask_folder, []
    image_choices, mask_choices = map(_choices, files_to_pair(image_folder, mask_folder))
    for image_files, mask_files in (zip if together else product)(image_choices, mask_choices):
        images, masks = by_name(image_folder, image_files), by_name(mask_folder, mask_files)
        pairing = _by_suffix(images, masks, mask_folder, together, mask_suffix, image_suffix)
        if not pairing.pairs:
            if together:
                images, masks = _told_apart(images)
            suffix = mask_suffix or ""
            masks = {name: files for name, files in masks.items() if name.endswith(suffix)}
            pairing = _by_words(images, masks) or pairing
        pairing.has_spare_files = len(mask_files) > len(pairing.pairs) * (1 + together)
        if pairing.pairs and not (pairing.lone_images or pairing.lone_masks):
            return pairing
        pairings.append(pairing)
    return max(pairings, key=lambda pairing: len(pairing.pairs))


def _choices(files: list[Path]) -> list[list[Path]]:
    """Return the files without arrays and then with them, since an array may be a stray."""
    ordinary = [path for path in files if not is_array(path)]
    return [ordinary, files] if 0 < len(ordinary) < len(files) else [files]


def _words(name: str) -> list[str]:
    return words_in(name.rpartition("/")[2])


def _told_apart(named: Named) -> tuple[Named, Named]:
    """Divide one folder's files into images and masks: by a word, or else by their extensions."""
    counts = Counter(word for name in named for word in set(_words(name)))
    marks = {word for word, count in counts.items() if count < len(named) and says_labels(word)}
    masks = {name: files for name, files in named.items() if marks & set(_words(name))}
    if 4 * len(masks) > len(named):
        return {name: files for name, files in named.items() if name not in masks}, masks
    twins = defaultdict(list)
    for path in (path for files in named.values() if len(files) > 1 for path in files):
        twins[path.suffix.lower()].append(path)
    endings = {ending for ending in twins.keys() - _JPEG if look_like_masks(twins[ending])}
    images: Named = {}
    masks = {}
    for name, files in named.items():
        for path in files:
            (masks if path.suffix.lower() in endings else images).setdefault(name, []).append(path)
    return images, masks


def _by_words(images: Named, masks: Named) -> Pairing | None:
    """Pair names that are equal but for the words which mark nearly all of one side."""
    image_words, mask_words = (
        Counter(word for name in side for word in set(_words(name))) for side in (images, masks)
    )

    def keys(side: Named, own: Counter[str], other: Counter[str]) -> dict[tuple[str, ...], str]:
        common = {word for word, count in own.items() if count > 0.75 * len(side)}
        marks = {word for word in common if word.isalpha() and word not in other}
        return {
            (name.rpartition("/")[0], *(word for word in _words(name) if word not in marks)): name
            for name in side
        }

    image_keys = keys(images, image_words, mask_words)
    mask_keys = keys(masks, mask_words, image_words)
    if len(image_keys) < len(images) or len(mask_keys) < len(masks):
        return None
    result = Pairing()
    for key, name in image_keys.items():
        if any(key) and key in mask_keys:
            _add_pair(result, name, images[name], masks[mask_keys.pop(key)])
        else:
            result.lone_images += images[name]
    if not result.pairs:
        return None
    result.lone_masks = sorted(path for name in mask_keys.values() for path in masks[name])
    image, mask = result.pairs[0].files
    result.note = f"Files are paired as {image.name} is with its mask {mask.name}."
    return result


def _add_pair(result: Pairing, name: str, images: list[Path], masks: list[Path]) -> None:
    chosen = []
    for files in (images, masks):
        first, *twins = _choices(files)[0]
        if twins:
            finding = f"has the same name as {twins[0].name}"
            result.faults.append(Fault(str(first), finding, "Remove or rename one of the two."))
        chosen.append(first)
    result.pairs.append(Pair(name, chosen[0], chosen[1]))


def _by_suffix(
    images: Named,
    masks: Named,
    mask_folder: Path,
    together: bool,
    mask_suffix: str | None,
    image_suffix: str,
) -> Pairing:
    if not together and any(name not in images for name in masks):
        masks = {
            name if name in images else _without_extension(name): files
            for name, files in masks.items()
        }
    if not image_suffix and not _suffix_votes(images, masks):
        image_suffix = shared_ending(images)
    stems = {name: name.removesuffix(image_suffix) for name in images}
    result = Pairing()
    if mask_suffix is None:
        votes = _suffix_votes(stems.values(), masks)
        if together:
            del votes[""]
        best = [suffix for suffix, count in votes.items() if count == max(votes.values())]
        if len(best) > 1:
            finding = f"has several masks for each image, with the suffixes {sorted(best)}"
            result.faults.append(Fault(str(mask_folder), finding, "Choose one with mask_suffix."))
        mask_suffix = best[0] if best else "_mask" if together else ""
    mask_suffix = _without_extension("x" + mask_suffix)[1:]

    unused = {name for name in masks if name.endswith(mask_suffix)}
    for name, files in images.items():
        if together and name.endswith(mask_suffix):
            continue
        mask_name = stems[name] + mask_suffix
        unused.discard(mask_name)
        if mask_name not in masks:
            result.lone_images += files
            continue
        _add_pair(result, name, files, masks[mask_name])
    result.lone_masks = sorted(path for name in unused for path in masks[name])
    return result
