"""Fit a `Preprocessing` to the bands and the depth of a training split."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

from fastai_ext.data.formats.nnunet import ChannelFiles
from fastai_ext.data.levels import extremes, pooled_levels
from fastai_ext.data.listing import READABLE_SUFFIXES
from fastai_ext.data.splits import CheckedSplit, Split
from fastai_ext.errors import InputError
from fastai_ext.imaging.decoding import CHANNELS, PixelType, deep_pixel_type
from fastai_ext.imaging.preprocessing import DARK, IMAGENET, Levels, Preprocessing

__all__ = [
    "fitted",
    "has_channel_files",
    "levels_of",
    "needs_levels",
    "pixel_type_of",
    "source_size_of",
]


def levels_of(split: CheckedSplit) -> Levels | None:
    """Return the range of each band from a split's scan, or None if it has no deep file."""
    white = split.byte_white
    if not (sketches := [facts.sketch for facts in split.facts if facts.deep]):
        return None if white == 1 else ((0.0, white),) * split.bands
    levels = pooled_levels(sketches)
    if len(sketches) == len(split.facts):
        return levels
    shared = tuple((min(low, 0.0), max(high, white)) for low, high in levels)
    least = min(_coverage(levels, shared), _coverage(((0, white),) * len(shared), shared))
    if split.is_early and least < DARK:  # any other such set is refused as it is opened
        warnings.warn(
            f"{len(sketches)} of {len(split.facts)} images are deeper than a byte, and on another "
            "scale than the rest, so one kind will be flat. Save them all with one depth.",
            stacklevel=2,
        )
    return shared


def needs_levels(split: CheckedSplit) -> bool:
    """Return whether a split's files have values outside 0-1."""
    sketches = [facts.sketch for facts in split.facts if facts.deep]
    low, high = extremes(sketches) if sketches else (0, 1)
    return low < 0 or high > 1


def has_channel_files(split: CheckedSplit) -> bool:
    """Return whether a split's images have a file for each band."""
    pairs = split.pairs if isinstance(split, Split) else ()
    return any(isinstance(pair.image_source, ChannelFiles) for pair in pairs)


def pixel_type_of(split: CheckedSplit) -> PixelType | None:
    """Return how a split's first deep image is stored, if it has one and that is a usual type."""
    pairs = split.pairs if isinstance(split, Split) else ()
    deep = (pair.image for pair, facts in zip(pairs, split.facts, strict=False) if facts.deep)
    files = (path for path in deep if path.suffix.lower() in READABLE_SUFFIXES)
    return next(map(deep_pixel_type, files), None)


def _coverage(data: Levels, given: Levels) -> float:
    """Return the overlap of two ranges as a fraction of their union, for the best band."""
    return max(
        (min(one[1], other[1]) - max(one[0], other[0]))
        / (max(one[1], other[1]) - min(one[0], other[0]))
        for one, other in zip(data, given, strict=False)
    )


def source_size_of(splits: Iterable[CheckedSplit]) -> int | None:
    """Return the images' shorter side if all have one size, whichever way up."""
    sizes = {tuple(sorted(shape)) for split in splits for shape in split.shapes}
    return int(sizes.pop()[0]) if len(sizes) == 1 else None


def fitted(
    preprocessing: Preprocessing, split: CheckedSplit, stretch: bool | None = None
) -> Preprocessing:
    """Return `preprocessing` with the split's bands, and its levels where they are wanted.

    Unless `stretch` decides, a normalisation that the user gave stays as it is for RGB that fills
    enough of 0-1.

    Raises:
        InputError: The preprocessing was made for another number of bands.
    """
    bands = CHANNELS if preprocessing.rgb_only else split.bands
    if preprocessing.bands != bands and (preprocessing.levels or preprocessing.bands != CHANNELS):
        raise InputError(
            f"The preprocessing is for {preprocessing.bands} bands, but the images have {bands}. "
            f"Build the model with in_channels={bands}."
        )
    result, levels = preprocessing.for_bands(bands), levels_of(split)
    reading = split.byte_white, split.is_early
    if split.facts and (result.byte_white, result.early_tiffs) != reading:
        result = replace(result, byte_white=split.byte_white, early_tiffs=split.is_early)
    whole = ((0.0, 1.0),) * bands
    is_flat = split.facts and _coverage(levels or whole, result.levels or whole) < DARK
    if stretch is None:
        stretch = (
            preprocessing is IMAGENET or bands != CHANNELS or needs_levels(split) or bool(is_flat)
        )
    elif not stretch and result.levels is None:
        return result
    if stretch and result.levels is None and levels is not None:
        return replace(result, levels=levels[:bands])
    if is_flat:
        warnings.warn(
            "The images' range is far from the one that is normalised, so the model sees them "
            "flat. For a new model, leave the levels out, or in a config set data.levels=auto.",
            stacklevel=3,
        )
    return result
