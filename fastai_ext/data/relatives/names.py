"""What the names of images suggest about their relatives."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

__all__ = ["natural_key", "numbered_neighbours", "same_source"]

# A source's name, and then a sign that this file was made from that source.
_DERIVED = re.compile(
    r"""(?P<source>.+?)
    (?: \.(?:jpe?g|png|tiff?|bmp|webp) [\W_]                    # cat.jpg_flipped
      | \.rf\.[0-9a-f]+                                         # cat_jpg.rf.3f9a
      | [\W_] (?P<axis>x|y|row|col|left|top) [_=-]? \d+ [\W_]*  # scene_x0_y256
        (?!(?P=axis)) (?:x|y|row|col|left|top) [_=-]? \d+
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_MOST_VARIANTS = 100  # more come from different sources that shared a name, such as `image.jpg`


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
            families[match["source"], bool(match["axis"])].append((folder, file, index))
    for (_, is_tiled), family in families.items():
        if len(family) > _MOST_VARIANTS and not is_tiled:
            continue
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
