"""The rules that give stored values their meaning. Each returns a note when it acts."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fastai_ext.base.limits import MOST_CLASSES
from fastai_ext.base.tables import plain
from fastai_ext.data.classes import BACKGROUNDS, NO_TABLE, SPARE_IDS, ClassTable, find_class
from fastai_ext.data.discover.pixels import few, has_smoothed_rim, has_soft_edges
from fastai_ext.data.label_scheme import ids_in
from fastai_ext.data.manifest import DataOptions
from fastai_ext.data.pair import Pair
from fastai_ext.data.scan import SampleStats
from fastai_ext.errors import Fault, InputError, some
from fastai_ext.imaging.decoding import GREY, WHITES, pack, unpack

__all__ = ["RULES", "Draft", "Note", "ids_from_options", "kinds_read_by_colour"]

_FEW_LEVELS = 8  # soft edges with no more than these leave gaps that `infer_classes` refuses
_INSTANCES = " If they are the ids of objects, set threshold=1."


class Note(NamedTuple):
    """What a rule did. With `advice`, the user is also warned."""

    text: str
    advice: str = ""


@dataclass
class Draft:
    """What the rules read and change. It ends as a `LabelScheme`."""

    facts: Mapping[Pair, SampleStats]
    options: DataOptions
    table: ClassTable  # at first the user's, or NO_TABLE
    layout_table: ClassTable | None
    model_classes: list[str] | None = None  # those of the model that the data is opened for
    ids_are_known: bool = False  # whether the masks hold exactly the ids of `layout_table`
    palette_ids: bool = False
    ids: dict[int, int | None] = field(default_factory=dict)
    colours: dict[int, int | None] = field(default_factory=dict)
    by_colour: frozenset[str] = frozenset()
    faults: list[Fault] = field(default_factory=list)
    is_final: bool = False  # set by a rule after which no other applies

    def ids_by_mask(self) -> dict[Pair, list[int]]:
        """Return the stored ids of each mask that isn't read by colour, and isn't lossy."""
        coloured = self.by_colour | {"colour"}
        return {
            pair: ids_in(mask, self.by_colour)
            for pair, mask in self.facts.items()
            if mask.kind not in coloured and not mask.lossy
        }

    def stored_ids(self) -> set[int]:
        """Return every id that one of those masks holds."""
        return set().union(*self.ids_by_mask().values())


class Rule(NamedTuple):
    """A step of the decision. One that `infers` is skipped where the reader knows its ids."""

    apply: Callable[[Draft], Note | None]
    infers: bool


def ambiguous_class_file(draft: Draft) -> Note | None:
    """Where a class file can be read in two ways, take the model's, or the first that fits."""
    likely, other, options = draft.table, draft.table.alternative, draft.options
    if other is None:
        return None
    for table in (likely, other):
        if draft.model_classes in (table.names, ["background", *table.names]):
            draft.table = table
            return None
    stored = draft.stored_ids() - SPARE_IDS - {options.ignore_index}
    stored -= {0} if options.first_label == 1 else set()

    def fits(table: ClassTable) -> bool:
        shift = options.first_label if min(table.ids) == 0 else 0
        return stored <= {value + shift for value in table.ids}

    can_tell = not (draft.layout_table or options.label_map or options.threshold)
    if can_tell and not fits(other):
        return None
    # Titles have a capital and headers are one word, so "price labels" looks like a class.
    is_lower_case = other.names[0][:1].islower()
    if can_tell and not fits(likely):
        draft.table, in_doubt = other, not is_lower_case or len(other.names) > len(stored)
    else:
        in_doubt = is_lower_case and " " in other.names[0]
    text = f"{likely.source} can be read in two ways. The classes are {some(draft.table.names)}."
    advice = "If that is wrong, put the header id,name above rows such as 0,sky."
    return Note(text, advice if in_doubt else "")


