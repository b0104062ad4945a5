"""Settle what the masks mean, once for a whole data set: by the rules, or as a run stored it."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fastai_ext.base.targets import usual_ignore_index
from fastai_ext.data.classes import NO_TABLE, ClassTable
from fastai_ext.data.discover.labels.class_files import is_tools_file
from fastai_ext.data.discover.labels.rules import (
    RULES,
    Draft,
    Note,
    ids_from_options,
    kinds_read_by_colour,
)
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.label_scheme import LabelScheme, mask_faults
from fastai_ext.data.manifest import DataOptions, name_within
from fastai_ext.data.overlap import decide_overlap
from fastai_ext.data.pair import Pair, file_hash
from fastai_ext.data.rasterize.index import DrawnMask
from fastai_ext.data.scan import SampleStats
from fastai_ext.errors import Fault, printable, some

__all__ = ["check_labels", "decide_labels", "labels_under", "with_class_file"]

_STORED_REMEDY = (
    "A run keeps the meaning that its labels had when it began. Correct the mask, or begin a new "
    "run. To score it, you can also say what the value means, with ignore_index or label_map."
)
_LABEL_OPTIONS = (
    "classes",
    "ignore_index",
    "label_map",
    "first_label",
    "threshold",
    "mask_suffix",
    "masks",
)


def decide_labels(
    layout: Layout,
    stats: Mapping[Pair, SampleStats],
    options: DataOptions,
    given: ClassTable,
    model_classes: list[str] | None,
) -> tuple[LabelScheme, list[Fault], list[str]]:
    """Apply the rules in their order. Return the labels, the masks' faults, and the warnings."""
    if layout.source.layers and layout.source.layers.ids is not None:
        options = replace(options, threshold=None)  # it applies to each file of such a mask
    if (
        given.file
        and options.classes is None
        and is_tools_file(given.file)
        and model_classes not in (None, given.names)
    ):
        given = NO_TABLE  # the model was trained before such files were read
    draft = Draft(stats, options, given, layout.table, model_classes, layout.ids_are_known)
    notes, may_infer = [], not (layout.ids_are_known or given.is_exact)
    for rule in RULES:
        if not draft.is_final and (may_infer or not rule.infers) and (note := rule.apply(draft)):
            notes.append(note)
    options = replace(options, threshold=draft.options.threshold)
    table, void = draft.table, options.ignore_index
    table.check_limits()
    if void is None or 0 <= void < len(table.names) or options.threshold is not None:
        void = usual_ignore_index(len(table.names))
    colours, classes = {label: rgb for rgb, label in table.colours.items()}, range(len(table.names))
    labels = LabelScheme(
        classes=table.names,
        ids=draft.ids,
        colours=draft.colours,
        by_colour=draft.by_colour,
        threshold=options.threshold,
        ignore_index=void,
        kinds=frozenset(mask.kind for mask in stats.values()),
        palette=[colours[label] for label in classes] if colours.keys() >= set(classes) else None,
        class_file=name_within(layout.root, table.file) if table.file else None,
        palette_ids=draft.palette_ids,
        value_names=_value_names(layout) or None,
    )
    if not decide_overlap(stats.values(), labels, layout.source, options.overlapping)[0]:
        notes += _hidden_shapes(layout, stats)
    labels = replace(labels, notes=[note.text for note in notes])
    faults = draft.faults or mask_faults(stats, labels, table.source)
    return labels, faults, [" ".join(note) for note in notes if note.advice]


def _hidden_shapes(layout: Layout, stats: Mapping[Pair, SampleStats]) -> list[Note]:
    """Name the shapes of which a mask shows nothing, such as a door that its wall has covered."""
    names = {value: name for value, name in _value_names(layout).items() if name != "background"}
    lost = [
        f"{names[value]} in {pair.image.name}"
        for pair, sample in stats.items()
        if isinstance(pair.mask, DrawnMask)
        for value in pair.mask.hidden_values(names, sample.values)
    ]
    text = f"{len(lost)} shape(s) have no pixel in their mask: {some(lost)}."
    advice = "Each is covered by another shape, too thin, or outside its image."
    return [Note(text, advice)] if lost else []


