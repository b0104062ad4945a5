"""Decide what a command asks of a run's folder, and whether the run can go on so."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from fastai_ext.base.devices import precision_on, why_no_precision
from fastai_ext.config.data import data_roots, open_data
from fastai_ext.config.load import (
    as_json,
    config_of,
    given_values,
    load_config,
    overridden_values,
    values_of,
    with_values,
)
from fastai_ext.config.network import choose_device
from fastai_ext.config.plan import Plan
from fastai_ext.config.resolve import RULES
from fastai_ext.config.schema import CODE_KEYS, KEYS, Config, KeyTag, keys_with
from fastai_ext.data.dataset import SegmentationData
from fastai_ext.data.seen import without_seen
from fastai_ext.errors import ConfigError
from fastai_ext.runs.folder import RunFolder
from fastai_ext.runs.learner import plan_for
from fastai_ext.runs.locations import LOCATION_KEYS, as_moved
from fastai_ext.runs.model import images_seen_by, masks_seen_by
from fastai_ext.runs.run import Run

__all__ = ["Request", "check_can_go_on", "read_request"]

_DATA_KEYS = {"data.path", "data.custom"}
_FREE = set(keys_with(KeyTag.FREE_ON_RESUME))
_KEPT_UNLESS_SET = {"epochs", *keys_with(KeyTag.FREE_IF_SET)}
_FIXED = KEYS.keys() - _FREE - _KEPT_UNLESS_SET


@dataclass(frozen=True)
class Request:
    """The config that a command amounts to, and the run that is in its folder, if any."""

    folder: RunFolder
    run: Run | None
    config: Config
    trust: bool

    def open_data(self) -> SegmentationData:
        """Open the data, by the run's manifest if it has begun. No seen image validates."""
        if self.run is None or not self.run.has_begun:
            seen = images_seen_by(self.config.model.weights) | masks_seen_by(self.config.teacher)
            return without_seen(open_data(self.config), seen)
        return without_seen(self.run.open_data(self.config), self.run.trained_on)

    def plan(self, dataset: SegmentationData) -> Plan:
        """Return the plan. A run that has begun keeps its own, and resolves nothing anew."""
        if self.run and self.run.has_begun and self.run.plan:
            return replace(self.run.plan, config=self.config)
        return plan_for(self.config, dataset, self.folder.path, trust=self.trust)


def read_request(out: Path, file: Path | None, overrides: Sequence[str], trust: bool) -> Request:
    """Combine a config file and overrides with the run in `out`, if there is one.

    Raises:
        UntrustedCodeError: Only the run names some code, and the user hasn't allowed it.
    """
    folder = RunFolder(out)
    if not folder.is_run():
        return Request(folder, None, _load(file, overrides), trust)
    run = Run.open(out, trust=trust)
    is_runs_file = file is not None and os.path.realpath(file) == os.path.realpath(folder.config)
    config = _combined(run, None if is_runs_file else file, overrides)

    typed = _load(file, overrides) if file and not is_runs_file else None
    named = {
        key
        for key, value in overridden_values(overrides).items()
        if not isinstance(value, dict) or "target" in value  # and not just its args
    }
    code = {key: attrgetter(key)(config) for key in CODE_KEYS if key not in named}
    if not is_runs_file:  # which the user has then named
        run.check_trust(
            {key: code[key] for key in code if not typed or code[key] != attrgetter(key)(typed)}
        )
    return Request(folder, run, config, trust)


def _load(file: Path | None, overrides: Sequence[str]) -> Config:
    """Load a config. Another run's is read through that run, which finds files that moved."""
    if file and file == RunFolder(file.parent).config and RunFolder(file.parent).pairs.exists():
        return Run.open(file.parent).config_with(overrides)
    return load_config(file, overrides)


