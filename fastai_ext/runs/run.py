"""A run, read from its folder once. Nothing here writes to it."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fastai_ext.config.data import data_options, data_roots, decoder_of, open_data
from fastai_ext.config.imports import untrusted_targets
from fastai_ext.config.load import (
    as_json,
    config_of,
    given_values,
    load_config,
    values_of,
    with_values,
)
from fastai_ext.config.plan import Plan
from fastai_ext.config.schema import Config
from fastai_ext.config.yaml_text import LARGEST_BYTES
from fastai_ext.data.dataset import SegmentationData, reopen
from fastai_ext.data.joining import join_datasets, only_from, options_for_each
from fastai_ext.data.migrations import open_early_run
from fastai_ext.errors import (
    CheckpointError,
    ConfigError,
    MissingFileError,
    MovedDataError,
    UntrustedCodeError,
    some,
)
from fastai_ext.imaging.card import ImageSet
from fastai_ext.inference.predictor_file import read_header
from fastai_ext.runs.fingerprints import DatasetFingerprint
from fastai_ext.runs.folder import RunFolder, file_hash
from fastai_ext.runs.locations import relocated
from fastai_ext.runs.record import Record

__all__ = ["Problem", "Run"]


class Problem(NamedTuple):
    """A missing or damaged file of a run, and how a command does without it."""

    path: Path
    finding: str
    instead: str

    @staticmethod
    def finding_on(path: Path) -> str:
        """Say what is wrong with a file that isn't as it was written."""
        return "is damaged or has been changed" if path.exists() else "is missing"

    @classmethod
    def of(cls, path: Path, instead: str) -> "Problem":
        """Describe such a file."""
        return cls(path, cls.finding_on(path), instead)

    def warn(self) -> None:
        """Tell the user."""
        message = f"{self.path} {self.finding}, so {self.instead}. Resuming the run rebuilds it."
        warnings.warn(message, stacklevel=3)


