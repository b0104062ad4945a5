"""Tell which of a split's images a model has seen, and leave them out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.fingerprints import is_among
from fastai_ext.data.predicted import is_unchanged_prediction
from fastai_ext.data.splits import CheckedSplit, Split
from fastai_ext.errors import InputError
from fastai_ext.imaging.card import ImageSet

__all__ = [
    "AllSeenError",
    "are_among",
    "images_of",
    "seen_in",
    "short_digest",
    "unseen",
    "without_drafts",
    "without_seen",
]


class AllSeenError(InputError):
    """A model was trained on every image that it was to be judged on."""


def short_digest(digest: str) -> str:
    """Return as much of the scan's digest as an `ImageSet` keeps."""
    return digest[:16]


def images_of(pairs: CheckedSplit) -> ImageSet:
    """Return the hashes of a split's images, in an order that tells nothing of their names."""
    digests = tuple(short_digest(stats.digest) for stats in pairs.facts)
    return ImageSet() | ImageSet(digests, tuple(map(bytes.hex, pairs.fingerprints)))


def without_drafts(pairs: CheckedSplit) -> CheckedSplit:
    """Return a split without the masks that a model predicted and nobody has corrected."""
    if not isinstance(pairs, Split):
        return pairs
    return pairs.subset([i for i, it in enumerate(pairs.pairs) if not is_unchanged_prediction(it)])


def are_among(pairs: CheckedSplit, images: ImageSet | None) -> list[bool]:
    """Return for each of a split's images whether it is one of `images`."""
    found = [False] * len(pairs)
    if images and images.fingerprints:
        found = is_among(pairs.fingerprints, list(map(bytes.fromhex, images.fingerprints)))
    digests = set(images.digests if images else ())
    for place, stats in enumerate(pairs.facts):
        found[place] |= short_digest(stats.digest) in digests
    return found


def seen_in(splits: Mapping[str, Any], trained_on: ImageSet) -> ImageSet:
    """Return what counts as seen in some data: not a mere look-alike of its own training images.

    The data's own split stands, and opening the data has reported such images.
    """
    if not isinstance(train := splits.get("train"), CheckedSplit) or not trained_on.fingerprints:
        return trained_on
    return trained_on - ImageSet(fingerprints=images_of(train).fingerprints)


def without_seen(dataset: SegmentationData, trained_on: ImageSet) -> SegmentationData:
    """Return a data set whose validation split lacks what its model saw in other training.

    Raises:
        AllSeenError: Nothing is left to validate on.
    """
    if "val" not in dataset.splits or trained_on == ImageSet():
        return dataset
    elsewhere = trained_on - images_of(checked_split(dataset, "train"))
    if (kept := unseen(val := checked_split(dataset, "val"), elsewhere, "val")) is val:
        return dataset
    note = f"{len(val) - len(kept)} val image(s) are left out, since the model was trained on them."
    return replace(dataset, splits={**dataset.splits, "val": kept}, notes=[*dataset.notes, note])


def unseen(pairs: CheckedSplit, trained_on: ImageSet | None, split: str) -> CheckedSplit:
    """Return a split without the images that a model was trained on.

    Raises:
        AllSeenError: No image is left.
    """
    if not any(is_seen := are_among(pairs, trained_on)):
        return pairs
    if all(is_seen):
        raise AllSeenError(
            f"The model was trained on all of these {len(pairs)} {split} image(s), so their score "
            "would say nothing of new ones. Use other images."
        )
    return pairs.subset([place for place in range(len(pairs)) if not is_seen[place]])
