"""Join images into groups of relatives."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastai_ext.data.fingerprints import fingerprint
from fastai_ext.data.relatives.landmarks import propose_pairs
from fastai_ext.data.relatives.names import natural_key, numbered_neighbours, same_source
from fastai_ext.data.relatives.overlay import agreement, are_related, likely_shifts
from fastai_ext.data.relatives.signatures import RECORD, unpack_detail

if TYPE_CHECKING:
    from scipy.cluster.hierarchy import DisjointSet

__all__ = ["find_groups"]

_RELATED = 0.15  # the least `agreement` of relatives, in a set with no look-alikes
_SURELY_RELATED = 0.8  # in any set
_CENTRED = 5  # pixels of a signature's detail
_FEWEST_TO_COMPARE = 16  # a smaller set can't show what is usual among its images
_MOST_FAILURES = 10_000  # in a search, which bounds the time that look-alikes take
_DISTANT = range(4, 68)  # places in the order of names


def _usual_agreement(records: np.ndarray) -> float:
    """Return what most arbitrary pairs reach, as those of one product or one fixed camera do."""
    if len(records) < _FEWEST_TO_COMPARE:
        return 0.0
    rng, scores = np.random.default_rng(0), []
    for _ in range(21):
        pair = records[rng.choice(len(records), 2, replace=False)]
        one, other = map(unpack_detail, pair["detail"])
        poses = [*likely_shifts(one, other), *(pose for _, _, pose in propose_pairs(pair))]
        # Pairs that fit only when shifted are views of one scene, which must not raise the bar.
        centred = [pose for pose in poses if np.hypot(*pose[:, 2]) <= _CENTRED]
        scores.append(max((agreement(one, other, pose) for pose in centred), default=0))
    return max(float(np.quantile(scores, 0.25)), 0)


def _join_overlapping(
    groups: "DisjointSet",
    details: np.ndarray,
    proposals: Iterable[tuple[int, int, np.ndarray | None]],
    enough: float,
) -> None:
    """Join the proposed pairs whose detail agrees, at the given pose or else at some shift."""
    failures = min(_MOST_FAILURES, 3 * len(details))
    for first, second, proposed in proposals:
        if not groups.connected(first, second):
            one, other = unpack_detail(details[first]), unpack_detail(details[second])
            poses = likely_shifts(one, other) if proposed is None else [proposed]
            if any(are_related(one, other, pose, enough) for pose in poses):
                groups.merge(first, second)
            elif (failures := failures - len(poses)) < 0:
                return


def _successive_frames(groups: "DisjointSet", layouts: np.ndarray) -> list[int]:
    """Return the indices of the images that a video continues from, into the next image.

    Frames a second apart no longer fit over each other. But a frame is more like the next than
    either is like any distant one, and in a set of photos that seldom happens three times in seven.
    """
    gaps = [index for index in range(len(layouts) - 1) if not groups.connected(index, index + 1)]
    if len(layouts) < _FEWEST_TO_COMPARE or not gaps:
        return []
    unit = layouts.astype(np.float32)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True) + 1e-6

    def likeness(lag: int) -> np.ndarray:
        return np.einsum("nd,nd->n", unit[lag:], unit[:-lag])

    rival = np.zeros(len(unit), np.float32)
    for lag in _DISTANT:
        distant = likeness(lag)
        rival[lag:] = np.maximum(rival[lag:], distant)
        rival[:-lag] = np.maximum(rival[:-lag], distant)
    to_next, rivals = likeness(1)[gaps], np.stack([rival[:-1], rival[1:]])[:, gaps]
    is_video = np.convolve(to_next > rivals.max(0), np.ones(7))[3:-3] >= 3
    return np.array(gaps)[is_video & (to_next > rivals.min(0))].tolist()


def find_groups(signatures: Sequence[bytes], names: Sequence[str]) -> list[int]:
    """Return a group number for each image, which it shares with its relatives and theirs.

    Args:
        signatures: Each image's `signature`.
        names: Each image's path in its folder, as in `Pair.name`. Their order doesn't matter.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow, and a set's groups are often cached

    keys = [natural_key(name) for name in names]
    order = sorted(range(len(names)), key=lambda it: (keys[it], names[it], signatures[it]))
    # An image's first copy stands for the others, which would crowd out its other relatives.
    places: dict[bytes, int] = {}
    place_of = [places.setdefault(fingerprint(signatures[it]), len(places)) for it in order]
    firsts = np.unique(place_of, return_index=True)[1]
    records = np.frombuffer(b"".join(signatures[order[first]] for first in firsts), RECORD)
    groups, details = DisjointSet(range(len(records))), records["detail"]

    for one, other in same_source([names[it] for it in order]):
        groups.merge(place_of[one], place_of[other])
    enough = min(_RELATED + 1.5 * _usual_agreement(records), _SURELY_RELATED)
    _join_overlapping(groups, details, propose_pairs(records), enough)
    neighbours = numbered_neighbours([keys[it] for it in order])
    _join_overlapping(
        groups, details, ((place_of[a], place_of[b], None) for a, b in neighbours), enough
    )
    for frame in _successive_frames(groups, records["layout"]):
        groups.merge(frame, frame + 1)

    numbers: dict[int, int] = {}
    number_of = {
        index: numbers.setdefault(groups[place], len(numbers))
        for index, place in zip(order, place_of, strict=True)
    }
    return [number_of[index] for index in range(len(names))]
