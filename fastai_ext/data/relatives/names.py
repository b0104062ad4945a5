"""What the names of images suggest about their relatives."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

__all__ = ["natural_key", "numbered_neighbours", "same_source"]

# A source's name, and then a sign that this file was made from it: the source's own extension with
# more to follow, as in `cat_jpg.rf.3f9a.jpg`, or a position, as in `scene_x0_y256.png`.
_DERIVED = re.compile(
    r"""(.+?)[\W_]
    (?: (?:jpe?g|png|tiff?|bmp|webp) [\W_] .+ \.\w+$
      | rf\.[0-9a-f]{16}
      | (?:x|y|row|col|left|top) [_=-]? \d+ [\W_]* (?:x|y|row|col|left|top) [_=-]? \d+
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def natural_key(name: str) -> tuple[str | int, ...]:
    """Return a name's text and numbers in turn, so that `a9` sorts before `a10`."""
    parts = re.split(r"(\d+)", name)
    return tuple(int(part) if place % 2 else part for place, part in enumerate(parts))


def same_source(names: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices that link all the names that say they were made from one image."""
    families = defaultdict(list)
    for index, name in enumerate(names):
        folder, _, file = name.replace("\\", "/").rpartition("/")
        if match := _DERIVED.match(file):
            families[match[1]].append((folder, file, index))
    for family in families.values():
        # Where folders repeat the same file names, the folder is what names the source.
        is_unique = len({file for _, file, _ in family}) == len(family)
        for (folder, _, one), (next_folder, _, other) in pairwise(sorted(family)):
            if is_unique or folder == next_folder:
                yield one, other


def numbered_neighbours(keys: Sequence[tuple[str | int, ...]]) -> Iterator[tuple[int, int]]:
    """Yield the indices of sorted `natural_key`s that differ only by a step in one number.

    Those are a video's successive frames, and a tile's neighbours along and across its row.
    """
    for place in (-2, -4, -6):
        last: dict[tuple, int] = {}
        for index, key in enumerate(keys):
            if len(key) > -place:
                rest = key[:place] + key[place + 1 :]
                if rest in last:
                    yield last[rest], index
                last[rest] = index
