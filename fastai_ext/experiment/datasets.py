"""Open the data set that a config names."""

from typing import Any

from fastai_ext.data.dataset import SegmentationData, read_dataset, with_checked_splits
from fastai_ext.data.labels import LabelReader
from fastai_ext.errors import ConfigError
from fastai_ext.experiment.imports import call_import
from fastai_ext.experiment.schema import Config

__all__ = ["has_same_labels", "open_data"]

_READING_KEYS = (
    *("classes", "ignore_index", "label_map", "first_label", "threshold"),
    *("mask_suffix", "skip_unpaired", "val_share"),
)


def open_data(
    config: Config, *, stored: LabelReader | None = None, **changes: Any
) -> SegmentationData:
    """Open the config's data set, with a run's `stored` labels if given.

    `changes` replace arguments of `open_dataset`.
    """
    if config.data.custom is not None and "root" not in changes:
        dataset = call_import(config.data.custom, "data.custom", root=config.data.path)
        if not isinstance(dataset, SegmentationData):
            raise ConfigError(
                f"data.custom returned a {type(dataset).__name__}. Return "
                'SegmentationData({"train": ..., "val": ...}, classes).'
            )
        return with_checked_splits(dataset)
    # The split stays the same under another `seed`, so that such runs can be compared.
    options: dict[str, Any] = (
        {"root": config.data.path}
        | {key: getattr(config.data, key) for key in _READING_KEYS}
        | changes
    )
    if options["root"] is None:
        raise ConfigError("No data was named. Pass --data DIR, or set data.path in the config.")
    return read_dataset(stored=stored, **options)


def has_same_labels(config: Config, other: Config) -> bool:
    """Return whether two configs name the same masks, and say the same about their values."""
    keys = {"path", "custom", *_READING_KEYS} - {"skip_unpaired", "val_share"}
    return config.data.model_dump(include=keys) == other.data.model_dump(include=keys)
