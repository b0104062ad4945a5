"""Open the data set that a config names."""

from typing import Any

from fastai_ext.data.dataset import SegmentationData, read_dataset, with_checked_splits
from fastai_ext.data.discover.labels.decide import with_options
from fastai_ext.data.discover.labels.draft import LabelOptions
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.errors import ConfigError
from fastai_ext.experiment.config import as_json
from fastai_ext.experiment.facts import Fact
from fastai_ext.experiment.imports import call_import
from fastai_ext.experiment.schema import Config, values_with

__all__ = ["label_options", "labels_under", "open_data"]


def open_data(
    config: Config, *, stored: LabelScheme | None = None, **changes: Any
) -> SegmentationData:
    """Open the config's data set, with a run's `stored` labels if given.

    `changes` replace arguments of `open_dataset`.
    """
    if config.data.custom is not None and "root" not in changes:
        if config.data.fold is not None or config.data.group is not None:
            raise ConfigError(
                "data.fold and data.group can't apply to data.custom, which makes its own splits. "
                "Pass them to open_dataset in that code, through its args."
            )
        dataset = call_import(config.data.custom, "data.custom", root=config.data.path)
        if not isinstance(dataset, SegmentationData):
            raise ConfigError(
                f"data.custom returned a {type(dataset).__name__}. Return "
                'SegmentationData({"train": ..., "val": ...}, classes).'
            )
        return with_checked_splits(dataset)
    # The split stays the same under another `seed`, so that such runs can be compared.
    options: dict[str, Any] = (
        {"root": config.data.path} | values_with(config, Fact.FOR_OPEN_DATASET) | changes
    )
    if options["root"] is None:
        raise ConfigError("No data was named. Pass --data DIR, or set data.path in the config.")
    is_runs_own, rgb_only = "root" not in changes, config.model.in_channels == "rgb"
    return read_dataset(stored=stored, is_runs_own=is_runs_own, rgb_only=rgb_only, **options)


def label_options(config: Config) -> dict[str, Any]:
    """Return the options under which labels are decided, as JSON. A run stores them."""
    keys = values_with(config, Fact.DECIDES_LABELS).keys() - {"path", "custom"}  # those may move
    return as_json(config.data.model_dump(include=keys))


def labels_under(config: Config, stored: LabelScheme, run_config: Config) -> LabelScheme | None:
    """Return a run's labels under `config`'s options, or None if they must be decided again.

    An `ignore_index` or `label_map` entry that the run lacked changes only the value that it names.
    """
    now, then = config.data, run_config.data
    before, after = (values_with(own, Fact.DECIDES_LABELS) for own in (run_config, config))
    changed = {key for key in before if before[key] != after[key]}
    if not changed:
        return stored
    keeps_map = (then.label_map or {}).keys() <= (now.label_map or {}).keys()
    keeps_void = then.ignore_index in (None, now.ignore_index)
    if changed - {"ignore_index", "label_map"} or not (keeps_map and keeps_void):
        return None
    options = LabelOptions(ignore_index=now.ignore_index, label_map=now.label_map)
    return with_options(stored, options)
