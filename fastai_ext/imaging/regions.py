"""Find the 8-connected regions of every class of a mask at once, from its runs of equal pixels.

Time and memory follow the number of runs, however many classes and regions there are.
"""

from typing import NamedTuple

import numpy as np

__all__ = ["Regions", "find_regions", "run_starts"]

_PIXELS_AT_ONCE = 1 << 20


class Regions(NamedTuple):
    """A mask's regions. Pixels are numbered row by row.

    Args:
        width: The mask's.
        labels, pixels: Each region's class, and its number of pixels.
        starts, lengths, owners: Each run's first pixel, its length and its region.
    """

    width: int
    labels: np.ndarray
    pixels: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    owners: np.ndarray

    def at(self, places: np.ndarray) -> np.ndarray:
        """Return the region of each of these pixels, or -1 for none."""
        if not len(self.starts):
            return np.full(len(places), -1)
        runs = np.searchsorted(self.starts, places, "right") - 1
        is_within = (runs >= 0) & (places < self.starts[runs] + self.lengths[runs])
        return np.where(is_within, self.owners[runs], -1)

    def boxes(self) -> np.ndarray:
        """Return each region's left, top, width and height, as `(4, regions)`."""
        rows, columns = np.divmod(self.starts, self.width)
        corners = np.full((4, len(self.labels)), np.iinfo(np.int64).max)
        edges = columns, rows, -(columns + self.lengths), -(rows + 1)
        for corner, edge in zip(corners, edges, strict=True):
            np.minimum.at(corner, self.owners, edge)
        return np.concatenate([corners[:2], -corners[2:] - corners[:2]])

    def centres(self) -> np.ndarray:
        """Return the mean column and the mean row of each region, as `(2, regions)`."""
        rows, columns = np.divmod(self.starts, self.width)
        middles = columns + (self.lengths - 1) / 2, rows
        return np.stack([self._mean(middle * self.lengths) for middle in middles])

    def means(self, values: np.ndarray) -> np.ndarray:
        """Return each region's mean of the `(H,W)` values."""
        flat, sums = values.ravel(), np.zeros(len(self.starts))
        step = max(_PIXELS_AT_ONCE // self.width, 1) * self.width  # summing widens the values
        for top in range(0, len(flat), step):
            own = slice(*np.searchsorted(self.starts, [top, top + step]))
            bounds = np.column_stack([self.starts[own], self.starts[own] + self.lengths[own]])
            block = np.append(flat[top : top + step], 0.0)
            sums[own] = np.add.reduceat(block, bounds.ravel() - top)[::2]
        return self._mean(sums)

    def _mean(self, run_sums: np.ndarray) -> np.ndarray:
        return np.bincount(self.owners, run_sums, len(self.labels)) / self.pixels


def run_starts(*masks: np.ndarray) -> np.ndarray:
    """Return the pixels at which a row begins, or any of the `(H,W)` masks changes."""
    is_start = np.zeros(masks[0].shape, bool)
    is_start[:, 0] = True
    for mask in masks:
        is_start[:, 1:] |= mask[:, 1:] != mask[:, :-1]
    return np.flatnonzero(is_start)


def find_regions(mask: np.ndarray, is_object: np.ndarray) -> Regions:
    """Return the regions of an `(H,W)` mask, in the order of their first pixels.

    Args:
        mask: Integer labels.
        is_object: For each class, whether it has regions. A label beyond these has none.
    """
    from scipy.sparse import csgraph, csr_array  # slow to import

    width, starts = mask.shape[1], run_starts(mask)
    labels, ends = mask.ravel()[starts].astype(np.int64), np.append(starts[1:], mask.size)
    kept = np.isin(labels, np.flatnonzero(is_object))
    starts, ends, labels = starts[kept], ends[kept], labels[kept]
    if not len(starts):
        return Regions(width, *[starts] * 5)

    # A run touches those of the next row from one pixel before its start to one after its end.
    first = np.searchsorted(ends, starts + width - (starts % width > 0), "right")
    counts = np.searchsorted(starts, ends + width + (ends % width > 0)) - first
    above = np.repeat(np.arange(len(starts)), counts)
    below = np.arange(len(above)) + (first + counts - counts.cumsum())[above]
    joined = labels[above] == labels[below]
    links = np.ones(joined.sum()), (above[joined].astype(np.int32), below[joined].astype(np.int32))
    count, owners = csgraph.connected_components(csr_array(links, shape=(len(starts),) * 2))

    classes = np.empty(count, np.int64)
    classes[owners] = labels
    pixels = np.bincount(owners, ends - starts).astype(np.int64)
    return Regions(width, classes, pixels, starts, ends - starts, owners)
