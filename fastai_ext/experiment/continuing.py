"""Decide what a command asks of a run folder, and whether its run can go on so."""

import os
import warnings
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from fastai_ext.base.devices import why_no_precision
from fastai_ext.base.distributed import on_main
from fastai_ext.checkpoints.policy import Change, refused
from fastai_ext.data.dataset import SegmentationData
from fastai_ext.errors import ConfigError
from fastai_ext.experiment.components import choose_device
from fastai_ext.experiment.config import (
    changes,
    config_of,
    given_settings,
    load_config,
    overridden_keys,
    overridden_values,
    values_of,
    with_values,
)
from fastai_ext.experiment.datasets import open_data
from fastai_ext.experiment.facts import Fact
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.locations import CODE_KEYS, LOCATION_KEYS, as_moved
from fastai_ext.experiment.pairs import Pairs
from fastai_ext.experiment.schema import KEYS, Config, keys_with

__all__ = ["Request", "check_can_go_on", "check_is_free", "open_own_data", "read_request"]

_DATA_KEYS = {"data.path", "data.custom"}
_KEPT_UNLESS_SET = {"epochs", *keys_with(Fact.FREE_IF_SET)}


class Request(NamedTuple):
    """The config that a command amounts to, and the keys that the user set, as JSON."""

    config: Config
    settings: dict[str, Any]


def _load(file: Path | None, overrides: Sequence[str]) -> Request:
    """Load a config. One in a run folder is read with the care that its run gives it."""
    source = RunFolder(file.parent if file else Path())
    is_stored = file == source.config_path and source.pairs_path.exists() and source.is_run()
    config = source.config(overrides) if is_stored else load_config(file, overrides)
    return Request(config, given_settings(config))


def _settled_keys() -> set[str]:
    """Return the keys whose values a run keeps for good."""
    return KEYS.keys() - {*keys_with(Fact.FREE_ON_RESUME), *LOCATION_KEYS, *_KEPT_UNLESS_SET}


def read_request(folder: RunFolder, file: Path | None, overrides: Sequence[str]) -> Request:
    """Combine a command with the run in `folder`, and refuse code that only the run names."""
    request = _combined(folder, file, overrides)
    if folder.is_run():
        typed = _load(file, overrides).config if file else None
        named = {
            key
            for key, value in overridden_values(overrides).items()
            if not isinstance(value, dict) or "target" in value  # and not just its args
        }
        code = {key: attrgetter(key)(request.config) for key in CODE_KEYS if key not in named}
        folder.check_trust(
            {key: own for key, own in code.items() if not typed or own != attrgetter(key)(typed)}
        )
    return request


def _combined(folder: RunFolder, file: Path | None, overrides: Sequence[str]) -> Request:
    """Combine a command's config file and overrides with the run in `folder`, if there is one.

    A command is complete if it has a config file, or names the data and a setting that a run
    keeps. There, leaving out a key that began the run is a change. Any other command is a list of
    changes to the stored config. Either way, a key that the user hasn't changed keeps the run's
    value, also after an upgrade that changes a default or the meaning of `auto`.
    """
    if not folder.is_run():
        return _load(file, overrides)
    keys = overridden_keys(overrides)
    is_stored = file is not None and os.path.realpath(file) == os.path.realpath(folder.config_path)
    names_data = not is_stored and (file is not None or bool(keys & _DATA_KEYS))
    if names_data and not (folder.has_begun() and folder.has_config()):
        return _load(file, overrides)

    # The first release didn't record its settings, so there every key left out is the run's.
    given_then = folder.record().get("settings", {})
    run, settled = folder.config(), _settled_keys()
    if given_then and not folder.has_begun() and not folder.has_edited_config():
        # Nothing is settled yet, so each `auto` follows the changes.
        again = {
            key: "auto" if given_then[key] == "auto" else value
            for key, value in values_of(run).items()
            if key in given_then
        }
        config = config_of(again, overrides)
        return Request(config, given_settings(config))
    if is_complete := names_data and (file is not None or bool(keys & settled)):
        config, given = _load(file, overrides)
    else:
        config = folder.config(overrides)
        given = {key: value for key, value in given_settings(config).items() if key in keys}
    may_be_dropped = {*given_then, *keys_with(Fact.FREE_ON_RESUME)} - _KEPT_UNLESS_SET

    def is_runs(key: str) -> bool:
        if key in given:
            return key in settled and key in given_then and given[key] == given_then[key]
        return not (is_complete and key in may_be_dropped)

    kept = {key: value for key, value in values_of(run).items() if is_runs(key)}
    settings = given_then | given
    if "precision" not in given and settings and settings.get("precision", "auto") == "auto":
        device = choose_device(kept.get("device", config.device))
        if run.precision != "auto" and why_no_precision(device, run.precision):
            kept["precision"] = "auto"  # it was chosen for another device
    return Request(with_values(config, kept), settings)


