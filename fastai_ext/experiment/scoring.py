"""Evaluate runs."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.labels.class_files import find_class_file
from fastai_ext.errors import InputError, printable, some
from fastai_ext.experiment.config import load_config, overridden_keys
from fastai_ext.experiment.datasets import open_data
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.inference.evaluation import Evaluation, evaluate
from fastai_ext.metrics.boundary import DEFAULT_TOLERANCE
from fastai_ext.report.score_files import write_score_files

__all__ = ["evaluate_run", "evaluate_split", "open_split"]


def open_split(
    run: RunFolder,
    classes: list[str],
    data: Path | None,
    settings: Sequence[str],
    split: str | None,
) -> tuple[SegmentationData, str]:
    if run.path.is_file() and data is None:
        raise InputError(f"{run.path} doesn't say where its data is. Pass --data DIR.")
    config = load_config(None, settings) if run.path.is_file() else run.config(settings)
    own = config.data.path
    if data is None and own is not None and not own.exists() and not config.data.custom:
        raise InputError(
            f"The data of {run.path} is no longer at {own}. If it has moved, tell the run once: "
            f"fastai-ext train --out {run.path} --data DIR. For other data, pass --data DIR here."
        )
    if data is None or data.resolve() == (own and own.resolve()):
        return open_data(
            config, stored=run.stored_labels(config), run_classes=classes
        ), split or "val"
    # Other data is scored whole, unless its validation part is asked for by name.
    changes: dict[str, Any] = {"root": data} | ({} if split == "val" else {"val_share": 0})
    if "data.fold" not in overridden_keys(settings):  # the run's fold is of its own data
        changes["fold"] = None
    if config.data.classes is None and not (data.is_dir() and find_class_file(data)):
        # The run's own file has the ids and the colours too.
        changes["classes"] = (own and own.is_dir() and find_class_file(own)) or classes
    dataset = open_data(config, run_classes=classes, **changes)
    return dataset, split or (next(iter(dataset)) if len(dataset.splits) == 1 else "val")


def evaluate_split(
    run: RunFolder, dataset: SegmentationData, split: str, predictor: Any, options: Any
) -> Evaluation:
    if dataset.classes != predictor.classes:
        raise InputError(
            f"{run.path} predicts {len(predictor.classes)} classes ({some(predictor.classes)}), "
            f"and the data has {len(dataset.classes)} ({some(dataset.classes)}). They must match."
        )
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
    tolerance: float | None = None,
    out: Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return the scores of a run's best model. `options` are those of `Predictor.predict`.

    `tolerance` is that of boundary F1, by default the run's. `out` is a folder for `SCORE_FILES`.
    """
    folder = RunFolder(run)
    predictor = folder.predictor(device)
    dataset, split = open_split(folder, predictor.classes, data, settings, split)
    for note in dataset.notes:
        print(printable(note))
    if tolerance is None:
        tolerance = DEFAULT_TOLERANCE if run.is_file() else folder.config().boundary_tolerance
    evaluation = evaluate_split(folder, dataset, split, predictor, options | {"tolerance": tolerance})
    if out is not None:
        name = dataset.root.resolve().name + (f", {split}" if len(dataset.splits) > 1 else "")
        pairs = checked_split(dataset, split)
        write_score_files(out, run.resolve().name, name, predictor, pairs, evaluation, **options)
    return {"run": str(run), "split": split, **evaluation.as_dict()}
