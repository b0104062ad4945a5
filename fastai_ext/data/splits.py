"""One split of a data set, and what is known about its pairs before training."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset

from fastai_ext.base.targets import PartialLabel
from fastai_ext.data.changes import AnnotationWatch, read_unchanged
from fastai_ext.data.fingerprints import fingerprint
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.pair import Pair
from fastai_ext.data.relatives import signature
from fastai_ext.data.scan import SampleStats, count_values, stamp_of
from fastai_ext.errors import InputError
from fastai_ext.imaging.decoding import CHANNELS, RawMask
from fastai_ext.imaging.preprocessing import as_array, as_tensor, in_deep_units

__all__ = ["CheckedSplit", "CustomSplit", "Split", "counts_own_pixels"]


class CheckedSplit(Dataset[tuple[Tensor, Tensor]], ABC):
    """What both kinds of split offer: scanned files, and a data set of the user's own."""

    is_fixed = False  # whether a pair is the same at every read, so that it may be cached
    is_region = False  # of an image whose rest is another split, so its size says nothing of scale
    facts: Sequence[SampleStats] = ()  # the scan of each pair, where there was one
    reader: LabelScheme | None = None  # what the scanned masks were taken to mean
    groups: list[str] | None = None  # each pair's patient, video or relatives, unless all are alone
    group_ids: Sequence[str] = ()  # the same even then, since a group may go on in another split
    partial_labels: Mapping[int, PartialLabel] = {}  # of joined sets that lack some classes

    byte_white, is_early, overlapping = 1.0, False, False  # as in the `Manifest`

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def shapes(self) -> list[tuple[int, int]]:
        """Each pair's height and width."""

    @property
    @abstractmethod
    def bands(self) -> int:
        """The number of channels, which is the same in every image."""

    @property
    @abstractmethod
    def dtypes(self) -> list[tuple[torch.dtype, torch.dtype]]:
        """The types of each pair's image and mask."""

    @property
    @abstractmethod
    def fingerprints(self) -> list[bytes]:
        """Each image's fingerprint, by which a model knows what it was trained on."""

    @property
    def is_related_to_train(self) -> list[bool]:
        """Whether each image of val or test is known to have a relative in train."""
        return [False] * len(self)

    @abstractmethod
    def subset(self, indices: Sequence[int]) -> "CheckedSplit":
        """Return a split of only these pairs."""

    @property
    def image_paths(self) -> list[Path]:
        """Each image's file. It is empty if they aren't files."""
        return []

    @property
    def images_are_files(self) -> bool:
        """Whether opening one of `image_paths` gives that pair's image."""
        return False

    def stamp(self, index: int) -> int:
        """Return a number, never 0, that changes whenever a cache must read the pair again."""
        return 1

    def pair_name(self, index: int) -> str:
        """Return what a report calls a pair."""
        return f"image {index}"

    def with_partial_labels(self) -> "CheckedSplit":
        """Return a view whose masks have the `partial_labels`, where this one's are ignored."""
        return self

    def mask_to_score(self, index: int, mask: Tensor, predicted: Tensor | np.ndarray) -> Tensor:
        """Return a pair's `mask` as a prediction is scored against it. See `partial_labels`."""
        return mask

    @abstractmethod
    def class_pixels(self) -> np.ndarray:
        """Return the number of pixels of each class."""


