"""Which epochs' checkpoints are kept."""

import re
from collections.abc import Collection

from fastai_ext.errors import InputError

__all__ = ["Keep", "kept_epochs"]

Keep = int | str
_ALWAYS_KEPT = 2  # the newest checkpoint, and one to fall back on


def kept_epochs(keep: Keep, epochs: Collection[int]) -> set[int]:
    """Return the `epochs` to keep: the last N, "every:N", "powers_of_two" or "all".

    "every:N" and "powers_of_two" count finished epochs, so "every:5" keeps epochs 4, 9 and so on.
    """
    if type(keep) is int and keep >= 1:
        return set(sorted(epochs)[-keep:])
    newest = set(sorted(epochs)[-_ALWAYS_KEPT:])
    if keep == "all":
        return set(epochs)
    if keep == "powers_of_two":
        return newest | {epoch for epoch in epochs if (epoch + 1).bit_count() == 1}
    if every := re.fullmatch(r"every:([1-9]\d*)", str(keep)):
        return newest | {epoch for epoch in epochs if (epoch + 1) % int(every[1]) == 0}
    raise InputError(
        f"keep must be a number from 1, 'every:N', 'powers_of_two' or 'all', not {keep!r}."
    )
