"""Compare runs, and the sets that the folds or seeds of one config form."""

import json
import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastai_ext.data.dataset import SegmentationData
from fastai_ext.data.formats.layout import split_name
from fastai_ext.data.splits import Split
from fastai_ext.errors import InputError, printable
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.run_sets import Settings, differing_keys, find_sets, settings_of
from fastai_ext.experiment.scoring import evaluate_split, open_split
from fastai_ext.inference.decision import object_class
from fastai_ext.metrics.bootstrap import count_groups, iou_scores
from fastai_ext.metrics.gains import Gain, Match, mean_and_spread, paired_gain

__all__ = ["compare_runs"]

_SPLIT_KEYS = ("data.fold", "data.group", "data.val_share")


class _Scored(NamedTuple):
    """A run's counts on a split. Runs with equal `pairs` were scored on the same images."""

    run: str
    split: str
    classes: list[str]
    pairs: Hashable
    overlaps: np.ndarray
    groups: list[str] | None

    @property
    def scores(self) -> np.ndarray:
        return iou_scores(self.overlaps.sum(0))


def compare_runs(
    runs: Sequence[Path],
    *,
    data: Path | None = None,
    settings: Sequence[str] = (),
    split: str | None = None,
    device: str = "auto",
    trust: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score runs on the first one's data. `options` are those of `Predictor.predict`.

    Returns:
        Plain values, with None for what is unknown. "runs" has each run's scores, and its gain over
        its "baseline". "sets" has each config's mean, spread, and gain over the first config.
        "differences" has each run's value for the keys that differ.
    """
    folders = [RunFolder(path, trust=trust) for path in runs]
    configs = [None if folder.path.is_file() else settings_of(folder) for folder in folders]
    scored = list(_score(folders, configs, data, settings, split, device, options))
    sets = [[scored[place] for place in members] for members in find_sets(configs)]
    first, lead = scored[0], object_class(scored[0].classes)
    values = {str(run): config.values for run, config in zip(runs, configs, strict=True) if config}
    return {
        "split": first.split,
        "images": len(first.overlaps),
        "groups": count_groups(first.groups),
        "object_class": lead,
        "runs": [_run_row(run, sets[0], values.get(run.run, {})) for run in scored],
        "sets": [_set_row(members, sets[0]) for members in sets],
        "differences": {
            key: {run: own[key] for run, own in values.items()} for key in differing_keys(configs)
        },
    }


def _score(
    folders: Sequence[RunFolder],
    configs: Sequence[Settings | None],
    data: Path | None,
    settings: Sequence[str],
    split: str | None,
    device: str,
    options: dict[str, Any],
) -> Iterator[_Scored]:
    """Score one model at a time. Where there are folds, each run takes its own held-out pairs."""
    asked = split_name(split or "val")
    has_folds = any(config and config.values["data.fold"] for config in configs)
    opened: dict[tuple[str, ...], tuple[SegmentationData, str]] = {}
    notes: set[str] = set()
    first = folders[0].predictor(device)
    for folder, config in zip(folders, configs, strict=True):
        predictor = first if folder is folders[0] else folder.predictor(device)
        own = _own_split(config, data) if config and has_folds and asked == "val" else ()
        if own not in opened:
            name = "val" if own else split
            opened[own] = open_split(folders[0], first, data, [*own, *settings], name)
        dataset, name = opened[own]
        for note in (note for note in dataset.notes if note not in notes):
            print(printable(note))
        notes.update(dataset.notes)
        if config and config.values["data.fold"] and asked != "train":
            dataset = _without_trained(folder, dataset, name)
        found = evaluate_split(folder, dataset, name, predictor, options)
        pairs = _identity(dataset, name)
        yield _Scored(str(folder.path), name, found.classes, pairs, found.overlaps, found.groups)


def _own_split(config: Settings, data: Path | None) -> tuple[str, ...]:
    """Return the settings that hold out what a run held out, or none on other data."""
    path = config.values["data.path"]
    if data is not None and data.resolve() != (path and Path(path).resolve()):
        return ()
    return tuple(
        f"{key}={json.dumps(config.values[key], ensure_ascii=False)}" for key in _SPLIT_KEYS
    )


def _without_trained(run: RunFolder, dataset: SegmentationData, split: str) -> SegmentationData:
    """Leave out what a run trained on: copies of an image, or pairs that have changed folds."""
    pairs, known = dataset[split], run.pairs() if run.pairs_path.parent.is_dir() else None
    if known is None or not isinstance(pairs, Split):
        return dataset
    seen = known.trained_on(dataset, split)
    if all(seen):
        raise InputError(
            f"{run.path} was trained on all of these {split} images. Compare it on its own fold, "
            "or on other data."
        )
    if any(seen):
        message = f"{run.path} was trained on {sum(seen)} of these images, which are left out."
        warnings.warn(message, stacklevel=2)
        pairs = pairs.subset([index for index, is_seen in enumerate(seen) if not is_seen])
    return replace(dataset, splits={split: pairs})


def _identity(dataset: SegmentationData, split: str) -> Hashable:
    pairs = dataset[split]
    if not isinstance(pairs, Split):  # a user's own split has no folds
        return split
    return tuple((pair.name, pair.image) for pair in pairs.pairs)


def _matches(baselines: Sequence[_Scored], others: Sequence[_Scored]) -> list[Match]:
    """Return a match for each fold, or other set of images, that both sides were scored on."""
    matches = []
    for pairs, groups in {run.pairs: run.groups for run in baselines}.items():
        one, other = (
            [run.overlaps for run in side if run.pairs == pairs] for side in (baselines, others)
        )
        matches += [Match(one, other, groups)] if other else []
    return matches


def _gain(baselines: Sequence[_Scored], others: Sequence[_Scored]) -> Gain:
    scores = others[0].scores
    if others[0] is baselines[0]:
        return Gain(*[0 * mean_and_spread([run.scores for run in others])[0]] * 3)
    matches = _matches(baselines, others)
    return paired_gain(matches) if matches else Gain(*[np.full_like(scores, np.nan)] * 3)


def _number(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _columns(classes: list[str], gain: Gain, scores: np.ndarray, **more: np.ndarray) -> Any:
    """Spell out arrays of the mIoU and each class's IoU, as keys and a list "per_class"."""

    def column(place: int, name: str) -> dict[str, Any]:
        bounds = [_number(gain.low[place]), _number(gain.high[place])]
        return {
            name: _number(scores[place]),
            **{f"{name}_{key}": _number(values[place]) for key, values in more.items()},
            "gain": _number(gain.mean[place]),
            "gain_interval": None if None in bounds else bounds,
        }

    per_class = [
        {"id": label, "name": name} | column(label + 1, "iou") for label, name in enumerate(classes)
    ]
    return column(0, "miou") | {"per_class": per_class}


def _run_row(run: _Scored, first_set: Sequence[_Scored], values: dict[str, Any]) -> dict[str, Any]:
    """Describe a run. Its baseline is the first run, or in that run's set the one of its fold."""
    baseline = next((own for own in first_set if own.pairs == run.pairs), None)
    return {
        "run": run.run,
        "fold": values.get("data.fold"),
        "seed": values.get("seed"),
        "images": len(run.overlaps),
        "groups": count_groups(run.groups),
        "baseline": baseline and baseline.run,
        **_columns(run.classes, _gain([baseline or first_set[0]], [run]), run.scores),
    }


def _set_row(runs: Sequence[_Scored], first_set: Sequence[_Scored]) -> dict[str, Any]:
    mean, spread = mean_and_spread([run.scores for run in runs])
    return {
        "runs": [run.run for run in runs],
        "shared_folds": len(_matches(first_set, runs)),
        **_columns(runs[0].classes, _gain(first_set, runs), mean, std=spread),
    }