class Split(CheckedSplit):
    """`(image, mask)` pairs: `(C,H,W)` uint8, or floats from deep files, and `(H,W)` labels."""

    is_fixed = True
    facts: list[SampleStats]
    reader: LabelScheme
    _annotations = AnnotationWatch(())  # for a split that an earlier release pickled
    _trained: Container[str] = ()

    def __init__(
        self,
        facts: Mapping[Pair, SampleStats],
        reader: LabelScheme,
        *,
        is_region: bool = False,
        groups: Mapping[Pair, str] | None = None,
        trained: Container[str] = (),
        byte_white: float = 1.0,
        is_early: bool = False,
    ) -> None:
        """`trained` are the groups that the training split has too."""
        self.is_region, self.reader, self._trained = is_region, reader, trained
        self.byte_white, self.is_early = byte_white, is_early
        self.pairs = list(facts)
        self.facts = [
            sample._replace(signature=b"", fingerprint=fingerprint(sample.signature))
            if sample.signature
            else sample
            for sample in facts.values()
        ]
        self._set_groups([groups[pair] for pair in facts] if groups else [])
        self._annotations = AnnotationWatch({pair.annotation for pair in facts if pair.annotation})

    def _set_groups(self, ids: list[str]) -> None:
        self.group_ids, self.groups = ids, ids if len(set(ids)) < len(ids) else None

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pair, facts = self.pairs[index], self.facts[index]
        self._annotations.check(pair.annotation)
        image, stored, stamp = read_unchanged(pair, facts)
        if stamp != facts.stamp:  # it was only touched, and needn't be compared again
            self.facts[index] = facts._replace(stamp=stamp)
        mask = self._mask(index, stored)
        return as_tensor(in_deep_units(image, self.byte_white)), torch.from_numpy(mask)

    def _reader_of(self, index: int) -> LabelScheme:
        return self.reader

    def _mask(self, index: int, stored: RawMask) -> np.ndarray:
        pair, facts, reader = self.pairs[index], self.facts[index], self._reader_of(index)
        mask = reader.read(stored, facts, pair.mask_source.name)
        if facts.no_data and not self.is_early:
            mask[pair.survey().no_data] = reader.ignore_index
        return mask

    def subset(self, indices: Sequence[int]) -> "Split":
        part, ids = copy(self), self.group_ids
        part.pairs = [self.pairs[index] for index in indices]
        part.facts = [self.facts[index] for index in indices]
        part._set_groups([ids[index] for index in indices] if ids else [])
        return part

    @property
    def fingerprints(self) -> list[bytes]:
        return [facts.fingerprint for facts in self.facts]

    @property
    def is_related_to_train(self) -> list[bool]:
        return [group in self._trained for group in self.group_ids] or [False] * len(self)

    def stamp(self, index: int) -> int:
        self._annotations.check(self.pairs[index].annotation)
        return stamp_of(self.pairs[index])

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(facts.height, facts.width) for facts in self.facts]

    @property
    def bands(self) -> int:
        return self.facts[0].bands if self.facts else CHANNELS

    @property
    def dtypes(self) -> list[tuple[torch.dtype, torch.dtype]]:
        mask = torch.from_numpy(np.empty(0, self.reader.dtype)).dtype
        of_bytes = torch.uint8 if self.byte_white == 1 else torch.float32
        return [(torch.float32 if facts.deep else of_bytes, mask) for facts in self.facts]

    @property
    def image_paths(self) -> list[Path]:
        return [pair.image for pair in self.pairs]

    @property
    def images_are_files(self) -> bool:
        return self.byte_white == 1 and all(pair.image_source is None for pair in self.pairs)

    def pair_name(self, index: int) -> str:
        return self.pairs[index].name

    def _label_pixels(self) -> Counter[int | None]:
        totals = Counter[int | None]()
        for index, facts in enumerate(self.facts):
            reader = self._reader_of(index)
            labels = reader.meanings(facts.kind, facts.values, facts.colours)
            no_data = {} if self.is_early else facts.no_data
            for label, value, count in zip(labels, facts.values, facts.counts, strict=True):
                if label != reader.ignore_index:
                    totals[label] += count - no_data.get(value, 0)
        return totals

    def class_pixels(self) -> np.ndarray:
        totals = self._label_pixels()
        return np.array([totals[label] for label in range(len(self.reader.classes))], np.int64)

    def ignored_pixels(self) -> int:
        """Return the number of pixels that count for no class."""
        return sum(height * width for height, width in self.shapes) - self._label_pixels().total()


class _Contents(NamedTuple):
    shapes: list[tuple[int, int]]
    dtypes: list[tuple[torch.dtype, torch.dtype]]
    pixels: list[dict[int, int]]  # by label
    bands: list[int]
    fingerprints: list[bytes] = []  # noqa: RUF012 (never changed; old pickles lack it)


