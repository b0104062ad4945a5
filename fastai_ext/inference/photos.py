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
from fastai_ext.data.held_out import group_in, group_pattern
from fastai_ext.data.relatives import find_groups, signature
from fastai_ext.data.scan import image_digest
from fastai_ext.data.seen import short_digest, without_drafts
from fastai_ext.data.splits import CheckedSplit, Split
from fastai_ext.errors import DataError, Fault, InputError, printable
from fastai_ext.imaging.card import ImageSet, ModelCard
from fastai_ext.imaging.preprocessing import as_array
from fastai_ext.inference.inputs import ImageMismatch, as_image, scene_fault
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
    if scene_fault(image.shape[1:], card.preprocessing):
        finding = "is far larger than the labelled images, and may show many of them at once."
        remedy = "Shrink it if it is the same kind of view, or else set data.size=native."
        return [Fault(str(files[0]), finding, remedy)]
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
    pairs = (pair for split in splits.values() if isinstance(split, Split) for pair in split.pairs)
    masks = {os.path.realpath(mask) for pair in pairs for mask in pair.files[1:]}
    names = find_images(
        [folder], folder, card.preprocessing.bands, channel_files=card.channel_files
    )
    return {files: name for files, name in names.items() if os.path.realpath(files[0]) not in masks}


def _is_held_out(
    own: list[tuple[str, bytes]], held: list[tuple[str, bytes]], group: str | None
) -> np.ndarray:
    """Return whether each image is one of `held` or a relative, by its pixels or by its name."""
    names, marks = zip(*own, *held, strict=True)
    groups, prints = find_groups(marks, names), list(map(fingerprint, marks))
    found = np.isin(groups[: len(own)], groups[len(own) :])
    found |= is_among(prints[: len(own)], prints[len(own) :])
    if group is not None:
        named = [group_in(name, group_pattern(group)).rpartition("/")[2] for name in names]
        found |= np.isin(named[: len(own)], [*filter(None, named[len(own) :])])
    return found


def open_photos(
    folder: PathLike, card: ModelCard, splits: Mapping[str, CheckedSplit], group: str | None = None
) -> Photos:
    """Read every image in `folder`, and keep those that have no mask in `splits` and leak no score.

    `group` is the data's pattern for the patient or the video in a name, if it has one.

    Raises:
        DataError: Some can't be read, or don't fit the model.
        InputError: The folder has no image.
    """
    names = _listed(folder := Path(folder).expanduser(), card, splits)
    if not names:
        raise InputError(printable(f"There are no images in {folder}. Check the path."))
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        examined = pool.map(partial(_examine, card=card), names)
        results = list(track(examined, len(names), "Checking unlabelled images"))
    if faults := [fault for result in results if isinstance(result, list) for fault in result]:
        raise DataError(faults)
    found = [result for result in results if isinstance(result, tuple)]
    own = [(names[photo.files].with_suffix("").as_posix(), marks) for photo, marks in found]
    is_held = _is_held_out(own, [*_held_out(splits, card)], group)
    free = [photo for (photo, _), is_known in zip(found, is_held, strict=True) if not is_known]
    labelled = without_drafts(splits["train"]).fingerprints
    has_mask = is_among([photo.fingerprint for photo in free], labelled)
    usable = [photo for photo, is_known in zip(free, has_mask, strict=True) if not is_known]
    return Photos(folder, usable, len(found) - len(free), len(free) - len(usable))
