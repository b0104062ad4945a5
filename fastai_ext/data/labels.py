"""Decide, once for a whole data set, what the values in its masks mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import cv2
import numpy as np

from fastai_ext.data.classes import ClassTable
from fastai_ext.data.encodings import GREY, ids_in, kinds_read_by_colour, palette_faults
from fastai_ext.data.pairing import Pair
from fastai_ext.data.scan import Facts
from fastai_ext.errors import DataError, Fault, InputError, some
from fastai_ext.images import RawMask, pack, unpack

__all__ = ["LabelOptions", "LabelReader", "decide_labels"]

_WHITES = {255, 65535}
_LOSSY_REMEDY = (
    "Save the masks as PNG from their source. If they are black and white, set threshold=128."
)
_ID_REMEDY = (
    "Correct the mask or the class file, or say what the value means: ignore_index for "
    "unlabelled pixels, first_label=1 if the ids start at 1, label_map for other ids, or "
    "threshold for soft-edged black and white."
)


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """What the user has said about the masks' values. See `open_dataset`."""

    ignore_index: int | None = None
    label_map: Mapping[int, int | None] | None = None
    first_label: int = 0
    threshold: int | None = None


@dataclass
class LabelReader:
    """Turns raw masks into class ids. `ids` and `colours` map to a class, or to None for void."""

    classes: list[str]
    ids: dict[int, int | None]
    colours: dict[int, int | None] = field(default_factory=dict)
    by_colour: frozenset[str] = frozenset()  # the kinds of mask that are read by their colours
    threshold: int | None = None
    ignore_index: int = 255
    notes: list[str] = field(default_factory=list)

    @property
    def dtype(self) -> type:
        """The smallest type that holds every label, and that both torch and OpenCV take."""
        labels = (0, len(self.classes) - 1, self.ignore_index)
        kinds = (np.uint8, np.int16, np.int32)
        return next(
            it for it in kinds if all(np.iinfo(it).min <= x <= np.iinfo(it).max for x in labels)
        )

    def meanings(self, kind: str, values: list[int], colours: list[int]) -> list[int | None]:
        """Return the label of each raw value, or None where it has none."""
        colours = colours or [value * GREY if kind == "grey" else value for value in values]
        if self.threshold is not None:
            levels = values if kind == "grey" else [max(unpack(colour)) for colour in colours]
            return [self.ids[level >= self.threshold] for level in levels]
        if kind in self.by_colour:
            table, keys = self.colours, colours
        elif kind == "palette" and "grey palette" in self.by_colour:
            table, keys = self.ids, [it // GREY if it % GREY == 0 else -1 for it in colours]
        else:
            table, keys = ({} if kind == "colour" else self.ids), values
        found = [table.get(key, -1) for key in keys]
        return [self.ignore_index if it is None else None if it < 0 else it for it in found]

    def read(self, mask: RawMask, facts: Facts, name: str) -> np.ndarray:
        """Return the `(H,W)` labels of a mask that was scanned as `facts`."""
        labels = self.meanings(facts.kind, facts.values, facts.colours)
        if mask.values.dtype == np.uint8:
            lookup: np.ndarray = np.zeros(256, self.dtype)
            lookup[facts.values] = labels
            # The scan's total shows, far sooner than the values would, that the file is the same.
            unchanged = cv2.sumElems(mask.values)[0] == np.dot(facts.values, facts.counts)
            unchanged = unchanged or bool(np.isin(mask.values, facts.values).all())
            is_as_stored = labels == facts.values and self.dtype is np.uint8
            result = mask.values if is_as_stored else cv2.LUT(mask.values, lookup)
        else:
            places = np.searchsorted(facts.values, mask.values).clip(max=len(labels) - 1)
            unchanged = np.array_equal(np.take(facts.values, places), mask.values)
            result = np.array(labels, self.dtype).take(places)
        if not unchanged or mask.kind != facts.kind:
            raise DataError(
                [Fault(name, "changed after it was checked", "Open the data set again.")]
            )
        return result


def decide_labels(
    facts: Mapping[Pair, Facts], table: ClassTable | None, options: LabelOptions
) -> tuple[LabelReader, list[Fault]]:
    """Return the reader that fits all the masks, and a fault for each mask that it can't read."""
    if options.threshold is not None:
        _refuse_id_options(options, "threshold", None)
        return _thresholded(table, options.threshold), _blanked(facts, options.threshold)
    colours = {int(pack(rgb)): label for rgb, label in (table.colours if table else {}).items()}
    by_colour = kinds_read_by_colour(facts, table, colours)
    if table and facts and all(it.kind in by_colour for it in facts.values()):
        _refuse_id_options(options, "masks that are read by their colours", len(table.names))
    ids_of = {
        pair: set(ids_in(it, by_colour))
        for pair, it in facts.items()
        if it.kind not in by_colour | {"colour"} and not it.lossy
    }
    stored = {value for own in ids_of.values() for value in own}
    notes: list[str] = []
    if table is None:
        table = _inferred(stored, options)
        notes.append(
            f"There is no class file, so {len(table.names)} classes were inferred from the masks."
        )
    if not colours and (ink := _only_ink(facts)) and len(table.names) == 2:
        colours, by_colour = {0: 0, ink: 1}, by_colour | {"colour"}
        notes.append(f"The masks have one colour on black: {unpack(ink)} is {table.names[1]!r}.")
    whites = _whites_apart(ids_of) if len(table.names) == 2 else []
    if whites and options == LabelOptions() and 255 not in table.ids:
        if not all(facts[pair].bilevel for pair in whites):
            finding = "has 0 and white, where others have 0 and 1, and none has both"
            remedy = "If white is the object, set label_map={255: 1}. If not, set ignore_index=255."
            unclear = [Fault(str(pair.mask), finding, remedy) for pair in whites]
            return LabelReader(table.names, {}), unclear
        options = LabelOptions(label_map={255: 1})
    ids = _id_table(table, stored, options, notes)
    ignore_index = 255 if len(table.names) <= 255 else -100
    if options.ignore_index is not None and not 0 <= options.ignore_index < len(table.names):
        ignore_index = options.ignore_index
    reader = LabelReader(table.names, ids, colours, by_colour, None, ignore_index, notes)
    faults = [_fault(pair, it, reader, table.source) for pair, it in facts.items()]
    return reader, [*filter(None, faults), *palette_faults(facts, by_colour, len(table.names))]


def _refuse_id_options(options: LabelOptions, culprit: str, n_classes: int | None) -> None:
    void = options.ignore_index
    unused = {
        "label_map": options.label_map,
        "first_label": options.first_label,
        "ignore_index": void is not None and (n_classes is None or 0 <= void < n_classes),
    }
    for name in (name for name, is_set in unused.items() if is_set):
        raise InputError(
            f"{name} is for stored ids, and does nothing with {culprit}. Leave it out. In a "
            "table of colours, a row named Void is unlabelled."
        )


def _thresholded(table: ClassTable | None, threshold: int) -> LabelReader:
    names = table.names if table else ["background", "object"]
    if len(names) > 2 or not 0 < threshold <= 65535:
        raise InputError(
            f"threshold={threshold} must be a grey level above 0, and is for two classes only; "
            f"there are {len(names)}. For more, save the masks as PNG with class ids."
        )
    names = ["background", *names][-2:]
    levels = {label: max(rgb) for rgb, label in (table.colours if table else {}).items()}
    bright = 0 if levels.get(0, 0) > levels.get(1, 255) else 1
    note = f"Levels from {threshold} up are {names[bright]!r}."
    return LabelReader(names, {0: 1 - bright, 1: bright}, threshold=threshold, notes=[note])


def _blanked(facts: Mapping[Pair, Facts], threshold: int) -> list[Fault]:
    """Find the masks of ids among the black-and-white ones."""
    finding = f"has the id 1, which threshold={threshold} would erase"
    return [
        Fault(str(pair.mask), finding, "Save it in black and white, like the others.")
        for pair, it in facts.items()
        if threshold > 1 and it.kind == "grey" and not it.lossy and max(it.values) == 1
    ]


def _only_ink(facts: Mapping[Pair, Facts]) -> int | None:
    """Return the colour of a set whose colour masks show just one, besides black."""
    inks = {value for it in facts.values() if it.kind == "colour" for value in it.values} - {0}
    return inks.pop() if len(inks) == 1 else None


def _whites_apart(ids: Mapping[Pair, set[int]]) -> list[Pair]:
    """Return the black-and-white masks of a set in which others have 1, and none has both."""
    with_ones = [it for it in ids.values() if 1 in it]
    if not with_ones or any(255 in it for it in with_ones):
        return []
    return [pair for pair, it in ids.items() if it == {0, 255}]


def _inferred(stored: set[int], options: LabelOptions) -> ClassTable:
    """Take the ids to run from the first label up to the highest, short of a suspicious gap."""
    mapping, void = options.label_map or {}, {options.ignore_index, 65535}
    mapped = [it for it in mapping.values() if it is not None and it not in {255, *void}]
    ids = sorted(value - options.first_label for value in stored - void - mapping.keys())
    if 254 not in ids:
        ids = [it for it in ids if it + options.first_label != 255]
    # Spread grey levels such as 0, 85 and 170 are no ids; a few absent classes are normal.
    plausible = [it for it in ids if it < max(4 * len(ids), 32)]
    count = max([*mapped, *plausible, 1]) + 1
    return ClassTable.of([f"class {index}" for index in range(count)], "the inferred classes")


def _id_table(
    table: ClassTable, stored: set[int], options: LabelOptions, notes: list[str]
) -> dict[int, int | None]:
    first = min(table.ids)
    shift = options.first_label if first == 0 else 0
    ids = {value + shift: label for value, label in table.ids.items()}
    if len(table.names) == 1 and table.ids == {0: 0} and stored == {0, 1} and not shift:
        table.names.insert(0, "background")
        ids[1] = 1
    if options.first_label == 1:
        ids.setdefault(0, None)
    for value, label in (options.label_map or {}).items():
        if (
            label is not None
            and not 0 <= label < len(table.names)
            and label not in (255, options.ignore_index)
        ):
            raise InputError(
                f"label_map sends {value} to {label}, but the classes are 0 to "
                f"{len(table.names) - 1}. Choose one, or None (in a config, null) to ignore it."
            )
        ids[value] = label if label is not None and 0 <= label < len(table.names) else None
    if options.ignore_index is not None:
        ids[options.ignore_index] = None
    whites = (stored & _WHITES) - ids.keys()
    if whites and stored - whites <= {0} and len(table.names) <= 2 and options.first_label == 0:
        if len(table.names) == 1:
            table.names.insert(0, "background")
        notes.append(f"The masks are black and white: {some(whites)} is {table.names[1]!r}.")
        return ids | dict.fromkeys(whites, 1)
    ids |= dict.fromkeys(whites | (stored & {-1, -100}) - ids.keys())
    if void := sorted(value for value in stored if ids.get(value, 0) is None):
        notes.append(f"Pixels stored as {some(void, 20)} are unlabelled, and are ignored.")
    if 255 in stored and (label := ids.get(255)) is not None:
        notes.append(f"255 is the class {table.names[label]!r}.")
    return ids


def _fault(pair: Pair, facts: Facts, reader: LabelReader, source: str) -> Fault | None:
    if facts.lossy:
        return Fault(
            str(pair.mask), "is a JPEG or the like, whose compression smears labels", _LOSSY_REMEDY
        )
    labels = reader.meanings(facts.kind, facts.values, facts.colours)
    stray = [index for index, label in enumerate(labels) if label is None]
    if not stray:
        return None
    if facts.kind == "colour" and not reader.colours:
        remedy = (
            "Add a class_dict.csv with the columns name, r, g, b, or set threshold for two classes."
        )
        return Fault(
            str(pair.mask), "is in colour, and no table says what the colours mean", remedy
        )
    if facts.kind in reader.by_colour:
        shown = facts.colours or [it * GREY if facts.kind == "grey" else it for it in facts.values]
        finding = f"has the colour {some(unpack(shown[index]) for index in stray)}, not in {source}"
        return Fault(
            str(pair.mask), finding, "Correct the mask, or add the colour as a class or as Void."
        )
    values = some(ids_in(facts, reader.by_colour)[index] for index in stray)
    known = [
        value for value, label in reader.ids.items() if label is not None and value not in _WHITES
    ]
    span = f"{min(known, default=0)} to {max(known, default=0)}"
    finding = f"has the value {values}; the ids in {source} are {span}"
    return Fault(str(pair.mask), finding, _ID_REMEDY)
