"""Compare runs, and the sets that the folds or seeds of one config form."""

import json
import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastai_ext.config.data import data_roots
from fastai_ext.config.load import as_json, values_of
from fastai_ext.config.plan import Plan
from fastai_ext.config.resolve import RULES
from fastai_ext.config.schema import KEYS, KeyTag, keys_with
from fastai_ext.data.dataset import checked_split
from fastai_ext.data.formats.layout import split_name
from fastai_ext.data.seen import AllSeenError, seen_in, unseen
from fastai_ext.data.splits import Split
from fastai_ext.imaging.card import ImageSet
from fastai_ext.inference.decision import object_of
from fastai_ext.inference.options import PredictOptions
from fastai_ext.metrics.bootstrap import iou_scores
from fastai_ext.metrics.gains import Gain, Match, mean_and_spread, paired_gain
from fastai_ext.report.score_files import Evaluation
from fastai_ext.runs.model import images_seen_by
from fastai_ext.runs.run import Run
from fastai_ext.runs.scoring import DataRequest, OpenedData, TrainedModel

__all__ = ["Comparison", "RunSet", "ScoredRun", "compare_runs", "differing_keys", "find_sets"]

_SPLIT_KEYS = ("data.fold", "data.group", "data.val_share")


class ScoredRun(NamedTuple):
    """A run's counts on a split. Runs with equal `pairs` were scored on the same images."""

    name: str
    plan: Plan | None  # an exported file has none
    pairs: Hashable
    overlaps: np.ndarray
    groups: list[str] | None
    marks: list[str]  # what flatters its score

    @property
    def scores(self) -> np.ndarray:
        """The mIoU, and then each class's IoU."""
        return iou_scores(self.overlaps.sum(0))

    def value(self, key: str) -> Any:
        """Return a key's value as JSON, or None for an exported file."""
        return self.plan and as_json(values_of(self.plan.config)[key])


class RunSet(NamedTuple):
    """One or more runs of a config, with their gain over the baselines on the same images."""

    runs: list[ScoredRun]
    mean: np.ndarray
    spread: np.ndarray
    gain: Gain
    shared_folds: int


@dataclass(frozen=True)
class Comparison:
    """What `compare_runs` found.

    Args:
        object_class: Of two classes that don't overlap, the one by which runs are judged.
        runs: Each run by itself, in the order given.
        baselines: Each run's baseline: the first run, or the one of its fold in that run's set.
        sets: Each config's runs. The first is the baseline of the others.
        differences: The keys in which any two runs differ.
        notes: What was decided about the data.
    """

    split: str
    classes: list[str]
    object_class: int | None
    runs: list[RunSet]
    baselines: list[str | None]
    sets: list[RunSet]
    differences: list[str]
    notes: list[str]


def compare_runs(
    paths: Sequence[Path], request: DataRequest, options: PredictOptions, device: str, trust: bool
) -> Comparison:
    """Score runs on the first one's data. Where there are folds, each takes its own."""
    runs = [None if path.is_file() else Run.open(path) for path in paths]
    plans = [run.plan if run else None for run in runs]
    has_folds = any(plan and plan.config.data.fold for plan in plans)
    asks_for_val = split_name(request.split or "val") == "val"
    first = TrainedModel.open(paths[0], device, trust=trust)
    opened: dict[tuple[str, ...], OpenedData] = {}
    scored: list[ScoredRun] = []
    seen = list(map(images_seen_by, paths))
    for place, (path, plan) in enumerate(zip(paths, plans, strict=True)):  # one model at a time
        model = TrainedModel.open(path, device, trust=trust) if place else first
        own = _own_split(plan, request.root) if plan and has_folds and asks_for_val else ()
        if own not in opened:
            split = "val" if own else request.split
            opened[own] = first.open_data(
                DataRequest(request.root, [*own, *request.overrides], split)
            )
        # All are judged on what none has seen, unless they are folds that together saw it all.
        data = opened[own]
        try:
            data = _without(data, seen[place] if own else reduce(or_, seen))
        except AllSeenError:
            if not has_folds:
                raise
            data = _without(data, seen[place])
        found, pairs = model.evaluate(data, options), data.dataset[data.split]
        # A user's own split has no folds.
        names = tuple((it.name, it.image) for it in pairs.pairs) if isinstance(pairs, Split) else ()
        scored.append(
            ScoredRun(str(path), plan, names, found.overlaps, found.groups, _marks(found))
        )

    sets = [[scored[place] for place in members] for members in find_sets(plans)]
    baselines = [next((it for it in sets[0] if it.pairs == run.pairs), None) for run in scored]
    return Comparison(
        split=next(iter(opened.values())).split,
        classes=first.predictor.classes,
        object_class=object_of(first.predictor.card),
        runs=[
            _run_set([run], [it or scored[0]]) for run, it in zip(scored, baselines, strict=True)
        ],
        baselines=[baseline and baseline.name for baseline in baselines],
        sets=[_run_set(runs, sets[0]) for runs in sets],
        differences=differing_keys(plans),
        notes=list(dict.fromkeys(note for data in opened.values() for note in data.dataset.notes)),
    )


