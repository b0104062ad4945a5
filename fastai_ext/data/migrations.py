"""Derive the manifest of a run that stored none, by reading its data as that run did."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastai_ext.base.files import PathLike
from fastai_ext.data.dataset import Known, SegmentationData, existing, open_layout
from fastai_ext.data.discover.arrangement import discover, find_annotations
from fastai_ext.data.discover.folders import one_mask_each, with_name_lists
from fastai_ext.data.discover.labels.class_files import find_class_file
from fastai_ext.data.discover.labels.decide import labels_under, with_class_file
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.manifest import DataOptions, Decoder
from fastai_ext.errors import CheckpointError, DataError

__all__ = ["open_early_run"]


def open_early_run(
    root: PathLike,
    options: DataOptions,
    *,
    classes: list[str] | None,
    labels: Any,
    decoder: Decoder = "auto",
    began_with: DataOptions | None = None,
) -> SegmentationData:
    """Open the data of a run that has no manifest. The result has the one to store.

    Args:
        root: Where the data is now.
        options: The options to read it with.
        classes: The run's classes, unless its record is lost.
        labels: The JSON of its labels. The first release stored none.
        decoder: How its model reads images.
        began_with: The options under which `labels` were decided, if they may differ.

    Raises:
        CheckpointError: `labels` are damaged.
    """
    try:
        stored = None if labels is None else LabelScheme.from_json(labels)
    except ValueError as error:
        raise CheckpointError(
            f"The labels in the run's run.json are damaged ({error}). Restore the file, or "
            'delete its "labels" entry to have them decided from the data again.'
        ) from None
    path, classes = existing(root), stored.classes if stored else classes
    layout = _layout_then(path, options, classes)
    if stored and stored.value_names and not layout.table:  # masks came to its annotations later
        layout = find_annotations(path, options, is_early=True) or layout
    if stored and stored.class_file:  # it was named in full, and may have moved with the data
        file, found = Path(stored.class_file), find_class_file(layout.root)
        file = found if found and found.name == file.name and not options.classes else file
        stored = replace(stored, class_file=os.path.abspath(file))
    known_hash = labels and labels.get("class_file_hash")
    stored = stored and labels_under(stored, began_with or options, options)
    stored = with_class_file(stored, known_hash, layout.root, options)
    known = Known(classes, stored, decoder, decoder, known_hash, is_early=True)
    # Without classes, the run may be a later one that has lost its record.
    return open_layout(layout, options, known._replace(overlapping=False if classes else None))


def _layout_then(path: Path, options: DataOptions, classes: list[str] | None) -> Layout:
    """Find the run's files. It may have begun on one mask for each image, where there are more."""
    try:
        layout = discover(path, options, is_early=True)
    except DataError as error:
        if plain := _one_mask_each(path, options, f"A new one has {error}"):
            return plain
        raise
    if classes and layout.source.layers and layout.table and layout.table.names != classes:
        return _one_mask_each(path, options, "There are more.") or layout
    return layout


def _one_mask_each(path: Path, options: DataOptions, remark: str) -> Layout | None:
    """Return the pairs in the folders of the usual names, if they are sound."""

    def guess(root: Path, options: DataOptions) -> Layout:
        layout = with_name_lists(one_mask_each(root, options))
        return replace(layout, warnings=[f"The run goes on with one mask for each image. {remark}"])

    if path.is_dir() and options.images is None and options.masks is None:
        with suppress(DataError):  # then the run didn't begin so
            layout = discover(path, options, [guess], is_early=True)
            if layout.pairs and not any(split.faults for split in layout.splits.values()):
                return layout
    return None
