"""Derive the manifest of a run that stored none, by reading its data as that run did."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fastai_ext.base.files import PathLike
from fastai_ext.data.dataset import SegmentationData, is_edited, labels_under, open_layout
from fastai_ext.data.discover.labels.class_files import find_class_file
from fastai_ext.data.formats import discover
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.manifest import DataOptions, Decoder, name_within
from fastai_ext.errors import CheckpointError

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
    layout = discover(root, options, stored.classes if stored else classes)
    if stored and stored.class_file:  # it was stored in full, and may have moved with the data
        file, found = Path(stored.class_file), find_class_file(layout.root)
        file = found if found and found.name == file.name and not options.classes else file
        file = options.classes if isinstance(options.classes, Path) else file
        stored = replace(stored, class_file=name_within(layout.root, file))
        stored = None if is_edited(file, labels.get("class_file_hash")) else stored
    stored = stored and labels_under(stored, began_with or options, options)
    return open_layout(layout, options, stored, classes, decoder, mask_decoder=decoder)