def _combined(run: Run, file: Path | None, overrides: Sequence[str]) -> Config:
    """Return the config of a command that either describes a whole run, or lists changes to `run`.

    It describes a whole run if it has a config file, or names the data and a fixed setting. A key
    that began the run and that it leaves out is then a change. Any other key keeps the run's value,
    also after an upgrade that changes a default.
    """
    typed = overridden_values(overrides).keys()
    names_data = file is not None or bool(typed & _DATA_KEYS)
    if names_data and not (run.has_begun and run.plan):
        return _load(file, overrides)
    stored, began_with = values_of(run.config), run.record.settings
    if not run.has_begun:  # nothing is fixed yet, so the choices follow the changes
        given = {key: "auto" if began_with[key] == "auto" else stored[key] for key in began_with}
        return config_of(given | run.edits, overrides)

    if names_data and (file or typed & _FIXED - set(LOCATION_KEYS)):
        given = given_values(asked := _load(file, overrides))
        dropped = (began_with.keys() | _FREE) - _KEPT_UNLESS_SET
        changed = {key: values_of(asked)[key] for key in dropped - given.keys()} | given
    else:
        values = values_of(run.config_with(overrides))
        changed = {key: values[key] for key in typed | run.edits.keys()}
    # To repeat the first command's value, or to leave a choice open, asks for the run's value.
    now = Plan(run.config, as_json(changed), {})
    for key in changed.keys() & _FIXED - set(LOCATION_KEYS):
        was_open = run.plan is not None and run.plan.is_open(key)
        is_still_open = key in RULES and was_open and now.is_open(key)
        if is_still_open or (key in began_with and now.given[key] == began_with[key]):
            del changed[key]
    return _with_usable_precision(run, config_of(stored | changed), is_set="precision" in changed)


def _with_usable_precision(run: Run, config: Config, *, is_set: bool) -> Config:
    """Replace `auto`, and a precision that was chosen for a device that has it."""
    device = choose_device(config.device)
    was_chosen = not is_set and run.plan is not None and run.plan.is_open("precision")
    if config.precision == "auto" or (was_chosen and why_no_precision(device, config.precision)):
        return with_values(config, {"precision": precision_on(device, "auto")})
    return config


def check_can_go_on(run: Run, config: Config, dataset: SegmentationData) -> None:
    """Refuse other data or another config than the run's, and warn of pairs that have changed."""
    if run.plan is None:
        warnings.warn(f"{run.folder.config} is rebuilt from this command.", stacklevel=2)
    before = run.plan.config if run.plan else config
    differences = _compare_pairs(run, before, config, dataset)
    old, new = as_json(values_of(as_moved(before, config))), as_json(values_of(config))
    changes = [
        f"{key}: {old[key]} -> {new[key]}" for key in KEYS if key in _FIXED and old[key] != new[key]
    ]
    if run.record.classes not in ([], dataset.classes):
        changes.append(f"the data's classes: {run.record.classes} -> {dataset.classes}")
    if changes:
        # A run that failed in its first epoch has one checkpoint, and little to lose.
        only = run.folder.fit.within_epoch
        anew = f", or delete {only} to start anew" if run.folder.checkpoints() == [only] else ""
        undo = f"delete {run.folder.config}" if run.is_edited else "give nothing but the folder"
        raise ConfigError(
            "\n  ".join([f"{run.path} holds a run with another config:", *changes])
            + f"\nChoose another folder{anew}. To resume, restore those values, or {undo}."
        )
    for difference in differences:
        warnings.warn(f"{difference} To start anew, choose another folder.", stacklevel=2)


def _compare_pairs(run: Run, then: Config, now: Config, dataset: SegmentationData) -> list[str]:
    old, new = (as_json(config.data.path) for config in (then, now))
    if (before := run.pairs) and before.train:
        if before.overlaps(dataset, by_masks_too=old == new):
            return list(before.differences(dataset).values())
        finding = f"most of its training images aren't in {dataset.root}"
    elif old == new:
        return []
    elif not all(map(os.path.exists, data_roots(then))):
        return [f"{new} is taken to be what was at {old}, though its pairs can't be compared."]
    else:
        finding = f"{old} is still there, and its pairs can't be compared with those in {new}"
    raise ConfigError(
        f"{run.path} holds a run on other data (data.path: {old}): {finding}. Choose another "
        f"folder, and add model.weights={run.path} to start from this run's model."
    )
