"""Settle what the masks mean, once for a whole data set: by the rules, or as a run stored it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from fastai_ext.data.discover.labels.checks import mask_faults
from fastai_ext.data.discover.labels.classes import ClassTable
from fastai_ext.data.discover.labels.draft import Draft, LabelOptions
from fastai_ext.data.discover.labels.encodings import kinds_read_by_colour
from fastai_ext.data.discover.labels.rules import RULES, ids_from_options
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.pair import Pair
from fastai_ext.data.scan import SampleStats
from fastai_ext.errors import Fault, some
from fastai_ext.imaging.palette import Palette

__all__ = ["Decision", "decide_labels", "renumbered_classes", "reuse_labels", "with_options"]

_STORED_REMEDY = (
    "A run keeps the meaning that its labels had when it began. Correct the mask, or begin a new "
    "run. To score it, you can also say what the value means, with ignore_index or label_map."
)


class Decision(NamedTuple):
    """The reader for a data set's masks, those that it can't read, and what to warn of."""

    reader: LabelScheme
    faults: list[Fault]
    warnings: list[str]


def decide_labels(draft: Draft, *, infer: bool = True) -> Decision:
    """Apply the rules in their order. `infer=False` skips those that guess from the masks."""
    notes, own = [], draft.layout_table if draft.ids_are_known else None
    for rule in RULES:
        if not draft.is_final and (infer or not rule.infers) and (note := rule.apply(draft)):
            notes.append(note)
    table, void = draft.table, draft.options.ignore_index
    table.check_limits()
    if void is None or 0 <= void < len(table.names) or draft.options.threshold is not None:
        void = 255 if len(table.names) <= 255 else -100
    reader = LabelScheme(
        classes=table.names,
        ids=draft.ids,
        colours=draft.colours,
        by_colour=draft.by_colour,
        threshold=draft.options.threshold,
        ignore_index=void,
        notes=[note.text for note in notes],
        kinds=frozenset(mask.kind for mask in draft.facts.values()),
        palette=_palette(draft),
        class_file=os.path.abspath(table.file) if table.file else None,
        palette_ids=draft.palette_ids,
        value_names=_value_names(own) if own else None,
    )
    faults = draft.faults or mask_faults(draft.facts, reader, table.source)
    return Decision(reader, faults, [" ".join(note) for note in notes if note.advice])


def reuse_labels(facts: Mapping[Pair, SampleStats], stored: LabelScheme) -> Decision:
    """Check the masks against the meaning that a run stored."""
    # The run knows nothing of a kind of mask that it never met, such as its first palette.
    new = {mask.kind for mask in facts.values()} - stored.kinds
    undecided = new | ({"grey palette"} if "palette" in new else set())
    by_colour = kinds_read_by_colour(facts.values(), set(stored.ids), set(stored.colours))
    reader = replace(
        stored,
        by_colour=(stored.by_colour - undecided) | (by_colour & undecided),
        kinds=stored.kinds | new,
    )
    return Decision(reader, mask_faults(facts, reader, "the run's labels", _STORED_REMEDY), [])


def _value_names(table: ClassTable) -> dict[int, str]:
    return {value: table.names[label] for value, label in table.ids.items() if label is not None}


def renumbered_classes(table: ClassTable, stored: LabelScheme) -> list[Fault]:
    """Find the values that a format's files called otherwise when the run began."""
    if stored.threshold is not None:
        return []
    remedy = "Restore the classes that the run began with, or begin a new run."
    then = stored.value_names or {}
    return [
        Fault(table.source, f"has {name!r} where the run has {then[value]!r}", remedy)
        for value, name in _value_names(table).items()
        if then.get(value, name) != name
    ]


def with_options(stored: LabelScheme, options: LabelOptions) -> LabelScheme | None:
    """Apply `label_map` and `ignore_index` over a run's labels, or return None if it has no ids."""
    if stored.threshold is not None or stored.kinds <= stored.by_colour:
        return None
    draft = Draft({}, options, ClassTable(stored.classes, {}), None, ids=dict(stored.ids))
    ids_from_options(draft)
    changed = [value for value, label in draft.ids.items() if stored.ids.get(value, -1) != label]
    note = f"Your options change the run's labels for {some(changed, 20)}."
    return replace(stored, ids=draft.ids, notes=[*stored.notes, note]) if changed else stored


def _palette(draft: Draft) -> Palette | None:
    """Return the class table's colours, if it has one for every class."""
    colours = {label: rgb for rgb, label in draft.table.colours.items()}
    labels = range(len(draft.table.names))
    return [colours[label] for label in labels] if colours.keys() >= set(labels) else None
