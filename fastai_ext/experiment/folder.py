"""A run folder: what is in it, and how it is read back. Nothing here writes to it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from fastai_ext.checkpoints.format import DamagedError, read_checkpoint, read_origin
from fastai_ext.checkpoints.state import Weights
from fastai_ext.data.dataset import SegmentationData
from fastai_ext.data.discover.labels.stored import labels_from_json
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.errors import CheckpointError, ConfigError, MissingFileError, some
from fastai_ext.experiment.carried_labels import labels_to_carry
from fastai_ext.experiment.components import build_model, choose_device, preprocessing_of
from fastai_ext.experiment.config import (
    changes,
    config_from,
    given_settings,
    load_config,
    with_values,
)
from fastai_ext.experiment.datasets import labels_under
from fastai_ext.experiment.imports import untrusted_targets
from fastai_ext.experiment.locations import as_moved, carried, carried_along
from fastai_ext.experiment.pairs import Pairs
from fastai_ext.experiment.record import last_place, read_record, versions
from fastai_ext.experiment.results import finding_on, is_intact
from fastai_ext.experiment.schema import Config
from fastai_ext.experiment.yaml_text import LARGEST_BYTES, parse_yaml
from fastai_ext.inference.onnx.file import is_onnx
from fastai_ext.inference.predictor import Predictor
from fastai_ext.inference.predictor_file import read_predictor
from fastai_ext.models.weights import load_weights

__all__ = ["RunFolder", "versions"]


class RunFolder:
    """The files of `fastai-ext train --out path`.

    Args:
        path: The folder, or an exported file.
        trust: Allow the code that its config names to run.

    Attributes:
        faults: Each damaged or missing file that reading has done without, and has warned of.
    """

    NAME = "train"  # the `save` of `fit_and_log`

    def __init__(self, path: Path, *, trust: bool = False) -> None:
        self.path, self.trust = path, trust
        self.config_path, self.record_path = path / "config.yaml", path / "run.json"
        self.predictor_path, self.report_path = path / "predictor.safetensors", path / "report.html"
        self.scores_path, self.picture_path = path / "class_scores.csv", path / "predictions.png"
        self.pairs_path = path / "checkpoints" / "pairs.json"
        self.spare_record_path = path / "checkpoints" / "run.json"
        self.csv_path = path / f"{self.NAME}.csv"
        self.best_path = path / "checkpoints" / f"{self.NAME}.pth"
        self.within_epoch_path = self.best_path.with_suffix(".within_epoch.pth")
        self.result_paths = [
            self.predictor_path,
            self.scores_path,
            self.picture_path,
            self.report_path,
        ]
        self.faults: set[Path] = set()
        self._warned: set[str] = set()

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)

    @property
    def _rebuild(self) -> str:
        return f"`fastai-ext train --out {self.path}` rebuilds it"

    @property
    def _unfinished(self) -> str:
        return f"{self.path} is unfinished, so this is its best model so far."

    def _do_without(self, path: Path, finding: str, instead: str) -> None:
        self.faults.add(path)
        self._warn(f"{finding}, so {instead}. {self._rebuild}.")

    def check_trust(self, code: Mapping[str, Any]) -> None:
        """Refuse the imports of this run's config, by their keys, unless the user trusts it."""
        named = [f"{key}: {it}" for key, own in code.items() for it in untrusted_targets(own)]
        if named and not self.trust:
            raise ConfigError(
                f"{self.path} names code to run ({some(named)}). If you wrote it or trust it, add "
                "--trust, or in Python trust=True."
            )

    def _built_model(self, config: Config, n_classes: int) -> nn.Module:
        self.check_trust({"model.custom": config.model.custom})
        return build_model(config, n_classes, download=False)

    def _has_model(self) -> bool:
        return self.predictor_path.exists() or any(self.best_path.parent.glob(f"{self.NAME}*.pth"))

    def is_run(self) -> bool:
        """Return whether `train` has claimed this folder, whatever has become of its run.json."""
        records = self.record_path, self.spare_record_path
        return any(path.exists() for path in records) or self._is_plainly_a_run()

    def _is_plainly_a_run(self) -> bool:
        return self.pairs_path.is_file() and self._has_model()

    def has_begun(self) -> bool:
        """Return whether a run here has saved a model, so that its settings are fixed."""
        return self.is_run() and self._has_model()

    def record(self) -> dict[str, Any]:
        """Return run.json, or else its spare. Where both are lost, the run has an empty one."""
        if not self.is_run():
            raise MissingFileError(
                f"{self.path} is not a run: it has no run.json. Name the --out of a train command."
            )
        try:
            return read_record(self.record_path)
        except ValueError as error:
            finding = str(error)
        try:
            record, instead = read_record(self.spare_record_path), "its spare copy is used"
        except ValueError:
            if not self._is_plainly_a_run():
                raise CheckpointError(
                    f"{finding}, or is another program's. Restore it, or name another folder."
                ) from None
            record, instead = {}, "the labels are decided from the data again"
        self._do_without(self.record_path, finding, instead)
        return record

    def has_config(self) -> bool:
        """Return whether config.yaml is there, or else a copy of it."""
        return self.is_run() and (self.config_path.exists() or "config" in self.record())

    def config(self, overrides: Sequence[str] = ()) -> Config:
        """Return the run's resolved config, with any edits that the user has made to the file."""
        copy = self.record().get("config")
        if copy is None:
            self._check_early_config()
            return self._relocated(load_config(self.config_path, overrides))
        if not self.has_edited_config():
            return self._relocated(self._copied_config(copy, overrides))
        try:
            edited = load_config(self.config_path)
        except ConfigError as error:
            raise ConfigError(
                f"{error}\nCorrect {self.config_path}, or delete it: {self._rebuild}."
            ) from None
        if edits := [c for c in changes(self._copied_config(copy), edited) if c.before != c.now]:
            listed = some(f"{edit.name}: {edit.before} -> {edit.now}" for edit in edits)
            self._warn(f"{self.config_path} has been changed ({listed}). To undo that, delete it.")
        return self._relocated(load_config(self.config_path, overrides))

    def has_edited_config(self) -> bool:
        """Return whether config.yaml has anything but its copy's text, or the start of that."""
        path, finding, copy = self.config_path, "is missing", self.record().get("config")
        if copy is None:
            return False
        if path.is_file():
            with path.open("rb") as file:  # a crash may leave zeros for the blocks that it lost
                text, finding = file.read(LARGEST_BYTES + 1).rstrip(b"\0"), "is cut short"
            if text == copy.encode():
                return False
            if not copy.encode().startswith(text):
                return True
        self._do_without(path, f"{path} {finding}", "the copy in run.json is used")
        return False

    def _copied_config(self, copy: str, overrides: Sequence[str] = ()) -> Config:
        return config_from(parse_yaml(copy, str(self.record_path)), self.config_path, overrides)

    def _check_early_config(self) -> None:
        """Refuse a damaged config.yaml of a run from before run.json had a copy."""
        try:
            if "seed" not in given_settings(load_config(self.config_path)):
                raise ConfigError(f"{self.config_path} is cut short: its last key, seed, is gone.")
        except ConfigError as error:
            raise ConfigError(
                f"{error}\nRestore {self.config_path}. Or delete it, and run the train command "
                'that began the run: it is under "starts" in run.json.'
            ) from None

    def config_as_written(self) -> Config:
        """Return the config that the last start wrote, with the paths that it had then."""
        copy = self.record().get("config")
        return self.config() if copy is None else self._copied_config(copy)

    def started_config(self) -> Config:
        """Return the config of the last start, whatever edits config.yaml has had since."""
        return self._relocated(self.config_as_written())

    def _relocated(self, config: Config) -> Config:
        now = self.path.absolute()
        return carried_along(config, last_place(self.record()) or now, now)

    def backbone(self) -> dict[str, Any]:
        """Return the values of the keys that rebuild a hub's backbone without the hub, if any."""
        return {f"model.{key}": value for key, value in self.record().get("backbone", {}).items()}

    def offline_config(self) -> Config:
        """Return the config, with a hub's backbone under its name and options in timm."""
        return with_values(self.config(), self.backbone())

    def pairs(self) -> Pairs | None:
        """Return the hashes of the pairs at the last start, unless they are lost."""
        try:
            return Pairs.read(self.pairs_path)
        except (ValueError, FileNotFoundError):
            finding = finding_on(self.pairs_path)
            self._do_without(self.pairs_path, finding, "changes to the data go unnoticed")
            return None

    def count_trained_on(self, dataset: SegmentationData, split: str) -> int:
        """Return how many of a split's images the run was trained on, as far as is known."""
        pairs = self.pairs() if self.pairs_path.parent.is_dir() else None
        return pairs.count_trained_on(dataset, split) if pairs else 0

    def classes(self) -> list[str] | None:
        """Return the classes of the run in this folder, if one has begun."""
        return self.record().get("classes") if self.has_begun() else None

    def stored_labels(self, config: Config, *, may_move: bool = False) -> LabelScheme | None:
        """Return what the run took its labels to mean, unless `config` has other data or options.

        A run of the first release stored none, so its labels are decided again. With `may_move`,
        data in another place counts as the run's own.
        """
        record = self.record() if self.has_begun() else {}
        if (content := record.get("labels")) is None:
            return None
        then = (self.config() if self.has_config() else config).model_dump()
        try:
            stored = labels_from_json(content)
            then["data"] |= record.get("label_options", {})  # config.yaml may be edited
            run_config = self._relocated(Config.model_validate(then))
        except ValueError as error:
            raise CheckpointError(
                f"The labels in {self.record_path} are damaged ({error}). Restore the file, or "
                'delete its "labels" entry to have them decided from the data again.'
            ) from None
        if may_move and stored and stored.class_file and self.has_config():
            file = _moved_class_file(Path(stored.class_file), self.config_as_written(), config)
            stored = labels_from_json(content | {"class_file": str(file)})
        if may_move:
            run_config = as_moved(run_config, config)
        return stored and labels_under(config, stored, run_config)

    def results(self) -> dict[Path, str | None] | None:
        """Return the files of a finished run, each with its hash if known. None if unfinished."""
        record: dict[str, Any] = self.record() if self.is_run() else {"results": None}
        had_finished = self.predictor_path.exists() or self.report_path.exists()
        if (hashes := record.get("results", {} if had_finished else None)) is None:
            return None
        paths = [*self.result_paths, self.csv_path, self.best_path]
        return {path: hashes.get(path.name) for path in paths}

    def _best_weights(self) -> Weights:
        """Return the best checkpoint's weights. Each epoch's checkpoint has them too."""
        finding = f"{self.best_path} is missing"
        if self.best_path.exists():
            try:
                return read_checkpoint(self.best_path).weights
            except DamagedError as error:
                finding = str(error)
        epochs = {
            path: origin.epoch
            for path in self.best_path.parent.glob(f"{self.NAME}?*.pth")
            if (origin := read_origin(path))
        }
        for path in sorted(epochs, key=epochs.__getitem__, reverse=True):
            try:
                weights = read_checkpoint(path).best_weights
            except DamagedError as error:
                finding += f"; {error}"
                continue
            if weights is not None:
                self._do_without(self.best_path, finding, f"the copy in {path.name} is used")
                return weights
        if self.results() is not None:
            raise CheckpointError(
                f"{self.predictor_path} is missing or has changed, and no checkpoint can replace "
                f"it: {finding}. Restore one of them, or train again into another --out."
            )
        state = finding if self.best_path.exists() else f"{self.path} has no model yet"
        raise MissingFileError(f"{state}. To go on training: fastai-ext train --out {self.path}")

    def _record_with_classes(self) -> dict[str, Any]:
        if not (record := self.record()):
            raise CheckpointError(f"{self.record_path} had the run's classes. {self._rebuild}.")
        return record

    def weights(self) -> tuple[list[str], Weights]:
        """Return the classes and the weights of the best model, without building it."""
        path, results = self.predictor_path, {} if self.path.is_file() else self.results()
        if self.path.is_file() or (results and is_intact(path, results[path])):
            header, weights = read_predictor(self.path if self.path.is_file() else path)
            return header.classes, weights
        if results is None:
            self._warn(self._unfinished)
        return self._record_with_classes()["classes"], self._best_weights()

    def best_so_far(self, device: str) -> Predictor:
        """Return a predictor with the weights of the best checkpoint."""
        config, weights = self.offline_config(), self._best_weights()
        record = self._record_with_classes()
        model = self._built_model(config, len(record["classes"]))
        load_weights(model, weights)
        predictor = Predictor(
            model.to(choose_device(device)).eval(),
            record["classes"],
            preprocessing=replace(
                preprocessing_of(config, model), source_size=record.get("source_size")
            ),
            palette=[tuple(colour) for colour in record["palette"]],
            precision=config.predict_precision,
        )
        predictor.label_options = labels_to_carry(config, record.get("labels"))
        predictor.pixel_type = record.get("pixel_type")
        return predictor

    def predictor(self, device: str = "auto") -> Predictor:
        """Return the run's predictor. `path` may also be an exported file."""
        if self.path.is_file():
            chosen = None if device == "auto" and is_onnx(self.path) else choose_device(device)
            return Predictor.load(self.path, device=chosen)
        path, results = self.predictor_path, self.results()
        if results is None or not is_intact(path, results[path]):
            predictor = self.best_so_far(device)
            if results is None:
                self._warn(self._unfinished)
            else:
                self._do_without(path, finding_on(path), "the best checkpoint is used")
            return predictor
        header, model = read_predictor(path)[0], None
        if header.spec is None and (config := self.config()).model.custom is not None:
            model = self._built_model(config, len(header.classes))
        return Predictor.load(path, model=model, device=choose_device(device))


def _moved_class_file(file: Path, before: Config, now: Config) -> Path:
    if isinstance(now.data.classes, Path):
        return now.data.classes
    old, new = before.data.path, now.data.path
    return carried(file, old, new) if old and new else file
