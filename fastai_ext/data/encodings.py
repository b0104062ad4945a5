"""Decide whether the numbers in masks count or their colours, and find masks that disagree."""

from collections.abc import Mapping

from fastai_ext.data.classes import ClassTable
from fastai_ext.data.pairing import Pair
from fastai_ext.data.scan import Facts
from fastai_ext.errors import Fault
from fastai_ext.images import unpack

__all__ = ["GREY", "ids_in", "kinds_read_by_colour", "palette_faults"]

GREY = 0x010101  # times a level, it is that level as a packed colour


def ids_in(facts: Facts, by_colour: frozenset[str]) -> list[int]:
    if facts.kind == "palette" and "grey palette" in by_colour:
        return [colour // GREY for colour in facts.colours]
    return facts.values


def kinds_read_by_colour(
    facts: Mapping[Pair, Facts], table: ClassTable | None, colours: dict[int, int | None]
) -> frozenset[str]:
    """Decide for palette and for grey masks whether their numbers count, or their colours."""
    palettes = [it for it in facts.values() if it.kind == "palette"]
    shown = {colour for it in palettes for colour in it.colours}
    greys = {value for it in facts.values() if it.kind == "grey" for value in it.values}
    kinds = {"colour"} if colours else set()
    # Black is in most tables and palettes alike, so it is no evidence that they belong together.
    if (
        colours
        and shown
        and (shown <= colours.keys() or 2 * len((shown - {0}) & colours.keys()) > len(shown - {0}))
    ):
        kinds.add("palette")
    elif shown and all(colour % GREY == 0 for colour in shown):
        # A GIF or an optimised PNG of a grey mask: its levels are the ids, if they can be.
        levels = {colour // GREY for colour in shown} - {255}
        indices = {value for it in palettes for value in it.values}
        valid = set(table.ids) if table else set(range(2 * len(levels) + 2))
        if (
            (levels <= valid and levels != {0})
            or not indices - {255} <= valid
            or (levels == {0} and len(indices) <= 2)
        ):
            kinds.add("grey palette")
    # A colour mask that shows only black or grey looks like a grey one.
    in_colour = any(it.kind in kinds for it in facts.values())
    if colours and table and (in_colour or not greys <= table.ids.keys()):
        coloured = {value for value in greys if value * GREY in colours}
        if coloured == greys or (in_colour and not greys - {255} <= table.ids.keys()):
            kinds.add("grey")
    return frozenset(kinds)


def palette_faults(
    facts: Mapping[Pair, Facts], by_colour: frozenset[str], n_classes: int
) -> list[Fault]:
    """Find palettes that an optimiser has reordered or cut, so that their indices are no ids."""
    if by_colour & {"palette", "grey palette"}:
        return []
    index_of: dict[int, tuple[int, Pair]] = {}
    colour_of: dict[int, tuple[int, Pair, bool]] = {}
    faults = []
    remedy = "Add a class_dict.csv with the columns name, r, g, b, so that the colours count."
    for pair, it in facts.items():
        colour_at = dict(zip(it.values, it.colours, strict=False))
        is_cut, findings = it.trimmed and len(it.values) < n_classes, []
        for index, colour in colour_at.items():
            here = f"has {unpack(colour)} at index {index}"
            earlier, other = index_of.setdefault(colour, (index, pair))
            # Unless the earlier index now shows another colour, two classes just share this one.
            if colour_at.get(earlier, colour) != colour:
                findings.append(f"{here}, but {other.mask.name} has it at {earlier}")
            # Whole palettes may differ: each tool has its own.
            usual, other, was_cut = colour_of.setdefault(index, (colour, pair, is_cut))
            if usual != colour and (is_cut or was_cut):
                findings.append(f"{here}, but {other.mask.name} has {unpack(usual)} there")
        faults += [Fault(str(pair.mask), finding, remedy) for finding in findings[:1]]
    return faults