def borrowed_layout(draft: Draft) -> Note | None:
    """Black-and-white masks in a public set's folders aren't that set's."""
    if draft.layout_table is None or draft.table.names:
        return None
    if {value for mask in draft.facts.values() for value in mask.values} != {0, 255}:
        return None
    source, draft.layout_table = draft.layout_table.source, None
    return Note(f"The masks hold only 0 and 255, so they aren't {source}.")


def classes_by_name(draft: Draft) -> Note | None:
    """Where the files name their classes, a list that has all those names only orders them."""
    native, table = draft.layout_table, draft.table
    if native is None or not draft.ids_are_known or not table.names:
        return None
    names, has_background = table.names, plain(native.names[0]) in BACKGROUNDS
    if has_background and not BACKGROUNDS & set(map(plain, names)):
        is_named = all(find_class(name, names) is not None for name in native.names[1:])
        if (
            find_class(names[0], native.names) is not None
            if is_named
            else len(names) == len(native.names) - 1
        ):
            names = [native.names[0], *names]
    places = {name: label for label, name in enumerate(names)}
    for name in native.names:  # the list may have it in another case
        if (label := find_class(name, names)) is not None and names[label] not in native.names:
            places.setdefault(name, label)
    if has_background:
        first = next((label for name, label in places.items() if plain(name) in BACKGROUNDS), 0)
        places.setdefault(native.names[0], first)
    if places.keys() >= set(native.names) and len(set(native.names)) == len(native.names):
        labels = {None: None} | dict(enumerate(places[name] for name in native.names))
        ids = {value: labels[label] for value, label in native.ids.items()}
    else:
        moved = any(places.get(name, label) != label for label, name in enumerate(native.names))
        if moved and names != native.names and not draft.options.label_map:
            finding = f"lacks {some(name for name in native.names if name not in places)}"
            remedy = f"List all of {native.source}, or give new names in their order."
            draft.faults, draft.is_final = [Fault(table.source, finding, remedy)], True
        if draft.faults or names is table.names:
            return None
        ids = native.ids
    colours = table.colours if names is table.names else {}
    draft.table, draft.layout_table = replace(table, names=names, ids=ids, colours=colours), None
    return Note(f"The labels are {native.source}, in the order of {table.source}.")


def classes_from_layout(draft: Draft) -> Note | None:
    """Use the format's own classes. A class file with as many only renames them."""
    native, table = draft.layout_table, draft.table
    if native is None:
        return None
    if not table.names:
        draft.table = native
        return Note(f"There is no class file, so the labels are {native.source}.")
    is_in_order = all(value == label for value, label in table.ids.items() if label is not None)
    fits = is_in_order or table.ids.items() <= native.ids.items()
    if len(table.names) == len(native.names) and fits:
        draft.table = replace(table, ids=native.ids)
        return Note(f"The labels are {native.source}, with the names of {table.source}.")
    return None


def smoothed_outlines(draft: Draft) -> Note | None:
    """Masks of one class whose outlines were anti-aliased are divided at the middle grey."""
    options, ids = draft.options, draft.ids_by_mask()
    has_options = options.label_map or options.first_label or options.ignore_index is not None
    if has_options or options.threshold is not None or len(draft.table.names) > 2:
        return None
    drawn = [pair for pair, held in ids.items() if max(held) > 0]
    is_grey = all(mask.kind == "grey" and not mask.lossy for mask in draft.facts.values())
    if not is_grey or any(not 128 <= max(ids[pair]) <= 255 for pair in drawn):
        return None
    if 2 * sum(len(ids[pair]) > _FEW_LEVELS for pair in drawn) <= len(drawn):
        return None

    def greyest(pair: Pair) -> int:  # a third class would have many pixels of one level
        levels = zip(draft.facts[pair].values, draft.facts[pair].counts, strict=True)
        return max((count for value, count in levels if 0 < value < 255), default=0)

    rims = [has_smoothed_rim(pair.mask_source.read()) for pair in few(drawn, 9)]
    suspects = (pair for pair in sorted(drawn, key=greyest)[-4:] if greyest(pair))
    if 2 * sum(rims) <= len(rims) or not all(
        has_soft_edges(it.mask_source.read()) for it in suspects
    ):
        return None
    draft.options = replace(options, threshold=128)
    return Note("The masks are black and white, with smoothed outlines.")