def open_own_data(folder: RunFolder, config: Config) -> SegmentationData:
    """Open the config's data, wherever it is now, with the labels of the run in `folder`."""
    labels, classes, has_begun = on_main(
        lambda: (folder.stored_labels(config, may_move=True), folder.classes(), folder.has_begun())
    )
    root = config.data.path
    if has_begun and root is not None and not config.data.custom and not os.path.exists(root):
        raise ConfigError(
            f"{root} doesn't exist. If the data of {folder.path} has moved, add --data DIR."
        )
    return open_data(config, stored=labels, run_classes=classes)


def check_is_free(folder: RunFolder) -> None:
    """Refuse a folder that is no run, and has a file of the user's own under one of our names."""
    for path in (folder.config_path, *folder.result_paths, folder.csv_path, folder.pairs_path):
        if os.path.lexists(path):
            raise ConfigError(
                f"{folder.path} is no run, but has a {path.relative_to(folder.path)}. Move that "
                "file, or choose another --out."
            )


def check_can_go_on(folder: RunFolder, config: Config, dataset: SegmentationData) -> None:
    """Refuse other data or another config than the run's, and warn of pairs that have changed."""
    if not folder.has_config():
        warnings.warn(f"{folder.config_path} is rebuilt from this command.", stacklevel=2)
    before = folder.started_config() if folder.has_config() else config
    differences = _compare_pairs(folder, before.data.path, config.data.path, dataset)
    classes = Change("the data's classes", folder.classes() or dataset.classes, dataset.classes)
    if faults := refused([*changes(as_moved(before, config), config), classes], lengthened=True):
        stored = (
            f"delete {folder.config_path}, which has been changed"
            if folder.has_edited_config()
            else f"give nothing but --out {folder.path}"
        )
        raise ConfigError(
            f"{folder.path} holds a run with another config:\n  "
            + "\n  ".join(f"{fault.name}: {fault.before} -> {fault.now}" for fault in faults)
            + f"\nChoose another --out{_way_to_start_anew(folder)}. To resume, restore those "
            f"values, or {stored}."
        )
    for difference in differences:
        warnings.warn(f"{difference} To start anew, choose another --out.", stacklevel=2)


def _way_to_start_anew(folder: RunFolder) -> str:
    """A run that failed in its first epoch has one checkpoint, and little to lose."""
    saved = list(folder.best_path.parent.glob(f"{folder.NAME}*.pth"))
    return f", or delete {saved[0]} to start anew" if saved == [folder.within_epoch_path] else ""


def _compare_pairs(
    folder: RunFolder, old: Path | None, new: Path | None, dataset: SegmentationData
) -> list[str]:
    before, now = folder.pairs(), Pairs.from_dataset(dataset)
    if before and before.train:
        if before.is_kin_of(now, masks_count=old == new):
            return before.differences(now)
        finding = f"most of its training images aren't in {dataset.root}"
    elif old == new:
        return []
    elif old is not None and not os.path.exists(old):
        return [f"{new} is taken to be what was at {old}, though its pairs can't be compared."]
    else:
        finding = f"{old} is still there, and its pairs can't be compared with those in {new}"
    raise ConfigError(
        f"{folder.path} holds a run on other data (data.path: {old}): {finding}. Choose another "
        f"--out, and add model.weights={folder.path} to start from this run's model."
    )