class CustomSplit(CheckedSplit):
    """A user's own data set of `(image, mask)`. It is read once, at the first question about it."""

    _numbers: Sequence[int] = ()  # of a subset's pairs in the whole

    def __init__(
        self, pairs: Any, n_classes: int, ignore_index: int, overlapping: bool = False
    ) -> None:
        self.pairs, self.n_classes, self.ignore_index = pairs, n_classes, ignore_index
        self.overlapping = overlapping

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.pairs[index]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_contents" in state and not self._contents.fingerprints:  # an earlier release's
            del self._contents

    def subset(self, indices: Sequence[int]) -> "CustomSplit":
        part = copy(self)
        part.pairs = Subset(self.pairs, indices)
        columns: list[Any] = [[column[index] for index in indices] for column in self._contents]
        part._contents = _Contents(*columns)
        part._numbers = [self._numbers[index] for index in indices] if self._numbers else indices
        return part

    def pair_name(self, index: int) -> str:
        return super().pair_name(self._numbers[index] if self._numbers else index)

    @property
    def fingerprints(self) -> list[bytes]:
        return self._contents.fingerprints

    @cached_property
    def _contents(self) -> _Contents:
        contents = _Contents([], [], [], [], [])
        for index in range(len(self)):
            image, mask = _checked_pair(index, *self[index], self.n_classes * self.overlapping)
            contents.bands.append(len(image))
            if len(image) != contents.bands[0]:
                raise InputError(
                    f"Image {index} has {len(image)} channels, unlike those before it. Return "
                    "the same number for every image."
                )
            labels, counts = count_values(mask.numpy(force=True))
            if self.overlapping:
                if stray := set(labels.tolist()) - {0, 1, self.ignore_index}:
                    raise InputError(
                        f"Mask {index} has the value {min(stray)}. Where classes overlap, each "
                        f"plane holds 0, 1 and ignore_index, which is {self.ignore_index}."
                    )
                labels, counts = np.arange(len(mask)), (mask == 1).sum((1, 2)).numpy(force=True)
            contents.shapes.append((mask.shape[-2], mask.shape[-1]))
            contents.dtypes.append((image.dtype, mask.dtype))
            contents.pixels.append(dict(zip(labels.tolist(), counts.tolist(), strict=True)))
            pixels = as_array(
                (image if image.dtype == torch.uint8 else image.float()).detach().cpu()
            )
            contents.fingerprints.append(fingerprint(signature(np.ascontiguousarray(pixels))))
        return contents

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return self._contents.shapes

    @property
    def bands(self) -> int:
        return min(self._contents.bands, default=CHANNELS)

    @property
    def dtypes(self) -> list[tuple[torch.dtype, torch.dtype]]:
        return self._contents.dtypes

    def class_pixels(self) -> np.ndarray:
        if counts_own_pixels(self.pairs):
            return self.pairs.class_pixels()
        pixels, labels = Counter[int](), range(self.n_classes)
        for own in self._contents.pixels:
            pixels.update(own)
        for index in (i for i, (_, mask) in enumerate(self.dtypes) if mask.is_floating_point):
            raise InputError(f"Mask {index} holds floats. Convert the masks with .long().")
        if stray := pixels.keys() - {*labels, self.ignore_index}:
            raise InputError(
                f"A mask has the label {min(stray)}; expected 0 to {self.n_classes - 1}. Give "
                f"SegmentationData ignore_index={min(stray)} if it marks unlabelled pixels."
            )
        counts = [pixels[it] * (self.overlapping or it != self.ignore_index) for it in labels]
        return np.array(counts, np.int64)


def counts_own_pixels(dataset: Any) -> bool:
    """Return whether a data set, which may be a user's, has a `class_pixels()` to ask."""
    return hasattr(type(dataset), "class_pixels")


def _checked_pair(index: int, image: Any, mask: Any, planes: int) -> tuple[Tensor, Tensor]:
    depth = (planes,) if planes else ()
    are_tensors = isinstance(image, Tensor) and isinstance(mask, Tensor)
    if not are_tensors or image.ndim != 3 or mask.shape != (*depth, *image.shape[1:]):
        found = " and ".join(
            f"{type(part).__name__} {tuple(getattr(part, 'shape', ()))}" for part in (image, mask)
        )
        wanted = f"({planes},H,W)" if planes else "(H,W)"
        raise InputError(f"Pair {index} is {found}. Return tensors of (C,H,W) and {wanted}.")
    return image, mask
