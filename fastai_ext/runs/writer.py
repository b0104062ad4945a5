"""Change a run's folder, in an order that a kill at any moment leaves consistent.

A run is finished when run.json has the hashes of its results. They are removed before the run is
changed, and come back all at once. The caller holds the folder's lock.
"""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zlib import crc32

from fastai_ext.base.files import remove_leftovers, write_text
from fastai_ext.config.load import as_json, to_yaml, values_of
from fastai_ext.config.plan import Plan
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.fitting import has_channel_files, pixel_type_of, source_size_of
from fastai_ext.errors import ConfigError, some
from fastai_ext.imaging.card import ImageSet
from fastai_ext.models.catalogue import look_up
from fastai_ext.runs.fingerprints import DatasetFingerprint
from fastai_ext.runs.folder import RunFolder, file_hash
from fastai_ext.runs.locations import LOCATION_KEYS
from fastai_ext.runs.model import images_seen_by, masks_seen_by
from fastai_ext.runs.record import Record, Start
from fastai_ext.runs.run import Run

__all__ = [
    "check_is_free",
    "clear_leftovers",
    "record_start",
    "repair",
    "staged_results",
    "taught_by",
]

_STAGING = ".results.partial"


def check_is_free(folder: RunFolder) -> None:
    """Refuse a new run a folder that has a file under one of a run's names."""
    for path in (folder.record, folder.config, *folder.results, folder.fit.csv, folder.pairs):
        if os.path.lexists(path):
            raise ConfigError(
                f"{folder.path} is no run, but has a {path.relative_to(folder.path)}. Move that "
                "file, or choose another folder."
            )


def clear_leftovers(folder: RunFolder) -> None:
    """Delete what killed writes left behind."""
    remove_leftovers(folder.record, folder.config, folder.pairs, *folder.hashed)
    if (folder.path / _STAGING).exists():
        shutil.rmtree(folder.path / _STAGING)


def record_start(
    folder: RunFolder,
    run: Run | None,
    plan: Plan,
    dataset: SegmentationData,
    photos: ImageSet,
) -> None:
    """Begin a run, or make the `run` that is there unfinished. `photos` have no masks."""
    pairs = _pairs_text(run, plan, dataset, photos)  # while its predictor is still there
    if run is not None:
        replaced = folder.results + [folder.fit.csv] * (run.record.results is not None)
        _keep_copies(folder, [path for path in replaced if not run.is_intact(path)])
        for path in reversed(folder.results):  # the report first, which people take for the end
            path.unlink(missing_ok=True)
    _write_record(folder, run, plan, dataset, None)
    write_text(folder.pairs, pairs)


def repair(run: Run, plan: Plan, dataset: SegmentationData) -> None:
    """Write a finished run's records again, if they were damaged or its files have moved."""
    if run.plan is not None and not run.problems:
        configs = run.record.written_config(run.folder), plan.config
        then, now = (as_json(values_of(config)) for config in configs)
        if all(then[key] == now[key] for key in LOCATION_KEYS):
            return
    _write_record(run.folder, run, plan, dataset, run.record.results)
    if run.pairs is None:
        write_text(run.folder.pairs, _pairs_text(run, plan, dataset, ImageSet()))


@contextmanager
def staged_results(run: Run) -> Iterator[RunFolder]:
    """Yield a hidden folder to write the results into, and then finish the run with them."""
    folder, stage = run.folder, RunFolder(run.path / _STAGING)
    stage.path.mkdir()
    try:
        yield stage
        _keep_copies(folder, folder.results)  # whatever the user put there meanwhile
        files = (*stage.results, folder.fit.csv, folder.fit.best)
        hashes = {path.name: file_hash(path) for path in files}
        write_text(folder.record, run.record.model_copy(update={"results": hashes}).to_json())
        for path in stage.results:
            path.replace(folder.path / path.name)
    finally:
        shutil.rmtree(stage.path)


def _keep_copies(folder: RunFolder, paths: list[Path]) -> None:
    """Save files that aren't as we wrote them, before they are replaced."""
    if paths := [path for path in paths if path.is_file()]:
        names, place = some(path.name for path in paths), folder.fit.set_aside([], paths)
        warnings.warn(f"The earlier {names} is kept in {place}.", stacklevel=2)


def _pairs_text(run: Run | None, plan: Plan, dataset: SegmentationData, photos: ImageSet) -> str:
    if run and run.has_begun:
        seen = run.trained_on
        labelled = seen - run.pairs.unlabelled if run.pairs else seen
    else:
        weights, teacher = plan.config.model.weights, plan.config.teacher
        seen, labelled = images_seen_by(weights), masks_seen_by(weights) | masks_seen_by(teacher)
    pairs = DatasetFingerprint.of(dataset, seen | photos, labelled)
    return pairs.model_copy(update={"taught_by": taught_by(plan, photos)}).model_dump_json()


def taught_by(plan: Plan, photos: ImageSet) -> str:
    """Return a hash of a run's unlabelled images and of its teacher, or "" if it has none."""
    if plan.config.unlabelled is None:
        return ""
    teacher = plan.config.teacher
    weights = teacher and file_hash(RunFolder(teacher).predictor if teacher.is_dir() else teacher)
    return f"{crc32(repr((photos.digests, weights)).encode()):08x}"


def _write_record(
    folder: RunFolder,
    run: Run | None,
    plan: Plan,
    dataset: SegmentationData,
    results: dict[str, str] | None,
) -> None:
    model = plan.config.model
    backbone: Any = run.record.backbone if run and run.has_begun else {}
    if not backbone and not model.custom and ":" in model.backbone:
        backbone = look_up(model.backbone, model.backbone_options).arguments()
    record = Record(
        starts=[*(run.record.starts if run else ()), Start.now()],
        folder=str(folder.path.absolute()),
        config=to_yaml(plan.config),
        settings=plan.given,
        reasons=plan.reasons,
        backbone=backbone,
        manifest=None if plan.config.data.custom else dataset.manifest,
        classes=dataset.classes,
        palette=dataset.palette,
        ignore_index=dataset.ignore_index,
        overlapping=dataset.overlapping,
        channel_files=has_channel_files(checked_split(dataset, "train")),
        pixel_type=pixel_type_of(checked_split(dataset, "train")),
        source_size=source_size_of(checked_split(dataset, name) for name in dataset),
        results=results,
    )
    if run is None:  # without run.json, config.yaml would pass for the user's own
        write_text(folder.record, record.to_json())
    else:
        damaged = [problem.path for problem in run.problems if problem.path == folder.record]
        _keep_copies(folder, damaged + [folder.config] * (run.is_edited or run.plan is None))
    write_text(folder.config, record.config)
    if run is not None:  # a kill before this leaves config.yaml as if the user had edited it
        write_text(folder.record, record.to_json())
