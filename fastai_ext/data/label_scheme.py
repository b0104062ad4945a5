"""Turn a mask's stored values into class ids, and find the masks that would be misread."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import cv2
import numpy as np
from pydantic import PlainSerializer, TypeAdapter, ValidationError

from fastai_ext.data.layers import levels
from fastai_ext.data.pair import Pair
from fastai_ext.data.scan import SampleStats
from fastai_ext.errors import DataError, Fault, some
from fastai_ext.imaging.decoding import GREY, WHITES, RawMask, unpack
from fastai_ext.imaging.palette import Palette

__all__ = ["LabelScheme", "ids_in", "mask_faults"]

_Kinds = Annotated[frozenset[str], PlainSerializer(lambda kinds: sorted(kinds))]
_LOSSY_REMEDY = (
    "Save the masks as PNG from their source. If they are black and white, set threshold=128."
)
_ID_REMEDY = (
    "Correct the mask or the class file, or say what the value means: ignore_index for "
    "unlabelled pixels, first_label=1 if the ids start at 1, label_map for other ids, "
    "threshold=128 for soft-edged black and white, or threshold=1 for the ids of objects."
)
_COLOUR_REMEDY = (
    "Correct the mask, or add the colour as a class or as Void. For two classes with soft edges, "
    "set threshold."
)
_TABLE_REMEDY = "Add a class_dict.csv with the columns name, r, g, b"


@dataclass(frozen=True)
class LabelScheme:
    """What a data set's masks were taken to mean. A run stores these fields as JSON.

    `ids` and `colours` map to a class, or to None for unlabelled pixels.
    """

    classes: list[str]
    ids: dict[int, int | None]
    colours: dict[int, int | None] = field(default_factory=dict)
    by_colour: _Kinds = frozenset()  # the kinds of mask that are read by their colours
    threshold: int | None = None
    ignore_index: int = 255
    notes: list[str] = field(default_factory=list)
    kinds: _Kinds = frozenset()  # the kinds of mask that there were to decide on
    palette: Palette | None = None
    class_file: str | None = None  # relative to the data's root, where it lies within it
    palette_ids: bool = False  # whether `threshold` applies to a palette's indices, not its colours
    value_names: dict[int, str] | None = None  # what the files called each value, if they name it

    def checked(self) -> Self:
        """Return the scheme, or raise `ValueError` if it has a label that is no class."""
        labels = {*self.ids.values(), *self.colours.values()} - {None}
        if not labels <= set(range(len(self.classes))) or not (self.ids or self.colours):
            raise ValueError("their ids don't fit their classes")
        return self

    def to_json(self) -> dict[str, Any]:
        """Return the fields as plain values."""
        return TypeAdapter(LabelScheme).dump_python(self, mode="json")

    @classmethod
    def from_json(cls, content: Any) -> Self:
        """Read what `to_json` returned, or raise `ValueError`."""
        try:
            scheme = TypeAdapter(cls).validate_python(content)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()) from None
        if missing := vars(scheme).keys() - content.keys() - {"palette_ids", "value_names"}:
            raise ValueError(f"{min(missing)} is missing")  # earlier files lack only those two
        return scheme.checked()

    @property
    def dtype(self) -> type:
        """The smallest type that holds every label, and that both torch and OpenCV take."""
        low, high = min(0, self.ignore_index), max(len(self.classes) - 1, self.ignore_index)
        kinds = (np.uint8, np.int16, np.int32)
        return next(
            kind for kind in kinds if np.iinfo(kind).min <= low <= high <= np.iinfo(kind).max
        )

    def meanings(self, kind: str, values: list[int], colours: list[int]) -> list[int | None]:
        """Return the label of each stored value, or None where it has none."""
        colours = colours or [value * GREY if kind == "grey" else value for value in values]
        if self.threshold is not None:
            is_level = kind == "grey" or (kind == "palette" and self.palette_ids)
            greys = values if is_level else [max(unpack(colour)) for colour in colours]
            return [self.ids[level >= self.threshold] for level in greys]
        if kind in self.by_colour:
            table, keys = self.colours, colours
        elif kind == "palette" and "grey palette" in self.by_colour:
            table = self.ids
            keys = [colour // GREY if colour % GREY == 0 else -1 for colour in colours]
        else:
            table, keys = ({} if kind == "colour" else self.ids), values
        found = [table.get(key, -1) for key in keys]
        return [
            self.ignore_index if label is None else None if label < 0 else label for label in found
        ]

    def read(self, mask: RawMask, facts: SampleStats, name: str) -> np.ndarray:
        """Return the `(H,W)` labels of a mask that was scanned as `facts`."""
        labels = self.meanings(facts.kind, facts.values, facts.colours)
        if mask.values.dtype == np.uint8:
            lookup: np.ndarray = np.zeros(256, self.dtype)
            lookup[facts.values] = labels
            # Comparing the sum with the scan's is far quicker than checking every value.
            unchanged = cv2.sumElems(mask.values)[0] == np.dot(facts.values, facts.counts)
            unchanged = unchanged or bool(np.isin(mask.values, facts.values).all())
            is_as_stored = labels == facts.values and self.dtype is np.uint8
            result = mask.values if is_as_stored else cv2.LUT(mask.values, lookup)
        elif self.threshold is not None and mask.kind != "palette":
            # The scan keeps only the first few thousand of a mask's instance ids.
            unchanged = True
            classes: np.ndarray = np.array([self.ids[0], self.ids[1]], self.dtype)
            result = np.where(levels(mask) >= self.threshold, classes[1], classes[0])
        else:
            places = np.searchsorted(facts.values, mask.values).clip(max=len(labels) - 1)
            unchanged = np.array_equal(np.take(facts.values, places), mask.values)
            result = np.array(labels, self.dtype).take(places)
        if not unchanged or mask.kind != facts.kind:
            raise DataError(
                [Fault(name, "changed after it was checked", "Open the data set again.")]
            )
        return result


def ids_in(mask: SampleStats, by_colour: frozenset[str]) -> list[int]:
    """Return a mask's stored ids: its values, or the levels of a grey palette."""
    if mask.kind == "palette" and "grey palette" in by_colour:
        return [colour // GREY for colour in mask.colours]
    return mask.values


def mask_faults(
    facts: Mapping[Pair, SampleStats], reader: LabelScheme, source: str, remedy: str | None = None
) -> list[Fault]:
    """Return each mask's fault. `source` names the classes' origin in messages.

    `remedy` replaces the usual advice for a value that has no meaning.
    """
    masks = {pair.mask_source.name: mask for pair, mask in facts.items()}
    if reader.threshold is not None:
        return list(_erased_by_threshold(masks, reader.threshold))
    faults = []
    for name, mask in masks.items():
        if mask.lossy:
            finding = "is a JPEG or the like, whose compression smears labels"
            faults.append(Fault(name, finding, _LOSSY_REMEDY))
        elif stray := _stray_values(mask, reader, source):
            faults.append(Fault(name, stray[0], remedy or stray[1]))
    if not reader.by_colour & {"palette", "grey palette"}:
        faults += _reordered_palettes(masks, len(reader.classes))
    return faults


def _erased_by_threshold(masks: Mapping[str, SampleStats], threshold: int) -> Iterator[Fault]:
    """Find the masks of ids among the black-and-white ones."""
    finding = f"has the id 1, which threshold={threshold} would erase"
    for name, mask in masks.items():
        if threshold > 1 and mask.kind == "grey" and not mask.lossy and max(mask.values) == 1:
            yield Fault(name, finding, "Save it in black and white, like the others.")


def _stray_values(mask: SampleStats, reader: LabelScheme, source: str) -> tuple[str, str] | None:
    """Return the finding and the remedy for a mask with values that have no meaning."""
    labels = reader.meanings(mask.kind, mask.values, mask.colours)
    stray = [index for index, label in enumerate(labels) if label is None]
    if not stray:
        return None
    if mask.kind == "colour" and not reader.colours:
        finding = "is in colour, and no table says what the colours mean"
        return finding, f"{_TABLE_REMEDY}, or set threshold for two classes."
    if mask.kind in reader.by_colour:
        factor = GREY if mask.kind == "grey" else 1
        shown = mask.colours or [value * factor for value in mask.values]
        colours = some(unpack(shown[index]) for index in stray)
        return f"has the colour {colours}, not in {source}", _COLOUR_REMEDY
    stored = ids_in(mask, reader.by_colour)
    known = {value for value, label in reader.ids.items() if label is not None} - WHITES
    span = f"{min(known, default=0)} to {max(known, default=0)}"
    values = some(stored[index] for index in stray)
    return f"has the value {values}; the ids in {source} are {span}", _ID_REMEDY


def _reordered_palettes(masks: Mapping[str, SampleStats], n_classes: int) -> Iterator[Fault]:
    """Find palettes that an optimiser has reordered or cut, so that their indices are no ids."""
    first_index: dict[int, tuple[int, str]] = {}
    first_colour: dict[int, tuple[int, str, bool]] = {}
    for name, mask in masks.items():
        colour_at = dict(zip(mask.values, mask.colours, strict=False))
        is_cut, findings = mask.trimmed and len(mask.values) < n_classes, []
        for index, colour in colour_at.items():
            here = f"has {unpack(colour)} at index {index}"
            earlier, other = first_index.setdefault(colour, (index, name))
            # Unless the earlier index now shows another colour, two classes just have the same.
            if colour_at.get(earlier, colour) != colour:
                findings.append(f"{here}, but {other} has it at {earlier}")
            # Whole palettes may differ: each tool has its own.
            usual, other, was_cut = first_colour.setdefault(index, (colour, name, is_cut))
            if usual != colour and (is_cut or was_cut):
                findings.append(f"{here}, but {other} has {unpack(usual)} there")
        if findings:
            yield Fault(name, findings[0], f"{_TABLE_REMEDY}, so that the colours count.")
