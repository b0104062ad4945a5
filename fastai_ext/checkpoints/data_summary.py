"""What a checkpoint keeps of its data, to tell it from other data."""

from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch

__all__ = ["DataSummary", "SplitSummary", "sketch"]

_POINTS = 16
# In standard deviations: another decoder or CPU rounds a little differently.
_TOLERANCES = np.repeat([0.02, 0.1, 0.02], [1, _POINTS, _POINTS])


def sketch(values: torch.Tensor) -> list[float]:
    """Return an image's spread, a few of its values and a few means, or a checksum of labels."""
    flat = values.detach().cpu().flatten().float().nan_to_num(0, 0, 0).numpy()
    if not values.is_floating_point() and values.dtype != torch.uint8:  # labels aren't rounded
        return [float(crc32(flat.tobytes()))]
    flat = flat if len(flat) >= _POINTS else np.resize(flat, _POINTS)
    parts = np.array_split(flat, _POINTS)
    # An irrational step, so that the points don't line up in one column of an image.
    points = [part[int(len(part) * (n * 0.618034 % 1))] for n, part in enumerate(parts, 1)]
    return [float(it) for it in (flat.std(), *points, *(part.mean(dtype=float) for part in parts))]


def _are_alike(one: list[list[float]], other: list[list[float]]) -> bool:
    return list(map(len, one)) == list(map(len, other)) and all(
        a == b if len(a) == 1 else np.allclose(a, b, rtol=1e-4, atol=_TOLERANCES * a[0])
        for a, b in zip(one, other, strict=True)
    )


class SplitSummary(NamedTuple):
    """A split's length, and for a few samples a key that finds them again and their sketches."""

    length: int
    keys: list[int]
    samples: list[list[list[float]]]  # empty if they differ each time that they are read

    def count_missing_from(self, now: "SplitSummary") -> int:
        """Return how many of these samples `now` lacks, where both have any."""
        if not now.samples:
            return 0
        return sum(not any(_are_alike(old, new) for new in now.samples) for old in self.samples)

    def is_other_than(self, now: "SplitSummary") -> bool:
        """Return whether over three quarters of the samples are gone that `now` could have."""
        expected = len(self.samples) * min(now.length / max(self.length, 1), 1)
        return 4 * (len(self.samples) - self.count_missing_from(now)) < expected


class DataSummary(NamedTuple):
    """The names of the classes, if the data has them, and each split by its name."""

    classes: list[str] | None
    splits: dict[str, SplitSummary]

    def why_other(self, now: "DataSummary") -> str | None:
        """Say how `now` is other data, or return None if it is this data, perhaps with changes."""
        if self.classes and now.classes and self.classes != now.classes:
            return "its classes differ"
        for name in self.splits:
            if name in now.splits and self.splits[name].is_other_than(now.splits[name]):
                return f"most of its {name} samples or their labels differ"
        return None

    def has_changed(self, now: "DataSummary") -> bool:
        """Return whether any sample is seen to be new, gone or changed."""
        pairs = [(old, now.splits[name]) for name, old in self.splits.items() if name in now.splits]
        return any(old.length != new.length or old.count_missing_from(new) for old, new in pairs)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values."""
        splits = {name: split._asdict() for name, split in self.splits.items()}
        return {"classes": self.classes, "splits": splits}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "DataSummary":
        """Undo `to_dict`."""
        splits = {name: SplitSummary(**split) for name, split in saved["splits"].items()}
        return cls(saved["classes"], splits)