def threshold(draft: Draft) -> Note | None:
    """Divide the grey levels into two classes, if the user has given a threshold."""
    if (level := draft.options.threshold) is None:
        return None
    _refuse_id_options(draft.options, "threshold", None)
    names = draft.table.names or ["background", "object"]
    if len(names) > 2 or not 0 < level <= 65535:
        raise InputError(
            f"threshold={level} must be a grey level above 0, and is for two classes only; "
            f"there are {len(names)}. For more, save the masks as PNG with class ids."
        )
    draft.table = replace(draft.table, names=["background", *names][-2:])
    brightness = {label: max(rgb) for rgb, label in draft.table.colours.items()}
    bright = 0 if brightness.get(0, 0) > brightness.get(1, 255) else 1
    draft.ids, draft.is_final = {0: 1 - bright, 1: bright}, True
    palettes = [mask for mask in draft.facts.values() if mask.kind == "palette"]
    firsts = {mask.colours[0] for mask in palettes if mask.values[0] == 0}
    # Instance ids may have any colours. Only black at another index shows that colours count.
    if level == 1 and len(firsts) == 1:
        draft.palette_ids = firsts == {0} or not any(0 in mask.colours for mask in palettes)
    return Note(f"Levels from {level} up are {draft.table.names[bright]!r}.")