def check_labels(
    layout: Layout, stats: Mapping[Pair, SampleStats], stored: LabelScheme
) -> tuple[LabelScheme, list[Fault]]:
    """Return stored labels, and the faults of the masks and the annotations that don't fit them."""
    # They say nothing of a kind of mask that is new, such as the first palette.
    new = {mask.kind for mask in stats.values()} - stored.kinds
    undecided = new | ({"grey palette"} if "palette" in new else set())
    by_colour = kinds_read_by_colour(stats.values(), set(stored.ids), set(stored.colours))
    by_colour = (stored.by_colour - undecided) | (by_colour & undecided)
    labels = replace(stored, by_colour=by_colour, kinds=stored.kinds | new)
    faults = mask_faults(stats, labels, "the run's labels", _STORED_REMEDY)
    remedy = "Restore the classes that the run began with, or begin a new run."
    for value, name in _value_names(layout).items() if stored.threshold is None else ():
        if layout.table and (then := (stored.value_names or {}).get(value, name)) != name:
            faults.append(
                Fault(layout.table.source, f"has {name!r} where the run has {then!r}", remedy)
            )
    return labels, faults


def _value_names(layout: Layout) -> dict[int, str]:
    """Return what a format's files call each stored value, if they name it."""
    if not (layout.ids_are_known and (table := layout.table)):
        return {}
    return {value: table.names[label] for value, label in table.ids.items() if label is not None}


def labels_under(labels: LabelScheme, then: DataOptions, now: DataOptions) -> LabelScheme | None:
    """Return the labels of `then` under the options of `now`, or None if they must be decided.

    An `ignore_index` or a `label_map` entry that is added changes only the value that it names.
    """
    changed = {key for key in _LABEL_OPTIONS if getattr(then, key) != getattr(now, key)}
    old, new = then.classes, now.classes
    if (
        isinstance(old, Path)
        and isinstance(new, Path)
        and (old.name == new.name or os.path.exists(new))
    ):
        changed.discard("classes")  # it may have moved, which `with_class_file` tells by its bytes
    if not changed:
        return labels
    keeps_map = (then.label_map or {}).keys() <= (now.label_map or {}).keys()
    keeps_void = then.ignore_index in (None, now.ignore_index)
    is_added = changed <= {"ignore_index", "label_map"} and keeps_map and keeps_void
    return _with_options(labels, now) if is_added else None


def _with_options(stored: LabelScheme, options: DataOptions) -> LabelScheme | None:
    """Apply `label_map` and `ignore_index` over a run's labels, or return None if it has no ids."""
    if stored.threshold is not None or stored.kinds <= stored.by_colour:
        return None
    draft = Draft({}, options, ClassTable(stored.classes, {}), None, ids=dict(stored.ids))
    ids_from_options(draft)
    changed = [value for value, label in draft.ids.items() if stored.ids.get(value, -1) != label]
    note = f"Your options change the run's labels for {some(changed, 20)}."
    return replace(stored, ids=draft.ids, notes=[*stored.notes, note]) if changed else stored


def with_class_file(
    labels: LabelScheme | None, known_hash: str | None, folder: Path, options: DataOptions
) -> LabelScheme | None:
    """Follow the labels' class file to where it is now. Return None if it has been edited."""
    if labels is None or labels.class_file is None:
        return labels
    named = options.classes
    file = (
        named if isinstance(named, Path) and os.path.exists(named) else folder / labels.class_file
    )
    if file_hash(file) in (None, known_hash):  # the labels hold all that a lost file said
        return replace(labels, class_file=name_within(folder, file))
    message = f"{file} has changed since the run began, so it is read again."
    warnings.warn(printable(message), stacklevel=2)
    return None
