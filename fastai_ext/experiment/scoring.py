"""Evaluate runs."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastai_ext.base.devices import Precision
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.discover.labels.class_files import find_class_file
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import InputError, printable, some
from fastai_ext.evaluation.scores import Evaluation, evaluate
from fastai_ext.experiment.carried_labels import read_carried
from fastai_ext.experiment.config import overridden_keys
from fastai_ext.experiment.datasets import open_data
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.inference.inputs import scene_fault
from fastai_ext.inference.predictor import Predictor
from fastai_ext.metrics.boundary import DEFAULT_TOLERANCE
from fastai_ext.report.score_files import write_score_files

__all__ = ["allow_scenes", "check_classes", "evaluate_run", "evaluate_split", "open_split"]


def open_split(
    run: RunFolder,
    predictor: Predictor,
    data: Path | None,
    settings: Sequence[str],
    split: str | None,
) -> tuple[SegmentationData, str]:
    """Open the run's own data or other `data`, and return it with the name of the split to use."""
    if not run.path.is_file():
        config, carried = run.config(settings), None
    elif data is None:
        raise InputError(f"{run.path} doesn't say where its data is. Pass --data DIR.")
    else:
        config, carried = read_carried(predictor.label_options, settings, str(run.path))
    own, classes = config.data.path, predictor.classes
    if data is None and own is not None and not own.exists() and not config.data.custom:
        raise InputError(
            f"The data of {run.path} is no longer at {own}. If it has moved, tell the run once: "
            f"fastai-ext train --out {run.path} --data DIR. For other data, pass --data DIR here."
        )
    if data is None or data.resolve() == (own and own.resolve()):
        run.check_trust({"data.custom": config.data.custom})
        return open_data(
            config, stored=run.stored_labels(config), run_classes=classes
        ), split or "val"
    # Other data is scored whole, unless its validation part is asked for by name.
    changes: dict[str, Any] = {"root": data} | ({} if split == "val" else {"val_share": 0})
    # A run's fold is of its own data. A file can't tell which that is, so --split val says it.
    if "data.fold" not in overridden_keys(settings) and not (run.path.is_file() and split == "val"):
        changes["fold"] = None
    for name in ("images", "masks"):
        is_runs = f"data.{name}" not in overridden_keys(settings)
        if is_runs and os.path.isabs(getattr(config.data, name) or ""):  # not within `data`
            changes[name] = None
    if config.data.classes is None and not (data.is_dir() and find_class_file(data)):
        # The run's own file has the ids and the colours too.
        changes["classes"] = (own and own.is_dir() and find_class_file(own)) or classes
        changes["carried"] = carried
    dataset = open_data(config, run_classes=classes, **changes)
    return dataset, split or (next(iter(dataset)) if len(dataset.splits) == 1 else "val")


def check_classes(run: RunFolder, predictor: Predictor, dataset: SegmentationData) -> None:
    """Refuse data of other classes than the model's."""
    if dataset.classes != predictor.classes:
        raise InputError(
            f"{run.path} predicts {len(predictor.classes)} classes ({some(predictor.classes)}), "
            f"and the data has {len(dataset.classes)} ({some(dataset.classes)}). They must match."
        )


def allow_scenes(predictor: Predictor, pairs: CheckedSplit, size: Any) -> None:
    """Shrink far larger images with a warning, where `predict` refuses: their masks will tell."""
    findings = (scene_fault(shape, predictor.preprocessing) for shape in pairs.shapes)
    if size is None and (finding := next(filter(None, findings), None)):
        warnings.warn(f"{finding} Here it is shrunk.", stacklevel=2)
        predictor.preprocessing = replace(predictor.preprocessing, source_size=None)


def evaluate_split(
    run: RunFolder, dataset: SegmentationData, split: str, predictor: Predictor, options: Any
) -> Evaluation:
    """Score a split, and warn if the run was trained on some of it."""
    check_classes(run, predictor, dataset)
    allow_scenes(predictor, checked_split(dataset, split), options.get("size"))
    if seen := run.count_trained_on(dataset, split):
        warnings.warn(f"{run.path} was trained on {seen} of these {split} images.", stacklevel=2)
    return evaluate(predictor, dataset[split], dataset.ignore_index, split=split, **options)


def evaluate_run(
    run: Path,
    *,
    data: Path | None = None,
    settings: Sequence[str] = (),
    split: str | None = None,
    device: str = "auto",
    precision: Precision | None = None,
    tolerance: float | None = None,
    out: Path | None = None,
    trust: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Return the scores of a run's best model. `options` are those of `Predictor.predict`.

    `tolerance` is that of boundary F1, by default the run's. `out` is a folder for `SCORE_FILES`.
    """
    folder = RunFolder(run, trust=trust)
    predictor = folder.predictor(device)
    predictor.precision = precision or predictor.precision
    dataset, split = open_split(folder, predictor, data, settings, split)
    for note in dataset.notes:
        print(printable(note))
    if tolerance is None:
        tolerance = DEFAULT_TOLERANCE if run.is_file() else folder.config().boundary_tolerance
    evaluation = evaluate_split(
        folder, dataset, split, predictor, options | {"tolerance": tolerance}
    )
    if out is not None:
        name = dataset.root.resolve().name + (f", {split}" if len(dataset.splits) > 1 else "")
        pairs = checked_split(dataset, split)
        write_score_files(out, run.resolve().name, name, predictor, pairs, evaluation, **options)
    return {"run": str(run), "split": split, **evaluation.as_dict()}
