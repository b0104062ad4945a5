"""Choose the pairs to validate on: a share or a fold of pairs or of groups, or a strip of one."""

import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fastai_ext.base.rng import derive_seed
from fastai_ext.data.pair import Pair, Piece, pieces_of
from fastai_ext.errors import Fault, InputError, printable, some
from fastai_ext.imaging.decoding import RawMask, Survey

__all__ = [
    "Fold",
    "Groups",
    "find_groups",
    "group_in",
    "group_pattern",
    "group_warnings",
    "hold_out",
    "hold_out_relatives",
    "hold_out_stretch",
    "parse_fold",
    "split_by_region",
]

Groups = Mapping[Pair, str]
_SLACK = 0.25  # the fraction by which a part may miss its share before groups are moved
_GAP = 0.05  # the share of one scene's images that lies unused on each side of the held-out ones
_UNMATCHED = "Correct the pattern in group, rename the file, or set group to None (null)."


class Fold(NamedTuple):
    """One of `total` folds, numbered from 1."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


def parse_fold(text: str) -> Fold:
    """Read a fold such as "2/5", or raise an `InputError`."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(text))
    fold = Fold(*map(int, match.groups())) if match else None
    if fold is None or fold.total < 2 or not 1 <= fold.number <= fold.total:
        raise InputError(
            f'fold can\'t be {text!r}. Write "2/5" for the second of five: folds count from 1, '
            "and there are at least two."
        )
    return fold


def group_pattern(text: str) -> re.Pattern[str]:
    """Compile the pattern that finds a name's group, or raise an `InputError`."""
    try:
        return re.compile(unicodedata.normalize("NFC", text))  # as the names are
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"group={printable(text)} is no regular expression ({error}). For names such as "
            "patient7_12, write ^[^_]+"
        ) from error


def group_in(name: str, pattern: re.Pattern[str]) -> str:
    """Return the group in an image's name, or "" if the pattern finds none."""
    name = unicodedata.normalize("NFC", name)
    match = pattern.search(name) or pattern.search(name.rpartition("/")[2])
    return "/".join(filter(None, match.groups() or [match[0]])) if match else ""


def find_groups(
    pairs: Iterable[Pair], text: str, plain_folder: Callable[[str], str] = str
) -> tuple[Groups, list[Fault]]:
    """Return each pair's group, and a fault for each name that has none.

    The group is what the pattern's parentheses capture, or else all that it matches. A list of
    pairs names each by its whole path. So the file's own name is tried too, and the folders in a
    match go through `plain_folder`, which can take their split out of them.
    """
    groups, faults, pattern = {}, [], group_pattern(text)
    for pair in pairs:
        if group := group_in(pair.name, pattern):
            *folders, last = group.split("/")
            groups[pair] = "/".join([*map(plain_folder, folders), last])
        else:
            finding = f"its name, {pair.name}, doesn't match group={pattern.pattern}"
            faults.append(Fault(str(pair.image), finding, _UNMATCHED))
    return groups, faults


def group_warnings(splits: Mapping[str, Sequence[Pair]], groups: Groups) -> list[str]:
    """Return a warning for any two splits that share a group, and for groups that join nothing."""
    used = {name: {groups[pair] for pair in pairs} for name, pairs in splits.items()}
    warnings = [
        f"The data's own {one} and {other} splits share {len(shared)} group(s), which inflates "
        f"scores: {some(sorted(shared))}. Move each group into one split"
        + ("." if "test" in (one, other) else ", or set fold to split them anew.")
        for one, other in combinations(used, 2)
        if (shared := used[one] & used[other])
    ]
    if 1 < len(groups) == len(set(groups.values())):
        warnings.append(
            f"Each image is a group of its own ({some(groups.values(), 3)}). Make the pattern in "
            "group capture only what a patient's or a video's names share."
        )
    return warnings


