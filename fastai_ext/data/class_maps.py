"""Read a set's masks under other classes: those of several sets together, or ones that overlap."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.targets import scored_labels, usual_ignore_index
from fastai_ext.data.classes import background_of, find_class
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.overlap import between_classes
from fastai_ext.data.pair import Pair, pieces_of
from fastai_ext.data.scan import SampleStats
from fastai_ext.data.splits import Split
from fastai_ext.imaging.decoding import RawMask

__all__ = ["ClassMap", "JointClasses", "MappedSplit"]


@dataclass(frozen=True)
class ClassMap:
    """What one set's masks mean among the joint classes."""

    reader: LabelScheme  # it gives the joint labels, and `blank` for a background that is no class
    blank: int
    lacking: list[int]  # the classes that the set says nothing of
    root: Path
    prefix: str  # of its pairs' names, which another set may have too


@dataclass(frozen=True)
class JointClasses:
    """The classes under which `n_sets` sets are read."""

    names: list[str]
    overlapping: bool
    background: int | None = None
    n_sets: int = 1

    @property
    def ignore_index(self) -> int:
        """The label of pixels that don't count."""
        return 255 if self.overlapping else usual_ignore_index(len(self.names) + self.n_sets)

    def map_of(
        self, own: LabelScheme, own_background: int | None, root: Path, number: int = 0
    ) -> ClassMap:
        """Match the classes of the set with this `number`, all of which must be among these."""
        blank, ignored = len(self.names) + number, usual_ignore_index(len(self.names) + self.n_sets)
        # By place where it can be, since a name may occur twice.
        others = [label for label in range(len(own.classes)) if label != own_background]
        joint = [label for label in range(len(self.names)) if label != self.background]
        places: dict[int | None, int | None] = {None: None}
        for place, label in enumerate(others):
            name = own.classes[label]
            is_in_place = place < len(joint) and self.names[joint[place]] == name
            places[label] = joint[place] if is_in_place else find_class(name, self.names)
        lacking = sorted(set(joint) - set(places.values()))
        if own_background is not None:
            nothing = None if own.threshold is None else ignored
            whole = nothing if self.background is None else self.background
            places[own_background] = blank if lacking or self.overlapping else whole
        reader = replace(
            own,
            classes=[*self.names, *["background"] * self.n_sets],
            ids={value: places[label] for value, label in own.ids.items()},
            colours={colour: places[label] for colour, label in own.colours.items()},
            ignore_index=ignored,
        )
        return ClassMap(reader, blank, lacking, root, f"{root.resolve().name}/" if number else "")

    @classmethod
    def named(cls, names: list[str], *, overlapping: bool) -> "JointClasses":
        """Return a model's classes, whose background is known by its name."""
        return cls(names, overlapping, None if overlapping else background_of(names))


class MappedSplit(Split):
    """A split whose masks are read through a `ClassMap` each.

    Where classes overlap, a mask is `(C,H,W)`, and a class that its set lacks is ignored. Otherwise
    the background of such a set is ignored, unless the split is `with_partial_labels`.
    """

    _shows_partial_labels = False

    def __init__(
        self,
        facts: Mapping[Pair, SampleStats],
        maps: Mapping[Pair, ClassMap],
        classes: JointClasses,
        reader: LabelScheme,
        **options: Any,
    ) -> None:
        """`reader` is the first set's. `options` are those of a `Split`."""
        reader = replace(reader, classes=classes.names, ignore_index=classes.ignore_index)
        super().__init__(facts, reader, **options)
        self.maps = {pair: maps[pair] for pair in facts}
        self.overlapping = classes.overlapping

    def with_partial_labels(self) -> "MappedSplit":
        shown = copy(self)
        shown._shows_partial_labels = True
        return shown

    def _reader_of(self, index: int) -> LabelScheme:
        return self.maps[self.pairs[index]].reader

    def _mask(self, index: int, stored: RawMask) -> np.ndarray:
        labels, own = super()._mask(index, stored), self.maps[self.pairs[index]]
        if self.overlapping:
            return self._planes(index, labels, own)
        if not self._shows_partial_labels:
            labels[labels == own.blank] = own.reader.ignore_index
        return labels

    def _planes(self, index: int, labels: np.ndarray, own: ClassMap) -> np.ndarray:
        planes = np.zeros((len(self.reader.classes), *labels.shape), np.uint8)
        for label, plane in enumerate(planes):
            plane[...] = labels == label
        is_ignored = labels == own.reader.ignore_index
        if self.facts[index].covered:  # so `labels` don't show all
            has_class = ~is_ignored & (labels != own.blank)  # a hole is cut out of every class
            for piece in pieces_of(self.pairs[index].mask_source, labels.shape):
                [found] = own.reader.meanings("grey", [piece.value], [])
                if found is not None and found not in (own.blank, own.reader.ignore_index):
                    planes[found][piece.window] |= piece.pixels & has_class[piece.window]
        if is_ignored.any():
            planes[:, is_ignored] = self.reader.ignore_index
        planes[own.lacking] = self.reader.ignore_index
        return planes

    def mask_to_score(self, index: int, mask: Tensor, predicted: Tensor | np.ndarray) -> Tensor:
        pair = self.pairs[index]
        if self.maps[pair].blank not in self.partial_labels:
            return mask
        labels = torch.from_numpy(super()._mask(index, pair.mask_source.read()))
        found = torch.as_tensor(predicted).cpu()
        return scored_labels(labels, found, self.partial_labels, self.reader.ignore_index)

    @property
    def dtypes(self) -> list[tuple[torch.dtype, torch.dtype]]:
        own = next((it.reader for it in self.maps.values()), self.reader)
        mask = torch.from_numpy(np.empty(0, np.uint8 if self.overlapping else own.dtype)).dtype
        return [(image, mask) for image, _ in super().dtypes]

    def pair_name(self, index: int) -> str:
        return self.maps[self.pairs[index]].prefix + super().pair_name(index)

    def class_pixels(self) -> np.ndarray:
        totals, n_classes = self._label_pixels(), len(self.reader.classes)
        for label, partial in self.partial_labels.items():
            if partial.stand_in not in partial.lacking:
                totals[partial.stand_in] += totals[label]
        for pair, facts in zip(self.pairs, self.facts, strict=True) if self.overlapping else ():
            own = self.maps[pair]
            for label, _, count in between_classes(facts.covered, own.reader, own.blank):
                totals[label] += count
        return np.array([totals[label] for label in range(n_classes)], np.int64)
