"""A run folder: what is in it, and how it is read back."""

import json
import platform
import shlex
import subprocess
import sys
import warnings
from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zlib import crc32

from fastai_ext import __version__
from fastai_ext.checkpoints.policy import Change, refused
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.labels import LabelReader
from fastai_ext.data.labels.stored import labels_from_json, labels_to_json
from fastai_ext.errors import CheckpointError, ConfigError, MissingFileError
from fastai_ext.experiment.components import build_model, choose_device, preprocessing_of
from fastai_ext.experiment.config import changes, load_config, to_yaml, with_run_values
from fastai_ext.experiment.datasets import label_options, labels_under
from fastai_ext.experiment.schema import Config
from fastai_ext.files import write_text
from fastai_ext.inference.predictor import Predictor
from fastai_ext.models.weights import load_weights

__all__ = ["RunFolder", "versions"]

FORMAT = 1
_LIBRARIES = ("fastai", "fastprogress", "torch", "torchvision", "timm", "numpy", "pandas", "Pillow")


def versions() -> dict[str, str]:
    """Return the versions of Python, the pack and the libraries that shape its results."""
    own = {"python": platform.python_version(), "fastai_ext": __version__}
    return own | {name: version(name) for name in _LIBRARIES}


def _git_commit() -> str | None:
    """Return the working directory's commit, or None outside git."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None


def _fingerprints(dataset: SegmentationData, split: str) -> list[str]:
    """Return a hash of each image, and one of its mask's counts. Only files have them."""
    return [
        f"{facts.digest} {crc32(repr((facts.values, facts.counts)).encode()):08x}"
        for facts in checked_split(dataset, split).facts
    ]


