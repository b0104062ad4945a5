"""Tell how runs' configs differ, and which runs are folds or seeds of one config."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from fastai_ext.experiment.config import as_json, values_of
from fastai_ext.experiment.facts import Fact
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.schema import KEYS, keys_with

__all__ = ["Settings", "differing_keys", "find_sets", "settings_of"]

_REPEATS = {"data.fold", "seed"}
# Unless the user sets them, these follow the training pairs, which each fold has others of.
_FROM_PAIRS = (
    *("data.size", "data.coverage", "data.window", "data.levels"),
    *("data.min_batches", "model.bn_momentum", "model.architecture", "model.frozen_stages"),
    *("data.batch_size", "validate_every", "augmentation.focus", "loss.class_weights"),
    *("augmentation.crop", "augmentation.scale", "augmentation.flip_vertical"),
)


class Settings(NamedTuple):
    """A run's value for each key as JSON, and the keys that it took from its training pairs."""

    values: dict[str, Any]
    automatic: set[str]


def settings_of(run: RunFolder) -> Settings | None:
    """Return what a run was trained with, or None for an exported file."""
    if not run.has_config():
        return None
    given = run.record().get("settings", {})
    defaults = {key: KEYS[key].default for key in _FROM_PAIRS}
    automatic = {key for key, default in defaults.items() if given.get(key, default) == default}
    return Settings(as_json(values_of(run.started_config())), automatic)


def _differences(one: Settings, other: Settings) -> set[str]:
    keys = {key for key in KEYS if one.values[key] != other.values[key]}
    return keys - (one.automatic & other.automatic) if "data.fold" in keys else keys


def differing_keys(runs: Sequence[Settings | None]) -> list[str]:
    """Return the keys in which any two runs differ, in the config's order."""
    found = {key for pair in combinations(filter(None, runs), 2) for key in _differences(*pair)}
    return [key for key in KEYS if key in found]


def find_sets(runs: Sequence[Settings | None]) -> list[list[int]]:
    """Gather the places of the runs that differ only in fold or seed. The first run's set is first.

    Keys such as `device` alter nothing that is learnt, and don't count. A second run of the same
    fold and seed would shrink the spread, so it starts another set.
    """
    free = set(keys_with(Fact.FREE_ON_RESUME))

    def is_repeat(one: Settings | None, other: Settings | None) -> bool:
        return bool(one and other and set() < _differences(one, other) - free <= _REPEATS)

    sets: list[list[int]] = []
    for place, run in enumerate(runs):
        for members in sets:
            if all(is_repeat(run, runs[member]) for member in members):
                members.append(place)
                break
        else:
            sets.append([place])
    return sets
