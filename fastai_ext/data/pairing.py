"""Match the images in one folder with the masks in another."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from fastai_ext.data.masks import MaskFile, MaskSource, file_key
from fastai_ext.errors import Fault
from fastai_ext.images import IMAGE_SUFFIXES, read_image

__all__ = ["ImageSource", "Pair", "Pairing", "is_hidden", "list_images", "pair_files"]


class ImageSource(Protocol):
    """An image that isn't one whole image file. It must be hashable and picklable."""

    def read(self) -> np.ndarray:
        """Return the pixels as `read_image` would, or raise a `DataError`."""

    def cache_key(self) -> Sequence[object]:
        """Return plain values that change whenever `read` would return something else."""


class Pair(NamedTuple):
    """An image, its mask, and their name: the image's path in its folder, less the extension."""

    name: str
    image: Path
    mask: Path | MaskSource
    image_source: ImageSource | None = None  # then `image` is only the file that errors name

    def read_image(self) -> np.ndarray:
        """Return the image's `(H,W,C)` pixels."""
        return read_image(self.image) if self.image_source is None else self.image_source.read()

    def cache_key(self) -> list[object]:
        """Identify the present content of the image and the mask."""
        image = file_key(self.image) if self.image_source is None else self.image_source.cache_key()
        return [*image, *self.mask_source.cache_key()]

    @property
    def mask_source(self) -> MaskSource:
        """The mask as something that can be read, whether or not it is a file."""
        return MaskFile(self.mask) if isinstance(self.mask, Path) else self.mask

    @property
    def files(self) -> list[Path]:
        """The image, and the mask if it is a file."""
        return [part for part in (self.image, self.mask) if isinstance(part, Path)]


@dataclass
class Pairing:
    """The pairs that were found, and the files that were left over."""

    pairs: list[Pair] = field(default_factory=list)
    lone_images: list[Path] = field(default_factory=list)
    lone_masks: list[Path] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def is_hidden(name: str) -> bool:
    """Return whether a file or folder is one that systems and tools leave beside the data."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def list_images(folder: Path) -> list[Path]:
    """Return the image files at any depth under `folder`, sorted, following links."""
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        found += [
            Path(parent, name)
            for name in sorted(files)
            if not is_hidden(name) and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
        ]
    return found


def _by_name(folder: Path) -> dict[str, list[Path]]:
    files, depth = defaultdict(list), len(folder.parts)
    for path in list_images(folder):
        # macOS stores an accent apart from its letter.
        files[unicodedata.normalize("NFC", "/".join([*path.parts[depth:-1], path.stem]))].append(
            path
        )
    return files


def _without_extension(name: str) -> str:
    """Cut the image's extension from a mask's name, as in `photo.jpg.png`."""
    stem, extension = os.path.splitext(name)
    return stem if extension.lower() in IMAGE_SUFFIXES else name


def _shared_ending(names: Iterable[str]) -> str:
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

    The two folders may be one, if the masks have a suffix.
    """
    images, masks = _by_name(image_folder), _by_name(mask_folder)
    together = image_folder == mask_folder
    if not together and any(name not in images for name in masks):
        masks = {
            name if name in images else _without_extension(name): files
            for name, files in masks.items()
        }
    if not image_suffix and not _suffix_votes(images, masks):
        image_suffix = _shared_ending(images)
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
        for first, *twins in (files, masks[mask_name]):
            if twins:
                finding = f"has the same name as {twins[0].name}"
                result.faults.append(Fault(str(first), finding, "Remove or rename one of the two."))
        result.pairs.append(Pair(name, files[0], masks[mask_name][0]))
    result.lone_masks = sorted(path for name in unused for path in masks[name])
    return result
