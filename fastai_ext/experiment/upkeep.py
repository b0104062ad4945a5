"""Change a run folder, in an order that a kill at any moment leaves consistent.

A run is finished when run.json has the hashes of its results. They are removed before the run is
changed, and come back all at once.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastai_ext.base.files import remove_leftovers, write_text
from fastai_ext.checkpoints.state import RunState
from fastai_ext.checkpoints.store import RunFiles
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.discover.labels.stored import labels_to_json
from fastai_ext.data.fitting import pixel_type_of, source_size_of
from fastai_ext.errors import printable, some
from fastai_ext.experiment.config import changes, to_yaml
from fastai_ext.experiment.datasets import label_options
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.locations import LOCATION_KEYS
from fastai_ext.experiment.pairs import Pairs
from fastai_ext.experiment.record import FORMAT, describe_start, read_record, record_text
from fastai_ext.experiment.results import file_hash, is_intact
from fastai_ext.experiment.schema import Config
from fastai_ext.models.catalogue import look_up

__all__ = [
    "clear_leftovers",
    "needs_repair",
    "record_repair",
    "record_start",
    "saved_state",
    "staged_results",
]

_STAGING = ".results.partial"


def _run_files(folder: RunFolder) -> RunFiles:
    return RunFiles(folder.path, Path(folder.best_path.parent.name), folder.NAME)


def clear_leftovers(folder: RunFolder) -> None:
    """Delete what killed writes left behind. The caller holds the folder's lock."""
    records = folder.record_path, folder.spare_record_path, folder.config_path, folder.pairs_path
    remove_leftovers(*records, *folder.result_paths, folder.csv_path, folder.best_path)
    if (folder.path / _STAGING).exists():
        shutil.rmtree(folder.path / _STAGING)


def saved_state(folder: RunFolder) -> RunState | None:
    """Return the state from which the run would go on, if a checkpoint is whole."""
    return _run_files(folder).saved_state()


def _keep_copies(folder: RunFolder, paths: list[Path]) -> None:
    """Save files that aren't as we wrote them, before they are replaced."""
    if paths := [path for path in paths if path.is_file()]:
        place = _run_files(folder).set_aside([], paths)
        print(printable(f"Kept the earlier {some(path.name for path in paths)} in {place}"))


def _write_record(folder: RunFolder, record: dict[str, Any]) -> None:
    for path in (folder.record_path, folder.spare_record_path):
        write_text(path, record_text(record))


def record_start(
    folder: RunFolder, config: Config, dataset: SegmentationData, settings: dict[str, Any]
) -> None:
    """Make the run unfinished, under the resolved `config`. The user set `settings`."""
    results = folder.results() or {}
    present = [path for path in folder.result_paths if path.exists()]
    replaced = [*present, folder.csv_path] if results else present
    _keep_copies(
        folder, [path for path in replaced if not (results and is_intact(path, results[path]))]
    )
    for path in reversed(present):  # the report first, which is what people take for the end
        path.unlink()
    earlier = folder.pairs() if folder.has_begun() else None
    _record(folder, config, dataset, settings, None)
    write_text(folder.pairs_path, Pairs.from_dataset(dataset, earlier).to_json())


def record_repair(
    folder: RunFolder, config: Config, dataset: SegmentationData, settings: dict[str, Any]
) -> None:
    """Write a finished run's records again, after they were damaged or its files moved."""
    results = (folder.results() or {}).items()
    _record(folder, config, dataset, settings, {path.name: known for path, known in results})
    if folder.pairs() is None:
        write_text(folder.pairs_path, Pairs.from_dataset(dataset).to_json())


def _record(
    folder: RunFolder,
    config: Config,
    dataset: SegmentationData,
    settings: dict[str, Any],
    results: dict[str, str | None] | None,
) -> None:
    is_claimed, text = folder.is_run(), to_yaml(config)
    earlier = folder.record() if is_claimed else {}
    # With data.custom, it is the user's code that says what the labels mean.
    reader = None if config.data.custom else checked_split(dataset, "train").reader
    record = {
        "format": FORMAT,
        "classes": dataset.classes,
        "palette": dataset.palette,
        "settings": earlier.get("settings", {}) if folder.has_begun() else settings,
        "starts": [*earlier.get("starts", ()), describe_start()],
        "label_options": label_options(config),
        "labels": reader and labels_to_json(reader),
        "pixel_type": pixel_type_of(checked_split(dataset, "train")),
        "source_size": source_size_of(checked_split(dataset, name) for name in dataset),
        "backbone": (folder.has_begun() and earlier.get("backbone")) or _hub_backbone(config),
        "folder": str(folder.path.absolute()),
        "config": text,
        "results": results,
    }
    if not is_claimed:  # without run.json, config.yaml would pass for the user's own
        _write_record(folder, record)
    else:
        is_edited = folder.has_edited_config() and folder.config_path.read_bytes() != text.encode()
        foreign = [folder.config_path] * is_edited
        _keep_copies(folder, [*foreign, *({folder.record_path} & folder.faults)])
    write_text(folder.config_path, text)
    if is_claimed:  # a kill before this leaves config.yaml as if the user had edited it
        _write_record(folder, record)


def _hub_backbone(config: Config) -> dict[str, Any]:
    model = config.model
    if model.custom or ":" not in model.backbone:
        return {}
    return look_up(model.backbone, model.backbone_options).arguments()


def needs_repair(folder: RunFolder, config: Config) -> bool:
    """Return whether a finished run's records are damaged, or name places that its files left."""
    if folder.faults or not folder.has_config() or not _has_spare_record(folder):
        return True
    moves = changes(folder.config_as_written(), config)
    return any(move.before != move.now for move in moves if move.name in LOCATION_KEYS)


def _has_spare_record(folder: RunFolder) -> bool:
    try:  # an early run never had one
        return "config" not in folder.record() or bool(read_record(folder.spare_record_path))
    except ValueError:
        return False


@contextmanager
def staged_results(folder: RunFolder) -> Iterator[RunFolder]:
    """Yield a hidden folder to write the results into, and then finish the run with them."""
    stage = RunFolder(folder.path / _STAGING)
    stage.path.mkdir()
    try:
        yield stage
        _keep_copies(folder, folder.result_paths)  # whatever the user put there meanwhile
        files = (*stage.result_paths, folder.csv_path, folder.best_path)
        hashes = {path.name: file_hash(path) for path in files}
        _write_record(folder, folder.record() | {"results": hashes})
        for path in stage.result_paths:
            path.replace(folder.path / path.name)
    finally:
        shutil.rmtree(stage.path)