def hold_out(
    pairs: Sequence[Pair], part: float | Fold, seed: int, groups: Groups | None
) -> tuple[list[Pair], list[Pair]]:
    """Return the pairs to train on, and those in a share or a fold.

    A hash of each name or group decides, so that adding files moves none of the others.

    Raises:
        InputError: There are too few pairs or groups.
    """
    unit_of: Mapping[Pair, Pair | str] = groups or {pair: pair for pair in pairs}
    units = [unit_of[pair] for pair in pairs]
    draws = {unit: _draw(unit if isinstance(unit, str) else unit.name, seed) for unit in units}
    is_fold = isinstance(part, Fold)
    # A list may repeat a pair, and stored runs were split with such repeats in the ranking.
    ranked = sorted(draws if groups or is_fold else units, key=draws.__getitem__)
    least = part.total if isinstance(part, Fold) else 2 if groups else 1
    if len(ranked) < least:
        found = f"group(s) ({some(ranked)})" if groups else "pair(s)"
        remedies = ["add data", *["ask for fewer folds"] * (len(ranked) > 1)]
        remedies += ["correct the pattern in group"] if groups else []
        raise InputError(
            f"{len(ranked)} {found} can't be split into {least} {'folds' if is_fold else 'parts'}. "
            f"{', or '.join(remedies).capitalize()}."
        )
    if isinstance(part, Fold):
        start, stop = _fold_edges(sorted(draws.values()), part.total)[part.number - 1 :][:2]
    else:
        count = sum(draw < part for draw in draws.values())
        start, stop = 0, min(max(count, 1), len(ranked) - 1)  # a tiny set needs one in each split
    held = set(ranked[start:stop])
    return (
        [pair for pair in pairs if unit_of[pair] not in held],
        [pair for pair in pairs if unit_of[pair] in held],
    )


def hold_out_relatives(
    pairs: Sequence[Pair], part: float | Fold, seed: int, groups: Groups
) -> list[Pair]:
    """Return the pairs in a share or a fold of whole groups, which may differ widely in size.

    From the largest down, each group goes where the hash of its first name sends it, unless that
    part is full. So added files move few of the others.

    Raises:
        InputError: There are more folds than groups.
    """
    members = defaultdict(list)
    for pair in pairs:
        members[groups[pair]].append(pair)
    is_fold = isinstance(part, Fold)
    shares = [1 / part.total] * part.total if isinstance(part, Fold) else [part, 1 - part]
    if len(members) < len(shares):
        raise InputError(
            f"The images are in {len(members)} groups of relatives, which can't be split into "
            f"{len(shares)} {'folds' if is_fold else 'parts'}. Add data, ask for fewer folds, or "
            "set group."
        )
    room = np.array(shares) * len(pairs)
    slack, edges = _SLACK * room.min() / (len(shares) - 1), np.cumsum(shares[:-1]).tolist()
    draws = {group: _draw(min(it.name for it in own), seed) for group, own in members.items()}
    parts: list[list[Pair]] = [[] for _ in shares]
    ranked = sorted(members, key=lambda group: (-len(members[group]), draws[group]))
    for done, group in enumerate(ranked):
        place, empty = bisect_left(edges, draws[group]), parts.count([])
        if empty == len(ranked) - done:  # each part needs a group
            place = parts.index([])
        elif len(members[group]) > room[place] + slack:
            place = int(room.argmax())
        parts[place] += members[group]
        room[place] -= len(members[group])
    return parts[part.number - 1 if isinstance(part, Fold) else 0]


