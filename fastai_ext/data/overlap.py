"""Decide whether a data set's classes overlap."""

from collections.abc import Iterable, Iterator

import numpy as np

from fastai_ext.data.classes import background_of
from fastai_ext.data.crossing import PairCounts
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.manifest import Source
from fastai_ext.data.scan import SampleStats

__all__ = ["between_classes", "blank_class", "decide_overlap"]

_LEAST_SHARE = 0.05  # of a class's pixels, on average over the classes


def blank_class(labels: LabelScheme, source: Source) -> int | None:
    """Return the class of the pixels that nobody marked, if the set has such a background."""
    named, has_class_files = background_of(labels.classes), source.layers and source.layers.ids
    return labels.ids.get(0) if named is None and has_class_files else named


def between_classes(
    counts: PairCounts, labels: LabelScheme, blank: int | None
) -> Iterator[tuple[int, int, int]]:
    """Yield the rows that are of two different classes, with labels in place of stored values."""
    for *values, count in counts:
        one, other = labels.meanings("grey", values, [])
        if one is None or other is None:
            continue
        if one != other and {one, other}.isdisjoint({blank, labels.ignore_index}):
            yield one, other, count


def decide_overlap(
    stats: Iterable[SampleStats], labels: LabelScheme, source: Source, settled: bool | None
) -> tuple[bool, list[str]]:
    """Return whether the classes overlap, unless that is `settled`, and a note if any do."""
    stats, blank = list(stats), blank_class(labels, source)
    areas, shared = np.zeros((2, len(labels.classes)))
    for sample in stats if any(sample.crossed for sample in stats) else ():
        shown = labels.meanings(sample.kind, sample.values, sample.colours)
        for label, count in zip(shown, sample.counts, strict=True):
            if label not in (None, blank, labels.ignore_index):
                areas[label] += count
        for label, _, count in between_classes(sample.covered, labels, blank):
            areas[label] += count
        for *both, count in between_classes(sample.crossed, labels, blank):
            shared[both] += count
    share = (shared[areas > 0] / areas[areas > 0]).clip(max=1).mean() if areas.any() else 0.0
    finding = f"on average {share:.0%} of a class's pixels have another class too"
    if share >= _LEAST_SHARE if settled is None else settled:
        how = f"overlap: {finding}" if share >= _LEAST_SHARE else "are taken to overlap"
        return True, [
            f"The classes {how}. Each is learnt by itself, with a sigmoid, and none is a "
            "background. For one class at each pixel, set overlapping=False."
        ]
    note = f"Each pixel gets one class, though {finding}. To keep both, set overlapping=True."
    return False, [note] if share >= 0.01 else []