class RunFolder:
    """The files of `fastai-ext train --out path`."""

    NAME = "train"  # the `save` of `fit_and_log`

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path, self.record_path = path / "config.yaml", path / "run.json"
        self.predictor_path, self.report_path = path / "predictor.safetensors", path / "report.html"
        self.scores_path, self.picture_path = path / "class_scores.csv", path / "predictions.png"
        self.pairs_path = path / "checkpoints" / "pairs.json"
        self.csv_path = path / f"{self.NAME}.csv"
        self.best_path = path / "checkpoints" / f"{self.NAME}.pth"

    def record(self) -> dict[str, Any]:
        """Return run.json: the classes and labels, and the versions and command of each start."""
        if not self.record_path.is_file():
            raise MissingFileError(
                f"{self.path} is not a run: it has no run.json. Name the --out of a train command."
            )
        try:
            record = json.loads(self.record_path.read_bytes())
            if not isinstance(record, dict) or "format" not in record:
                raise ValueError("it is another program's")
        except ValueError as error:
            raise CheckpointError(
                f"{self.record_path} is damaged ({error}). Restore it, or name another folder."
            ) from None
        if record["format"] > FORMAT:
            raise CheckpointError(
                f"{self.path} has run format {record['format']}, and this fastai_ext reads up to "
                f"format {FORMAT}. Upgrade fastai_ext."
            )
        return record

    def config(self, overrides: Sequence[str] = ()) -> Config:
        """Return the run's resolved config."""
        self.record()
        return load_config(self.config_path, overrides)

    def _recorded_pairs(self) -> dict[str, list[str]]:
        return json.loads(self.pairs_path.read_bytes()) if self.pairs_path.exists() else {}

    def count_trained_on(self, dataset: SegmentationData, split: str) -> int:
        """Return how many of a split's images were in the run's training split."""
        trained = {hashes.split()[0] for hashes in self._recorded_pairs().get("train", ())}
        return sum(facts.digest in trained for facts in checked_split(dataset, split).facts)

    def classes(self) -> list[str] | None:
        """Return the classes of the run in this folder, if one has begun."""
        return self.record()["classes"] if self._has_begun() else None

    def stored_labels(self, config: Config) -> LabelReader | None:
        """Return what the run took its labels to mean, unless `config` has other data or options.

        A run of the first release stored none, so its labels are decided again.
        """
        record = self.record() if self._has_begun() else {}
        if (content := record.get("labels")) is None:
            return None
        then = self.config().model_dump()
        try:
            stored = labels_from_json(content)
            then["data"] |= record.get("label_options", {})  # config.yaml may be edited
            run_config = Config.model_validate(then)
        except ValueError as error:
            raise CheckpointError(
                f"The labels in {self.record_path} are damaged ({error}). Restore the file, or "
                'delete its "labels" entry to have them decided from the data again.'
            ) from None
        return stored and labels_under(config, stored, run_config)

    def is_finished(self) -> bool:
        """Return whether training has ended, and its results are all there."""
        return self.predictor_path.exists() and self.report_path.exists()

    def _has_begun(self) -> bool:
        has_model = self.predictor_path.exists() or any(self.best_path.parent.glob("*.pth"))
        return has_model and self.record_path.exists()

    def continuing(self, config: Config) -> Config:
        """Return `config`, with the defaults under which this folder's run began, if it has one."""
        if not self._has_begun():
            return config
        # The first release didn't record its settings, so there every key left out is the run's.
        return with_run_values(config, self.config(), self.record().get("settings", {}))

    def check_reusable(self, config: Config, dataset: SegmentationData) -> None:
        """Refuse a folder that holds another run, or files of the user's own under our names."""
        if not self.record_path.exists():
            for path in (self.config_path, self.predictor_path, self.report_path, self.csv_path):
                if path.exists():
                    raise ConfigError(
                        f"{self.path} is no run, but has a {path.name}. Choose another --out."
                    )
        elif self._has_begun():
            classes = Change("the data's classes", self.classes(), dataset.classes)
            if faults := refused([*changes(self.config(), config), classes]):
                raise ConfigError(
                    f"{self.path} holds a run with another config:\n  "
                    + "\n  ".join(
                        f"{fault.name}: {fault.before} -> {fault.now}" for fault in faults
                    )
                    + "\nChoose another --out, or restore those values to resume."
                )
            for name, before in self._recorded_pairs().items():
                if changed := set(before) ^ set(_fingerprints(dataset, name)):
                    count = len({hashes.split()[0] for hashes in changed})
                    message = (
                        f"{count} {name} pair(s) are new, gone or changed since this run began."
                    )
                    warnings.warn(f"{message} To start anew, choose another --out.", stacklevel=2)

    def record_start(
        self, config: Config, dataset: SegmentationData, settings: dict[str, Any]
    ) -> None:
        """Save the resolved config, and note this start. `settings` are the keys the user set."""
        start = {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "command": shlex.join(sys.argv),
            "directory": str(Path.cwd()),
            "git_commit": _git_commit(),
            "versions": versions(),
        }
        earlier = self.record()["starts"] if self.record_path.exists() else []
        # With data.custom, it is the user's code that says what the labels mean.
        reader = None if config.data.custom else checked_split(dataset, "train").reader
        record = {
            "format": FORMAT,
            "classes": dataset.classes,
            "palette": dataset.palette,
            "settings": self.record().get("settings", {}) if self._has_begun() else settings,
            "starts": [*earlier, start],
            "label_options": label_options(config),
            "labels": reader and labels_to_json(reader),
        }
        write_text(self.record_path, json.dumps(record, indent=2) + "\n")
        write_text(self.config_path, to_yaml(config))
        if not any(self.best_path.parent.glob("*.pth")):
            pairs = {name: _fingerprints(dataset, name) for name in ("train", "val")}
            write_text(self.pairs_path, json.dumps(pairs))

    def best_so_far(self, device: str) -> Predictor:
        """Return a predictor with the weights of the best checkpoint."""
        config, record = self.config(), self.record()
        if not self.best_path.exists():
            raise MissingFileError(
                f"{self.path} has no model yet. Run its train command again, to resume."
            )
        model = build_model(config, len(record["classes"]), download=False)
        load_weights(model, self.best_path)
        return Predictor(
            model.to(choose_device(device)).eval(),
            record["classes"],
            preprocessing=preprocessing_of(config, model),
            palette=[tuple(colour) for colour in record["palette"]],
        )

    def predictor(self, device: str = "auto") -> Predictor:
        """Return the run's predictor. `path` may also be an exported file."""
        if self.path.is_file():
            return Predictor.load(self.path, device=choose_device(device))
        if not self.predictor_path.exists():
            predictor = self.best_so_far(device)
            warnings.warn(
                f"{self.path} is unfinished, so this is its best model so far.", stacklevel=2
            )
            return predictor
        config, model = self.config(), None
        if config.model.custom is not None:
            model = build_model(config, len(self.record()["classes"]), download=False)
        return Predictor.load(self.predictor_path, model=model, device=choose_device(device))
