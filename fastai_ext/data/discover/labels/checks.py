"""Find the masks that a `LabelScheme` can't read, or would misread."""

from collections.abc import Iterator, Mapping

from fastai_ext.data.discover.labels.encodings import ids_in
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.pair import Pair
from fastai_ext.data.scan import SampleStats
from fastai_ext.errors import Fault, some
from fastai_ext.imaging.decoding import GREY, WHITES, unpack

__all__ = ["mask_faults"]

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
