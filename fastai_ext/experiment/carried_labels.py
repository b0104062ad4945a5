"""What an exported file keeps of how its run read the masks, so that `evaluate` can do the same."""

from collections.abc import Sequence
from typing import Any

from fastai_ext.data.discover.labels.stored import labels_from_json
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.errors import CheckpointError, ConfigError
from fastai_ext.experiment.config import as_json, config_of, values_of
from fastai_ext.experiment.datasets import labels_under
from fastai_ext.experiment.facts import Fact
from fastai_ext.experiment.schema import KEYS, Config, keys_with

__all__ = ["labels_to_carry", "read_carried"]

# No key that names a file or code travels: the file may be a stranger's.
_KEYS = [key for key in keys_with(Fact.FOR_OPEN_DATASET) if key not in keys_with(Fact.PATH)]


def labels_to_carry(config: Config, labels: dict[str, Any] | None) -> dict[str, Any]:
    """Return a run's options for reading data as JSON, with the `labels` that a class file gave."""
    values = as_json(values_of(config))
    carried = {"settings": {key: values[key] for key in _KEYS if values[key] != KEYS[key].default}}
    if labels and labels.get("class_file") and labels.get("threshold") is None:
        carried["labels"] = labels | {"class_file": None, "class_file_hash": None, "notes": []}
    return carried


def read_carried(
    carried: dict[str, Any] | None, settings: Sequence[str], name: str
) -> tuple[Config, LabelScheme | None]:
    """Return the config of the file `name` under the user's `settings`, and any labels it kept."""
    carried = carried or {"settings": {}}
    try:
        if foreign := carried["settings"].keys() - _KEYS:
            raise ValueError(f"{min(foreign)[:80]!r} is none of them")
        own, labels = config_of(carried["settings"]), carried.get("labels")
        stored = labels and labels_from_json(labels | {"class_file": None})
    except (ConfigError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"The label options in {name} are damaged ({error}). Export it again."
        ) from None
    config = config_of(carried["settings"], settings)
    return config, labels_under(config, stored, own) if stored else None
