"""Go through the `(image, mask)` pairs on which a model is scored."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from fastai_ext.base.progress import track
from fastai_ext.base.targets import ignore_index_for
from fastai_ext.data.splits import CheckedSplit, CustomSplit, Split
from fastai_ext.errors import printable
from fastai_ext.imaging.card import ModelCard
from fastai_ext.inference.inputs import ImageMismatch

__all__ = ["as_split", "each_pair", "ignored_in"]

T = TypeVar("T")


def as_split(pairs: Any, card: ModelCard) -> CheckedSplit:
    """Return a data set's split as it is. Any other pairs get the card's ignore label."""
    if isinstance(pairs, CheckedSplit):
        return pairs
    n_classes = len(card.classes)
    return CustomSplit(pairs, n_classes, ignore_index_for(n_classes, card.ignore_index))


def ignored_in(pairs: Any) -> int:
    """Return the label of the pixels that count in no score, in what `as_split` returns."""
    return (pairs.reader if isinstance(pairs, Split) else pairs).ignore_index


def each_pair(
    pairs: CheckedSplit, work: Callable[[int, Tensor, Tensor], T], title: str
) -> Iterator[T]:
    """Yield `work(place, image, mask)` under a progress bar, and name a pair that doesn't fit."""
    for place in track(range(len(pairs)), len(pairs), title):
        try:
            yield work(place, *pairs[place])
        except ImageMismatch as error:
            raise ImageMismatch(f"{printable(pairs.pair_name(place))}: {error}") from None