def _own_split(plan: Plan, root: Path | None) -> tuple[str, ...]:
    """Return the overrides that hold out what a run held out, or none on other data."""
    values = values_of(plan.config)
    if root is not None and root.resolve() not in map(Path.resolve, data_roots(plan.config)):
        return ()
    return tuple(f"{key}={json.dumps(values[key], ensure_ascii=False)}" for key in _SPLIT_KEYS)


def _without(data: OpenedData, seen: ImageSet) -> OpenedData:
    """Leave out the images that a model was trained on, unless train itself is asked for."""
    pairs = checked_split(data.dataset, data.split)
    if split_name(data.split) == "train":
        return data
    kept = unseen(pairs, seen_in(data.dataset.splits, seen), data.split)
    if n_left_out := len(pairs) - len(kept):
        message = f"{n_left_out} image(s) that a model was trained on are left out."
        warnings.warn(message, stacklevel=2)
    splits = {**data.dataset.splits, data.split: kept}
    return data._replace(dataset=replace(data.dataset, splits=splits))


def _marks(found: Evaluation) -> list[str]:
    """Return what flatters a model's score."""
    rule = found.card.decision
    is_tuned = rule.tuned_on is not None and (found.n_chosen_on or rule.tuned_on == found.split)
    marks = {
        "was trained on these images": found.n_trained_on,
        "had its epoch chosen on these images": found.n_chosen_on,
        f"has a threshold that was tuned on {rule.tuned_on}": is_tuned,
    }
    return [mark for mark, applies in marks.items() if applies]


def _matches(baselines: list[ScoredRun], others: list[ScoredRun]) -> Iterator[Match]:
    """Yield a match for each fold, or other set of images, that both sides were scored on."""
    for pairs, groups in {run.pairs: run.groups for run in baselines}.items():
        one, other = (
            [it.overlaps for it in side if it.pairs == pairs] for side in (baselines, others)
        )
        if other:
            yield Match(one, other, groups)


def _run_set(runs: list[ScoredRun], baselines: list[ScoredRun]) -> RunSet:
    mean, spread = mean_and_spread([run.scores for run in runs])
    matches = list(_matches(baselines, runs))
    if runs[0] is baselines[0]:
        gain = Gain(*[0 * mean] * 3)
    else:
        gain = paired_gain(matches) if matches else Gain(*[np.nan * mean] * 3)
    return RunSet(runs, mean, spread, gain, len(matches))


def _differences(one: Plan, other: Plan) -> set[str]:
    """Return the keys that differ, but for those that two folds each chose from their pairs."""
    first, second = (as_json(values_of(plan.config)) for plan in (one, other))
    keys = {key for key in KEYS if first[key] != second[key]}
    chosen = {key for key in RULES if one.is_open(key) and other.is_open(key)}
    return keys - chosen if "data.fold" in keys else keys


def differing_keys(plans: Sequence[Plan | None]) -> list[str]:
    """Return the keys in which any two runs differ, in the config's order."""
    found = {key for pair in combinations(filter(None, plans), 2) for key in _differences(*pair)}
    return [key for key in KEYS if key in found]


def find_sets(plans: Sequence[Plan | None]) -> list[list[int]]:
    """Gather the places of the runs that differ only in fold or seed. The first run's set is first.

    Keys such as `device` alter nothing that is learnt, and don't count. A second run of the same
    fold and seed would shrink the spread, so it starts another set.
    """
    free, repeats = set(keys_with(KeyTag.FREE_ON_RESUME)), {"data.fold", "seed"}

    def is_repeat(one: Plan | None, other: Plan | None) -> bool:
        return bool(one and other and set() < _differences(one, other) - free <= repeats)

    sets: list[list[int]] = []
    for place, plan in enumerate(plans):
        for members in sets:
            if all(is_repeat(plan, plans[member]) for member in members):
                members.append(place)
                break
        else:
            sets.append([place])
    return sets
