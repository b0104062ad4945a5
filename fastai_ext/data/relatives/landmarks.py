"""Propose the pairs of images that share several landmarks, in the same arrangement."""

from collections.abc import Iterator

import numpy as np

__all__ = ["propose_pairs"]

_BLOCK = 256  # landmarks that are compared with each other
_MOST_DIFFERENT_BITS = 18
_MOST_MATCHES = 2**18  # that are weighed at once
_SIGNS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1).astype(np.float32) * 2 - 1


def _match_looks(looks: np.ndarray, owners: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `(2,N)` indices of similar landmarks in different images, the lower one first.

    Each round sorts the landmarks by a random choice of their bits, and compares those that then
    lie close. That takes linear time. Smaller sets can afford more rounds.
    """
    total, rng, columns = len(looks), np.random.default_rng(0), looks.T.copy()
    for _ in range(1 if total <= _BLOCK else np.clip(8_000_000 // total, 3, 24)):
        key = np.zeros(total, np.uint16)
        for bit in rng.permutation(64)[:16].tolist():
            key = key << 1 | columns[bit // 8] >> bit % 8 & 1
        order = np.argsort(key, kind="stable").astype(np.int32)
        partners = order.copy()
        for start in range(0, total, _BLOCK):
            block = order[start : start + _BLOCK]
            signs, owner = _SIGNS.take(looks.take(block, 0), 0).reshape(-1, 64), owners[block]
            agreement = signs @ signs.T.copy()
            agreement[owner[:, None] == owner] = 0
            best = agreement.argmax(1)
            is_close = agreement[np.arange(len(best)), best] >= 64 - 2 * _MOST_DIFFERENT_BITS
            partners[start : start + _BLOCK] = np.where(is_close, block[best], block)
        matches = np.stack([np.minimum(order, partners), np.maximum(order, partners)])
        yield matches[:, order != partners]


def _repeated_matches(records: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the matches of the pairs that have several, as sorted flat indices into `shape`."""
    is_used = np.arange(shape[-1]) < records["count"][:, None]
    owners, slots = np.array(np.nonzero(is_used), np.int32)
    rounds = _match_looks(records["landmarks"]["look"][is_used], owners)
    matches = np.concatenate(
        [np.ravel_multi_index((*owners[it], *slots[it]), shape) for it in rounds]
    )
    matches.sort()  # `np.unique` takes several times the memory
    matches = np.append(matches[:1], matches[1:][matches[1:] != matches[:-1]])
    pairs = matches // shape[-1] ** 2
    is_repeat = np.concatenate([[False], pairs[1:] == pairs[:-1], [False]])[: len(pairs) + 1]
    return matches[is_repeat[1:] | is_repeat[:-1]]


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
    landmarks, fits = records["landmarks"], []
    shape = (len(records),) * 2 + (landmarks.shape[1],) * 2  # two images, and a landmark of each
    matches = _repeated_matches(records, shape)
    for start in range(0, len(matches), _MOST_MATCHES):
        chunk = matches[start : start + _MOST_MATCHES]
        one, other, slot, other_slot = np.unravel_index(chunk, shape)
        pairs = one * len(records) + other
        fits.append(_fit_poses(pairs, landmarks[one, slot], landmarks[other, other_slot]))
    if fits:
        pairs, votes, poses = map(np.concatenate, zip(*fits, strict=True))
        for index in np.argsort(-votes, kind="stable")[: (votes >= 2).sum()]:
            yield *divmod(int(pairs[index]), len(records)), poses[index]
