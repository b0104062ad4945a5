"""Which parts each object has."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastai_ext.base.files import PathLike
from fastai_ext.base.ops import drop_channel_axis
from fastai_ext.base.tables import plain, read_rows
from fastai_ext.errors import InputError
from fastai_ext.imaging.row_chunks import resized_chunks

__all__ = ["PartTable"]

_COLUMNS = {"objectlabel", "partlabels"}


class PartPixels(NamedTuple):
    """A batch's pixels, each seen within the parts of its own object. K is the largest group."""

    logits: Tensor  # (B,K,N), with -inf past the end of a smaller group
    place: Tensor  # (B,N): the true part's place in its group
    first_channel: Tensor  # (B,N): where the group starts among the part channels
    objects: Tensor  # (B,N)
    counted: Tensor  # (B,N): whether the object has labelled parts in this image


def _label(cell: str) -> int:
    if not re.fullmatch(r"\+?\d+(\.0+)?", cell.strip()):
        raise ValueError(f"{cell!r} is no label")
    return int(float(cell))


class PartTable:
    """The part labels of each object that has any: `PartTable({5: [0, 3, 8]}, n_objects=10)`.

    The part head has one group of channels for each, in the table's order, and each group starts
    with the background, label 0. A part mask holds these labels.

    Args:
        parts: For each object's label, its distinct part labels, starting with 0.
        n_objects: The number of object classes. Object 0 is the background, and has no parts.

    Raises:
        InputError: The table is empty, an object is out of range, or its parts break those rules.
    """

    def __init__(self, parts: Mapping[int, Sequence[int]], *, n_objects: int) -> None:
        for label, group in parts.items():
            if (
                not 0 < label < n_objects
                or list(group[:1]) != [0]
                or len(set(group)) != len(group)
                or min(group) < 0
            ):
                raise InputError(
                    f"Object {label} has the parts {list(group)}. Objects run from 1 to "
                    f"{n_objects - 1}, and their distinct part labels start with the background, 0."
                )
        if not parts:
            raise InputError("The part table is empty. Give at least one object its parts.")
        self.parts = {label: list(group) for label, group in parts.items()}
        self.n_objects = n_objects
        self.channels: dict[int, slice] = {}
        self.n_channels = 0
        for label, group in self.parts.items():
            self.channels[label] = slice(self.n_channels, self.n_channels + len(group))
            self.n_channels += len(group)
        self._lookups: dict[torch.device, list[Tensor]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_lookups": {}}

    @classmethod
    def from_csv(cls, path: PathLike, *, n_objects: int) -> "PartTable":
        """Read a table like Broden+'s `object_part_hierarchy.csv`.

        Args:
            path: A table with the columns `object_label`, and `part_labels` as in `0;5;8`.
            n_objects: The number of object classes, with the background.

        Raises:
            InputError: The header is missing, or a line is wrong. The message names the line.
        """
        rows = iter(read_rows(Path(path)))
        headers = ([plain(cell) for cell in row.cells] for row in rows)
        header = next((cells for cells in headers if set(cells) >= _COLUMNS), None)
        if header is None:
            raise InputError(
                f"{path} needs a header with the columns object_label and part_labels."
            )
        parts = {}
        for number, _, cells in rows:  # those below the header
            try:
                if len(cells) != len(header):
                    raise ValueError(f"it has {len(cells)} cell(s)")
                row = dict(zip(header, cells, strict=True))
                if (label := _label(row["objectlabel"])) in parts:
                    raise ValueError(f"object {label} is there twice")
                parts[label] = [_label(part) for part in row["partlabels"].split(";")]
            except ValueError as error:
                raise InputError(
                    f"{path}, line {number}: {error}. Expected {len(header)} cells, with one "
                    "object's label, and its part labels as in 0;5;8."
                ) from None
        return cls(parts, n_objects=n_objects)

    def _lookup(self, device: torch.device) -> list[Tensor]:
        """Return, by object: the first channel, the group's size, and each part label's place."""
        if device in self._lookups:
            return self._lookups[device]
        n_labels = max([max(group) for group in self.parts.values()]) + 2  # the last is any other
        first, size = [0] * self.n_objects, [1] * self.n_objects
        place = [[0] * n_labels for _ in range(self.n_objects)]
        for label, group in self.parts.items():
            first[label], size[label] = self.channels[label].start, len(group)
            for index, part in enumerate(group):
                place[label][part] = index
        lookups = [torch.tensor(table).to(device) for table in (first, size, place)]
        if not torch.compiler.is_compiling():  # a tracer's tensors hold no values
            self._lookups[device] = lookups
        return lookups

    def pixels(self, logits: Tensor, objects: Tensor, parts: Tensor) -> PartPixels:
        """Select, for each pixel, the logits of its own object's parts.

        Args:
            logits: The part head's `(B,n_channels,h,w)` output. It is resized to the masks.
            objects: The true object labels, `(B,H,W)` or `(B,1,H,W)`.
            parts: The true part labels, in the same shape.

        Returns:
            `logits` of `(B,K,H*W)`, where K is the most parts that an object has, and four
            `(B,H*W)` tensors: the true part's `place` among those K, the group's `first_channel`,
            the `objects`, and whether each pixel is `counted`.

        Raises:
            InputError: `logits` has another number of channels than the table.
        """
        fields = zip(*self.bands(logits, objects, parts), strict=True)
        return PartPixels(*(torch.cat(field, -1) for field in fields))

    def bands(self, logits: Tensor, objects: Tensor, parts: Tensor) -> Iterator[PartPixels]:
        """Yield what `pixels` returns, in row chunks to save memory if no gradient is needed.

        Args:
            logits: The part head's `(B,n_channels,h,w)` output. It is resized to the masks.
            objects: The true object labels, `(B,H,W)` or `(B,1,H,W)`.
            parts: The true part labels, in the same shape.
        """
        if logits.shape[1] != self.n_channels:
            raise InputError(
                f"The part head has {logits.shape[1]} channels, and the table {self.n_channels}. "
                "Build the model with n_classes={'part': table.n_channels, ...}."
            )
        objects, parts = (drop_channel_axis(mask).long() for mask in (objects, parts))
        first_of, size_of, place_of = self._lookup(logits.device)
        n_labels, largest = place_of.shape[1], max([len(group) for group in self.parts.values()])
        place = place_of.take(objects * n_labels + parts.clamp(0, n_labels - 1))
        # Object 0 has no parts, so it can take the pixels that show none.
        labelled = place.new_zeros(len(place), self.n_objects, dtype=torch.bool)
        labelled.scatter_(1, (objects * (place > 0)).flatten(1), True)
        slots = torch.arange(largest, device=logits.device).view(1, -1, 1)
        for rows, band in resized_chunks(logits, objects.shape[-2:]):
            owners = objects[:, rows].flatten(1)
            first, size = first_of.take(owners), size_of.take(owners)
            channels = (first.unsqueeze(1) + slots).clamp(max=self.n_channels - 1)
            chosen = band.flatten(2).gather(1, channels)
            chosen = chosen.masked_fill(slots >= size.unsqueeze(1), -torch.inf)
            counted = labelled.gather(1, owners) & (owners > 0)
            yield PartPixels(chosen, place[:, rows].flatten(1), first, owners, counted)
