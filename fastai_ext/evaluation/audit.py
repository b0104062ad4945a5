"""Rank the pairs of a split by how likely their labels are to be wrong."""

from typing import Any, NamedTuple

from fastai_ext.base.progress import track
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import printable
from fastai_ext.evaluation.disputes import Change, dispute, judge, suspicion
from fastai_ext.inference.inputs import ImageMismatch
from fastai_ext.inference.predictor import Predictor

__all__ = ["Suspect", "rank_pairs"]


class Suspect(NamedTuple):
    """A pair's place in its split, its score and loss, and its changes with the likeliest first."""

    place: int
    suspicion: float
    loss: float
    changes: list[Change]


def rank_pairs(
    predictor: Predictor, pairs: CheckedSplit, ignore_index: int, **options: Any
) -> list[Suspect]:
    """Return all pairs, the most suspect first. `options` are those of `Predictor.predict`."""
    suspects = []
    for place in track(range(len(pairs)), len(pairs), "Auditing"):
        image, mask = pairs[place]
        try:
            verdict = judge(predictor, image, mask.numpy(), ignore_index, **options)
        except ImageMismatch as error:
            raise ImageMismatch(f"{printable(pairs.pair_name(place))}: {error}") from None
        _, changes = dispute(mask.numpy(), verdict)
        suspects.append(Suspect(place, suspicion(changes), verdict.loss, changes))
    return sorted(suspects, key=lambda suspect: (-suspect.suspicion, -suspect.loss))
