"""Find the images without masks that a model may learn from."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fastai_ext.base.devices import usable_cores
from fastai_ext.base.files import PathLike
from fastai_ext.base.progress import track
from fastai_ext.data.fingerprints import fingerprint, is_among
from fastai_ext.data.relatives import find_groups, signature
from fastai_ext.data.scan import image_digest
from fastai_ext.data.seen import short_digest
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import DataError, Fault, InputError, printable
from fastai_ext.imaging.card import ImageSet, ModelCard
from fastai_ext.imaging.preprocessing import as_array
from fastai_ext.inference.inputs import ImageMismatch, as_image
from fastai_ext.inference.sources import Files, find_images, read_channels

__all__ = ["Photo", "Photos", "open_photos", "read_photo"]


class Photo(NamedTuple):
    """An image without a mask, and the hashes by which it is known again."""

    files: Files
    shape: tuple[int, int]
    digest: str
    fingerprint: bytes


@dataclass(frozen=True)
class Photos:
    """The usable images of a folder, and how many others it has."""

    folder: Path
    usable: list[Photo]
    n_held_out: int  # those of val and test, and their relatives
    n_labelled: int  # those that train has too

    @property
    def images(self) -> ImageSet:
        """The hashes of the usable images."""
        hashes = ((photo.digest, photo.fingerprint.hex()) for photo in self.usable)
        return ImageSet() | ImageSet(*zip(*hashes, strict=True))

    def __str__(self) -> str:
        return (
            f"{self.folder} has {len(self.usable)} unlabelled image(s) to learn from. Left out: "
            f"{self.n_held_out} of val or test or related to those, and {self.n_labelled} that "
            "have a mask in train."
        )


def read_photo(files: Files, card: ModelCard) -> Tensor:
    """Return a `(C,H,W)` image, as the card's model takes it."""
    image = read_channels(files) if len(files) > 1 else files[0]
    return as_image(image, card.preprocessing, channel_files=card.channel_files)


def _signature(image: Tensor) -> bytes:
    pixels = image.detach().cpu()
    return signature(
        np.ascontiguousarray(as_array(pixels.float() if pixels.itemsize > 1 else pixels))
    )


def _examine(files: Files, card: ModelCard) -> tuple[Photo, bytes] | list[Fault]:
    try:
        image = read_photo(files, card)
    except DataError as error:
        return list(error.faults)
    except ImageMismatch as error:
        return [Fault(str(files[0]), f"doesn't fit the model. {error}", "Move it away.")]
    marks, digest = _signature(image), short_digest(image_digest(as_array(image)))
    return Photo(files, (image.shape[1], image.shape[2]), digest, fingerprint(marks)), marks


def _held_out(splits: Mapping[str, CheckedSplit], card: ModelCard) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the signature of each image that scores the model."""
    for split in (split for name, split in splits.items() if name != "train"):
        for index in range(len(split)):
            yield split.pair_name(index), _signature(split[index][0])
        for path in split.image_paths if split.is_region else ():  # a strip stands for its image
            yield path.stem, _signature(read_photo((path,), card))


def _listed(folder: Path, card: ModelCard, splits: Mapping[str, CheckedSplit]) -> dict[Files, Path]:
    """Return each image's name. A folder that also holds the data's masks doesn't offer those."""
    if not folder.is_dir():
        raise InputError(printable(f"{folder} is no folder. Name a folder of unlabelled images."))
    pairs = (
        pair for split in splits.values() if split.facts for pair in vars(split).get("pairs", ())
    )
    masks = {os.path.realpath(mask) for pair in pairs for mask in pair.files[1:]}
    names = find_images(
        [folder], folder, card.preprocessing.bands, channel_files=card.channel_files
    )
    return {files: name for files, name in names.items() if os.path.realpath(files[0]) not in masks}


def open_photos(folder: PathLike, card: ModelCard, splits: Mapping[str, CheckedSplit]) -> Photos:
    """Read every image in `folder`, and keep those that are none of `splits`' and leak no score.

    Raises:
        DataError: Some can't be read, or don't fit the model.
        InputError: None is left.
    """
    names = _listed(folder := Path(folder).expanduser(), card, splits)
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        examined = pool.map(partial(_examine, card=card), names)
        results = list(track(examined, len(names), "Checking unlabelled images"))
    if faults := [fault for result in results if isinstance(result, list) for fault in result]:
        raise DataError(faults)
    found = [result for result in results if isinstance(result, tuple)]
    own = [(names[photo.files].with_suffix("").as_posix(), marks) for photo, marks in found]
    every = [*own, *_held_out(splits, card)]
    groups = find_groups([marks for _, marks in every], [name for name, _ in every]) if own else []
    held = set(groups[len(own) :])
    free = [photo for (photo, _), group in zip(found, groups, strict=False) if group not in held]
    prints = [fingerprint(marks) for _, marks in every[len(own) :]]
    is_held = is_among([photo.fingerprint for photo in free], prints)
    free = [photo for photo, is_known in zip(free, is_held, strict=True) if not is_known]
    has_mask = is_among([photo.fingerprint for photo in free], splits["train"].fingerprints)
    usable = [photo for photo, is_known in zip(free, has_mask, strict=True) if not is_known]
    photos = Photos(folder, usable, len(found) - len(free), len(free) - len(usable))
    if not usable:
        raise InputError(printable(f"{photos} Add other images, or train without unlabelled ones."))
    return photos