@dataclass(frozen=True)
class Run:
    """A run as `Run.open` found it.

    Args:
        folder: The paths of its files.
        record: Its run.json, in today's format.
        plan: Its plan, with its files where they are now. None if that is lost.
        pairs: The hashes of its pairs at the last start, unless they are lost.
        has_begun: Whether it has saved a model, so that its plan and its manifest are fixed.
        is_edited: Whether the user has changed config.yaml.
        problems: The files that it was opened without.
        trust: Whether the code that its config names may run.
    """

    folder: RunFolder
    record: Record
    plan: Plan | None
    pairs: DatasetFingerprint | None
    has_begun: bool
    is_edited: bool
    problems: list[Problem]
    trust: bool

    @classmethod
    def open(cls, path: Path, *, trust: bool = False) -> "Run":
        """Read, migrate and check the run in `path`, and warn of each problem.

        Raises:
            CheckpointError: The folder is no run, or one of a newer format.
        """
        folder, problems = RunFolder(path), list[Problem]()
        record = _read_record(folder, problems)
        plan = None
        if record.config:
            config = relocated(record.written_config(folder), Path(record.folder), path.absolute())
            plan = Plan(config, record.settings, record.reasons)
        is_edited = _is_edited(folder, record, problems)
        pairs = _read_pairs(folder, problems)
        for problem in problems:
            problem.warn()
        return cls(folder, record, plan, pairs, folder.has_model(), is_edited, problems, trust)

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self.folder.path

    @property
    def config(self) -> Config:
        """The config that the run last trained under."""
        if self.plan is None:
            raise ConfigError(
                f"{self.folder.config} is missing or damaged, and run.json has no copy. Restore "
                'it, or repeat the command that began the run: it is under "starts" in run.json.'
            )
        return self.plan.config

    @property
    def classes(self) -> list[str]:
        """The names of the model's classes."""
        if not self.record.classes:
            raise CheckpointError(
                f"{self.folder.record} had the run's classes. Resuming the run rebuilds it."
            )
        return self.record.classes

    @cached_property
    def edits(self) -> dict[str, Any]:
        """The keys to which the user has given other values in config.yaml."""
        if not self.is_edited:
            return {}
        try:
            now = given_values(load_config(self.folder.config))
        except ConfigError as error:
            raise ConfigError(f"{error}\nCorrect {self.folder.config}, or delete it.") from None
        then = as_json(values_of(self.record.written_config(self.folder)))
        edits = {key: value for key, value in now.items() if as_json(value) != then[key]}
        if edits:
            listed = some(f"{key}: {then[key]} -> {value}" for key, value in edits.items())
            message = f"{self.folder.config} has been changed ({listed}). To undo that, delete it."
            warnings.warn(message, stacklevel=3)
        return edits

    def config_with(self, overrides: Sequence[str] = ()) -> Config:
        """Return the config under the user's edits and overrides."""
        return config_of(values_of(self.config) | self.edits, overrides)

    @property
    def backbone(self) -> dict[str, Any]:
        """The values of the keys that rebuild a hub's backbone without the hub, if it has one."""
        return {f"model.{key}": value for key, value in self.record.backbone.items()}

    def offline_config(self) -> Config:
        """Return the config, with a hub's backbone under its name and options in timm."""
        return with_values(self.config, self.backbone)

    @property
    def trained_on(self) -> ImageSet:
        """The images that its model is known to have seen. Its predictor has a copy of them."""
        if self.pairs:
            return self.pairs.trained_on
        predictor = self.folder.predictor
        return (self.is_intact(predictor) and read_header(predictor).card.trained_on) or ImageSet()

    def is_intact(self, path: Path) -> bool:
        """Return whether the run is finished, and that result is still as it was written."""
        return (self.record.results or {}).get(path.name) == file_hash(path)

    def check_trust(self, code: Mapping[str, Any]) -> None:
        """Refuse the imports of this run's config, by their keys, unless the user trusts it."""
        named = [f"{key}: {name}" for key in code for name in untrusted_targets(code[key])]
        if named and not self.trust:
            raise UntrustedCodeError(
                f"{self.path} names code to run ({some(named)}). If you wrote it or trust it, "
                "pass trust=True."
            )

    def open_data(self, config: Config, only: Path | None = None) -> SegmentationData:
        """Open the run's own data where `config` has it, as the run has always read it.

        Of several sets, `only` names the one whose pairs are wanted.
        """
        roots, options, record = data_roots(config), data_options(config), self.record
        if config.data.custom or not roots:
            return open_data(config)
        for root in (root for root in roots if not os.path.exists(root)):
            raise MovedDataError(f"The data of {self.path} is not at {root}.")
        manifests = [record.manifest, *record.manifest.others] if record.manifest else []
        if self.plan and len(then := data_roots(self.plan.config)) != len(roots):
            raise ConfigError(
                f"{self.path} holds a run on {len(then)} data set(s) ({some(then)}), not on "
                f"{len(roots)}. Name them all, in that order. For other data, choose another "
                f"folder, and add model.weights={self.path} to start from this run's model."
            )
        if manifests:
            each = zip(manifests, roots, options_for_each(roots, options), strict=True)
            joined = join_datasets(*(reopen(*one) for one in each))
            if only is None or len(roots) == 1:
                return joined
            return only_from(joined, [root.resolve() for root in roots].index(only.resolve()))
        if len(roots) > 1:  # its record is lost
            return open_data(config)
        return open_early_run(
            roots[0],
            options,
            classes=record.classes or None,
            labels=record.labels,
            decoder=decoder_of(config),
            began_with=data_options(self.plan.config) if self.plan else None,
        )


def _read_record(folder: RunFolder, problems: list[Problem]) -> Record:
    if not folder.is_run():
        raise MissingFileError(
            f"{folder.path} is not a run: it has no run.json. Name the folder that train wrote."
        )
    try:
        return Record.read(folder)
    except ValueError as error:
        if not folder.is_plainly_a_run():
            raise CheckpointError(
                f"{folder.record} {error}, or is another program's. Restore it, or name another "
                "folder."
            ) from None
        problems.append(Problem(folder.record, str(error), "the data is discovered again"))
        return Record.salvaged(folder)


def _is_edited(folder: RunFolder, record: Record, problems: list[Problem]) -> bool:
    """Return whether config.yaml has anything but its copy's text, or the start of that."""
    text, copy = b"", record.config.encode()
    if folder.config.is_file():
        with folder.config.open("rb") as file:
            text = file.read(LARGEST_BYTES + 1)
    if copy and text != copy and copy.startswith(text):
        problems.append(Problem.of(folder.config, "the copy in run.json is used"))
    return bool(copy) and not copy.startswith(text)


def _read_pairs(folder: RunFolder, problems: list[Problem]) -> DatasetFingerprint | None:
    try:
        return DatasetFingerprint.model_validate_json(folder.pairs.read_bytes())
    except (ValueError, FileNotFoundError):
        if folder.checkpoints():  # users delete their whole folder, to save room
            problems.append(Problem.of(folder.pairs, "changes to the data go unnoticed"))
        return None
