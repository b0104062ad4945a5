"""Count the objects that a model finds, misses and invents, and whether small ones are noise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.regions import Regions, run_starts
from fastai_ext.inference.decision import background_class
from fastai_ext.inference.objects import object_regions

__all__ = ["ObjectMatches", "match_objects"]

_LEAST_IOU = 0.1  # low, since whether a thin or a faint object was seen is the question here
_COUNTS = ("found", "missed", "invented")


def match_objects(
    predicted: np.ndarray, truth: np.ndarray, card: ModelCard, ignored: int
) -> np.ndarray:
    """Return a row for each object of an image: its class, its true and its predicted pixels.

    A missed object has no predicted pixels, and an invented one no true ones.
    """
    truth = truth.reshape(predicted.shape)
    is_ignored = truth == ignored
    if 0 <= ignored < len(card.classes) and not card.overlapping:  # a class such as Void
        card = replace(card, ignore_index=ignored)
    layers = (it.reshape(-1, *it.shape[-2:]) for it in (predicted, truth, is_ignored))
    regions = object_regions(predicted, card), object_regions(truth, card)
    return np.concatenate(
        [_matches(*layer) for layer in zip(*regions, *layers, strict=True)], dtype=np.int64
    )


def _matches(
    ours: Regions, true: Regions, predicted: np.ndarray, truth: np.ndarray, is_ignored: np.ndarray
) -> np.ndarray:
    starts = run_starts(predicted, truth)
    lengths, own, their = np.diff(starts, append=truth.size), ours.at(starts), true.at(starts)
    counts = (own >= 0) & ~is_ignored.ravel()[starts]
    labelled = np.bincount(own[counts], lengths[counts], len(ours.labels))
    shared = (own >= 0) & (their >= 0) & (predicted.ravel()[starts] == truth.ravel()[starts])
    codes = own[shared].astype(np.int64) * len(true.labels) + their[shared]
    codes, inverse = np.unique(codes, return_inverse=True)
    common = np.bincount(inverse, lengths[shared])
    own, their = np.divmod(codes, len(true.labels))
    ious = common / (labelled[own] + true.pixels[their] - common)

    partners, is_free = np.zeros(len(true.labels), np.int64), np.ones(len(ours.labels), bool)
    for pair in np.argsort(-ious, kind="stable")[: np.count_nonzero(ious >= _LEAST_IOU)]:
        if is_free[own[pair]] and not partners[their[pair]]:
            partners[their[pair]], is_free[own[pair]] = ours.pixels[own[pair]], False
    # Nobody knows what lies under a region that is mostly unlabelled.
    invented = np.column_stack([ours.labels, 0 * ours.labels, ours.pixels])
    invented = invented[is_free & (2 * labelled >= ours.pixels)]
    return np.concatenate([np.column_stack([true.labels, true.pixels, partners]), invented])


@dataclass(frozen=True)
class ObjectMatches:
    """The columns of `match_objects`, for all images."""

    labels: np.ndarray
    true: np.ndarray
    predicted: np.ndarray

    def best_min_area(self) -> int:
        """Return a least area that drops invented regions, or 0 if none would help.

        New images will have smaller objects and larger specks than these. So it is twice the
        largest speck, but at most half the smallest region that found an object.
        """
        useful = self.predicted[(self.true > 0) & (self.predicted > 0)]
        most = int(useful.min()) // 2 if len(useful) else 0
        specks = self.predicted[(self.true == 0) & (self.predicted < most)]
        return min(2 * int(specks.max(initial=0)), most)

    def as_dict(self, card: ModelCard) -> dict[str, Any]:
        """Return the counts in all, by class and by size, under the card's least area."""
        classes, background, least = card.classes, background_class(card), card.min_area
        is_true, is_kept = self.true > 0, self.predicted >= max(least, 1)
        kinds = np.stack([is_true & is_kept, is_true & ~is_kept, ~is_true & is_kept])

        def counts(keys: np.ndarray, n_keys: int) -> Iterator[dict[str, int]]:
            table = np.stack([np.bincount(keys[kind], minlength=n_keys) for kind in kinds], 1)
            return (dict(zip(_COUNTS, row, strict=True)) for row in table.tolist())

        decades = np.log10(np.where(is_true, self.true, self.predicted) + 0.5).astype(int)
        return {
            **dict(zip(_COUNTS, kinds.sum(1).tolist(), strict=True)),
            "min_area": least,
            "per_class": [
                {"id": label, "name": classes[label], **row}
                for label, row in enumerate(counts(self.labels, len(classes)))
                if label != background
            ],
            "per_size": [
                {"pixels": [10**decade, 10 ** (decade + 1) - 1], **row}
                for decade, row in enumerate(counts(decades, decades.max(initial=0) + 1))
                if any(row.values())
            ],
        }