def kinds_read_by_colour(
    masks: Collection[SampleStats], ids: set[int], colours: set[int]
) -> frozenset[str]:
    """Return the kinds of mask whose colours count, given the class table's ids and colours."""
    palettes = [mask for mask in masks if mask.kind == "palette"]
    shown = {colour for mask in palettes for colour in mask.colours}
    greys = {value for mask in masks if mask.kind == "grey" for value in mask.values}
    kinds = {"colour"} if colours else set()
    # Black is in most tables and palettes alike, so it is no evidence that they belong together.
    inks = shown - {0}
    if shown and (shown <= colours or 2 * len(inks & colours) > len(inks)):
        kinds.add("palette")
    elif shown and all(colour % GREY == 0 for colour in shown):
        # A GIF or an optimised PNG of a grey mask: its levels are the ids, if they can be.
        levels = {colour // GREY for colour in shown} - {255}
        indices = {value for mask in palettes for value in mask.values}
        valid = ids or set(range(2 * len(levels) + 2))
        if (
            (levels <= valid and levels != {0})
            or not indices - {255} <= valid
            or (levels == {0} and len(indices) <= 2)
        ):
            kinds.add("grey palette")
    # A colour mask that shows only black or grey looks like a grey one.
    in_colour = any(mask.kind in kinds for mask in masks)
    if colours and ids and (in_colour or not greys <= ids):
        coloured = {value for value in greys if value * GREY in colours}
        if coloured == greys or (in_colour and not greys - {255} <= ids):
            kinds.add("grey")
    return frozenset(kinds)


def read_by_colour(draft: Draft) -> Note | None:
    """Decide for each kind of mask whether its numbers count, or its colours."""
    table, masks = draft.table, draft.facts.values()
    draft.colours = {int(pack(rgb)): label for rgb, label in table.colours.items()}
    draft.by_colour = kinds_read_by_colour(masks, set(table.ids), set(draft.colours))
    kinds = {mask.kind for mask in masks}
    if table.names and kinds and kinds <= draft.by_colour:
        _refuse_id_options(draft.options, "masks that are read by their colours", len(table.names))
    if "grey palette" in draft.by_colour:
        return Note("The masks' palettes are grey, so their levels are the ids.")
    if kinds & draft.by_colour:
        return Note(f"Masks are read by the colours in {table.source}.")
    return None


def soft_edges(draft: Draft) -> Note | None:
    """With no table, refuse the levels of blurred outlines, which would pass for many classes."""
    if draft.table is not NO_TABLE or draft.options.label_map or len(draft.model_classes or ()) > 2:
        return None
    ids = draft.ids_by_mask()
    rich = [pair for pair, held in ids.items() if len(held) > _FEW_LEVELS]
    richest = sorted(rich, key=lambda pair: -len(ids[pair]))[:3]
    if not rich or not all(has_soft_edges(pair.mask_source.read()) for pair in richest):
        return None
    remedy = (
        "If they are black and white, set threshold=128. If each level is a class, add a "
        "classes.txt."
    )
    draft.faults = [
        Fault(pair.mask_source.name, f"has soft edges, with {len(ids[pair])} levels", remedy)
        for pair in rich
    ]
    draft.is_final = True
    return None


def infer_classes(draft: Draft) -> Note | None:
    """With no table, take the ids to run up to the highest, short of a suspicious gap."""
    if draft.table is not NO_TABLE:
        return None
    first, mapping = draft.options.first_label, draft.options.label_map or {}
    void = {draft.options.ignore_index, 65535}
    mapped = [
        label for label in mapping.values() if label is not None and label not in {255, *void}
    ]
    ids = sorted(value - first for value in draft.stored_ids() - void - mapping.keys())
    if 254 not in ids:
        ids = [label for label in ids if label + first != 255]
    # Spread grey levels such as 0, 85 and 170 are no ids; a few absent classes are normal.
    plausible = [label for label in ids if label < max(4 * len(ids), 32)]
    count = max([*mapped, *plausible, 1]) + 1
    if count > MOST_CLASSES:
        raise InputError(
            f"The label {count - 1} is over the limit of {MOST_CLASSES:,} classes. Number the "
            f"classes from 0, in the masks and in label_map.{_INSTANCES}"
        )
    names = [f"class {index}" for index in range(count)]
    draft.table = ClassTable.from_names(names, "the inferred classes")
    text = f"There is no class file, so {count} classes were inferred from the masks."
    return Note(text, "To name them, add a classes.txt." + (_INSTANCES if count > 2 else ""))


def one_colour_on_black(draft: Draft) -> Note | None:
    """With two classes and no table of colours, the only colour besides black is the object."""
    coloured = (mask for mask in draft.facts.values() if mask.kind == "colour")
    inks = {value for mask in coloured for value in mask.values} - {0}
    if draft.colours or len(inks) != 1 or len(draft.table.names) != 2:
        return None
    [ink] = inks
    draft.colours, draft.by_colour = {0: 0, ink: 1}, draft.by_colour | {"colour"}
    return Note(f"The masks have one colour on black: {unpack(ink)} is {draft.table.names[1]!r}.")


def white_beside_ones(draft: Draft) -> Note | None:
    """Where some masks hold 0 and 1 and others 0 and 255, only 1-bit files are unambiguous."""
    options = draft.options
    has_options = options.label_map or options.first_label or options.ignore_index is not None
    if len(draft.table.names) != 2 or has_options or 255 in draft.table.ids:
        return None
    ids = draft.ids_by_mask()
    with_ones = [held for held in ids.values() if 1 in held]
    whites = [pair for pair, held in ids.items() if set(held) == {0, 255}]
    if not (whites and with_ones) or any(255 in held for held in with_ones):
        return None
    if all(draft.facts[pair].bilevel for pair in whites):
        draft.options = replace(options, label_map={255: 1})
        return Note("White in the 1-bit masks is the id 1 of the others.")
    finding = "has 0 and white, where others have 0 and 1, and none has both"
    remedy = "If white is the object, set label_map={255: 1}. If not, set ignore_index=255."
    draft.faults = [Fault(pair.mask_source.name, finding, remedy) for pair in whites]
    draft.is_final = True
    return None


def implied_background(draft: Draft) -> Note | None:
    """A table that names only the object, for masks of 0 and 1, leaves the background unsaid."""
    table = draft.table
    if table.ids != {0: 0} or draft.options.first_label or draft.stored_ids() != {0, 1}:
        return None
    draft.table = replace(table, names=["background", *table.names], ids={0: 0, 1: 1})
    return Note(f"Only {table.names[0]!r} is named, so 0 is 'background'.")


def ids_from_table(draft: Draft) -> Note | None:
    """Give each stored value its class in the table, counting from `first_label`."""
    first = draft.options.first_label
    shift = first if min(draft.table.ids) == 0 else 0
    draft.ids = {value + shift: label for value, label in draft.table.ids.items()}
    if first == 1:
        draft.ids.setdefault(0, None)
    return Note(f"The first class is stored as {shift}.") if shift else None


def ids_from_options(draft: Draft) -> Note | None:
    """Apply `label_map` and `ignore_index`, which overrule the table."""
    mapping, void = draft.options.label_map or {}, draft.options.ignore_index
    labels = range(len(draft.table.names))
    for value, label in mapping.items():
        if label not in labels and label not in (None, 255, void):
            raise InputError(
                f"label_map sends {value} to {label}, but the classes are 0 to "
                f"{labels[-1]}. Choose one, or None (in a config, null) to ignore it."
            )
        draft.ids[value] = label if label in labels else None
    if void is not None:
        draft.ids[void] = None
    return Note(f"label_map gives {some(mapping, 20)} their meaning.") if mapping else None


def black_and_white(draft: Draft) -> Note | None:
    """With at most two classes, and masks that hold only black and white, white is the object."""
    stored, names = draft.stored_ids(), draft.table.names
    whites = (stored & WHITES) - draft.ids.keys()
    if not whites or stored - whites - {0} or len(names) > 2 or draft.options.first_label:
        return None
    draft.table = replace(draft.table, names=["background", *names][-2:])
    draft.ids |= dict.fromkeys(whites, 1)
    draft.is_final = True
    return Note(f"The masks are black and white: {some(whites)} is {names[-1]!r}.")


def unlabelled_values(draft: Draft) -> Note | None:
    """255, 65535, -1 and -100 are unlabelled, unless they have a meaning by now."""
    stored = draft.stored_ids()
    # Past two classes 255 can't be the object, so it holds for masks that a run meets later too.
    spare = (stored & SPARE_IDS) | ({255} if len(draft.table.names) > 2 else set())
    draft.ids |= dict.fromkeys(spare - draft.ids.keys())
    if void := sorted(value for value in stored if draft.ids.get(value, 0) is None):
        return Note(f"Pixels stored as {some(void, 20)} are unlabelled, and are ignored.")
    return None


def class_stored_as_255(draft: Draft) -> Note | None:
    """Say so where 255 is a class, since it usually is unlabelled."""
    if (label := draft.ids.get(255)) is None or 255 not in draft.stored_ids():
        return None
    return Note(f"255 is the class {draft.table.names[label]!r}.")


RULES = [
    Rule(ambiguous_class_file, infers=True),
    Rule(borrowed_layout, infers=True),
    Rule(classes_by_name, infers=False),
    Rule(classes_from_layout, infers=False),
    Rule(smoothed_outlines, infers=True),
    Rule(threshold, infers=False),
    Rule(read_by_colour, infers=True),
    Rule(soft_edges, infers=True),
    Rule(infer_classes, infers=True),
    Rule(one_colour_on_black, infers=True),
    Rule(white_beside_ones, infers=True),
    Rule(implied_background, infers=True),
    Rule(ids_from_table, infers=False),
    Rule(ids_from_options, infers=False),
    Rule(black_and_white, infers=True),
    Rule(unlabelled_values, infers=True),
    Rule(class_stored_as_255, infers=False),
]


def _refuse_id_options(options: DataOptions, culprit: str, n_classes: int | None) -> None:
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
