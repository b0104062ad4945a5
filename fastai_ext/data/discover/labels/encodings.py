"""Decide whether the numbers in masks count, or their colours."""

from collections.abc import Collection

from fastai_ext.data.scan import SampleStats
from fastai_ext.imaging.decoding import GREY

__all__ = ["ids_in", "kinds_read_by_colour"]


def ids_in(mask: SampleStats, by_colour: frozenset[str]) -> list[int]:
    """Return a mask's stored ids: its values, or the levels of a grey palette."""
    if mask.kind == "palette" and "grey palette" in by_colour:
        return [colour // GREY for colour in mask.colours]
    return mask.values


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