def hold_out_stretch(
    pairs: Sequence[Pair], candidates: Sequence[Pair], part: float | Fold
) -> tuple[list[Pair], list[Pair]]:
    """Return consecutive `candidates` to validate on, and the `pairs` that lie well apart.

    A share is taken from the end. Numbers in names count as numbers, so frame 9 precedes 10.

    Raises:
        InputError: There are more folds than candidates.
    """
    ordered, chosen = sorted(pairs, key=_natural_order), set(candidates)
    places = [place for place, pair in enumerate(ordered) if pair in chosen]
    if not isinstance(part, Fold):
        held = places[-min(max(round(part * len(places)), 1), len(places) - 1) :]
    elif len(places) < part.total:
        raise InputError(
            f"{len(places)} pair(s) can't be split into {part.total} folds. Add data, or ask for "
            "fewer folds."
        )
    else:
        held = np.array_split(places, part.total)[part.number - 1].tolist()
    outside = len(ordered) - (held[-1] + 1 - held[0])
    gap = min(round(_GAP * len(ordered)), outside // 4)
    apart = ordered[: max(held[0] - gap, 0)] + ordered[held[-1] + 1 + gap :]
    return [ordered[place] for place in held], apart


def _natural_order(pair: Pair) -> list[str | int]:
    parts = re.split(r"(\d+)", pair.name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _draw(name: str, seed: int) -> float:
    return derive_seed(seed, name.encode(errors="backslashreplace").decode()) / 2**63


def _fold_edges(draws: list[float], folds: int) -> list[int]:
    """Cut sorted draws at each multiple of 1 / folds, moving a cut only to fill an empty fold."""
    edges = [0]
    for fold in range(1, folds):
        edge = max(bisect_left(draws, fold / folds), edges[-1] + 1)
        edges.append(min(edge, len(draws) - (folds - fold)))
    return [*edges, len(draws)]


@dataclass(frozen=True)
class _Strip:
    """Rows or columns `start` to `stop` of a pair."""

    pair: Pair
    axis: int
    start: int
    stop: int

    @property
    def where(self) -> str:
        return f"{('rows', 'columns')[self.axis]} {self.start}-{self.stop - 1}"

    def cache_key(self) -> Sequence[object]:
        return [*self.pair.cache_key(), self.axis, self.start, self.stop]

    def _cut(self, pixels: np.ndarray) -> np.ndarray:
        span = slice(self.start, self.stop)
        return np.ascontiguousarray(pixels[:, span] if self.axis else pixels[span])


class _ImageStrip(_Strip):
    def read(self) -> np.ndarray:
        return self._cut(self.pair.read_image())

    def survey(self) -> Survey:
        no_data = self.pair.survey().no_data
        return Survey(None if no_data is None else self._cut(no_data))


class _MaskStrip(_Strip):
    @property
    def name(self) -> str:
        return f"{self.pair.mask_source.name} ({self.where})"

    def read(self) -> RawMask:
        mask = self.pair.mask_source.read()
        return mask._replace(values=self._cut(mask.values))

    def pieces(self, shape: tuple[int, int]) -> list[Piece]:
        source, found = self.pair.mask_source, []
        for piece in pieces_of(source, source.read().values.shape):
            corner = [piece.top, piece.left]
            first, last = (max(edge - corner[self.axis], 0) for edge in (self.start, self.stop))
            corner[self.axis] = max(corner[self.axis] - self.start, 0)
            pixels = piece.pixels[:, first:last] if self.axis else piece.pixels[first:last]
            found += [Piece(piece.value, corner[0], corner[1], pixels, piece.is_outline)]
        return [piece for piece in found if piece.pixels.size]


def split_by_region(pair: Pair, shape: tuple[int, int], fraction: float) -> tuple[Pair, Pair]:
    """Cut across the longer side, and return the first part and the last `fraction`."""
    axis = int(shape[1] > shape[0])
    cut = min(max(round(shape[axis] * (1 - fraction)), 1), shape[axis] - 1)

    def strip(start: int, stop: int) -> Pair:
        mask, image = _MaskStrip(pair, axis, start, stop), _ImageStrip(pair, axis, start, stop)
        return Pair(f"{pair.name} {mask.where}", pair.image, mask, image, pair.annotation)

    return strip(0, cut), strip(cut, shape[axis])
