"""Propose the pairs of images that share several landmarks, in the same arrangement."""

from collections.abc import Iterator

import numpy as np

__all__ = ["propose_pairs"]

_BLOCK = 256  # landmarks that are compared with each other
_MOST_DIFFERENT_BITS = 18
_MOST_MATCHES = 2**19  # that are weighed at once
_SIGNS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1).astype(np.float32) * 2 - 1


def _match_looks(looks: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return `(2,N)` indices of similar landmarks in different images, the lower one first.

    Each round sorts the landmarks by a random choice of their bits, and compares those that then
    lie close. That takes linear time. Smaller sets can afford more rounds.
    """
    total, rng, found = len(looks), np.random.default_rng(0), []
    columns = np.ascontiguousarray(looks.T)
    for _ in range(1 if total <= _BLOCK else np.clip(8_000_000 // total, 3, 24)):
        key = np.zeros(total, np.uint16)
        for bit in rng.permutation(64)[:16].tolist():
            key = key << 1 | columns[bit // 8] >> bit % 8 & 1
        order = np.argsort(key, kind="stable")
        signs_at, owner_at, partner = looks[order], owners[order], np.full(total, -1)
        for start in range(0, total, _BLOCK):
            block = slice(start, start + _BLOCK)
            signs = _SIGNS.take(signs_at[block], 0).reshape(-1, 64)
            agreement = signs @ signs.T.copy()
            agreement[owner_at[block, None] == owner_at[block]] = 0
            best = agreement.argmax(1)
            is_close = agreement[np.arange(len(best)), best] >= 64 - 2 * _MOST_DIFFERENT_BITS
            partner[block] = np.where(is_close, order[start + best], -1)
        one, other = order[partner >= 0], partner[partner >= 0]
        found.append(np.minimum(one, other) * total + np.maximum(one, other))
    return np.array(np.divmod(_distinct(np.concatenate(found)), total), np.int32)


def _distinct(numbers: np.ndarray) -> np.ndarray:
    numbers.sort()  # several times faster than `np.unique`
    return numbers[np.diff(numbers, prepend=-1) > 0]


def _fit_poses(
    pairs: np.ndarray, one: np.ndarray, other: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each distinct pair, how many of its matches agree on a pose, and that pose."""
    is_mirrored = (one["turn"] ^ other["turn"]) & 1
    hand = 1 - 2.0 * is_mirrored
    turn = np.exp(1j * np.pi / 64 * (other["turn"] // 2 - hand * (one["turn"] // 2)))
    source = (one["xy"][:, 0] + 1j * hand * one["xy"][:, 1]) / 4
    target = (other["xy"][:, 0] + 1j * other["xy"][:, 1]) / 4

    def agree(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        step = source[a] - source[b]
        is_placed = abs(step * turn[b] - target[a] + target[b]) <= 1 + 0.4 * abs(step)
        return (hand[a] == hand[b]) & (abs(turn[a] - turn[b]) < 0.6) & is_placed

    support = np.zeros(len(pairs), int)
    for lag in range(1, 9):
        first = np.flatnonzero(pairs[lag:] == pairs[:-lag])
        first = first[agree(first, first + lag)]
        support[first] += 1
        support[first + lag] += 1
    distinct, starts, run = np.unique(pairs, return_index=True, return_inverse=True)
    leaders = np.lexsort((-support, pairs))[starts]
    weight = agree(np.arange(len(pairs)), leaders[run])

    def total(values: np.ndarray | int) -> np.ndarray:
        return np.add.reduceat(weight * values, starts)

    # Least squares, which leans on the landmarks' own directions where they lie close together.
    votes = total(1)
    source_mean, target_mean = total(source) / votes, total(target) / votes
    source, target = source - source_mean[run], target - target_mean[run]
    zoom = total(source.conj() * target + 8 * turn) / total(abs(source) ** 2 + 8)
    columns = np.stack([zoom, 1j * zoom * hand[leaders], target_mean - zoom * source_mean], 1)
    return distinct, votes, np.stack([columns.real, columns.imag], 1)


def propose_pairs(records: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield two indices of `records` and a pose for `overlay.agreement`, the likeliest first."""
    is_used = np.arange(records["landmarks"].shape[1]) < records["count"][:, None]
    landmarks, owners = records["landmarks"][is_used], np.nonzero(is_used)[0].astype(np.int32)
    if not len(landmarks):
        return
    matches = _match_looks(landmarks["look"], owners)
    pairs = owners[matches[0]].astype(np.int64) * len(records) + owners[matches[1]]
    order = np.argsort(pairs, kind="stable")
    is_repeat = np.diff(pairs[order], prepend=-1, append=-1) == 0
    order = order[is_repeat[1:] | is_repeat[:-1]]  # a single match says nothing
    if not len(order):
        return
    fits = [
        _fit_poses(pairs[part], *landmarks[matches[:, part]])
        for part in np.array_split(order, len(order) // _MOST_MATCHES + 1)
    ]
    pairs, votes, poses = map(np.concatenate, zip(*fits, strict=True))
    for index in np.argsort(-votes, kind="stable")[: (votes >= 2).sum()]:
        yield *divmod(int(pairs[index]), len(records)), poses[index]
