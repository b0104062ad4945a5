"""Sound images rejected at a miss rate of 5%, over the finished runs of a set's folds.

python -m benchmarks.verdicts runs/f1 runs/f2 runs/f3 runs/f4 runs/f5
"""

import sys
import warnings
from pathlib import Path

import numpy as np

from fastai_ext.evaluation.tuning import choose_rule
from fastai_ext.evaluation.verdicts import ImageScores, rate_interval
from fastai_ext.inference.options import AS_TRAINED
from fastai_ext.inference.verdict import is_rejected
from fastai_ext.runs.scoring import DataRequest, TrainedModel

MISS_RATE = 0.05


def scores_of(run: Path) -> ImageScores:
    model = TrainedModel.open(run)
    data = model.open_data(DataRequest())
    with warnings.catch_warnings(action="ignore"):  # one fold has too few faulty images
        return choose_rule(model.predictor_for(data, AS_TRAINED), data.dataset["val"], MISS_RATE)[1]


def pooled(folds: list[ImageScores]) -> ImageScores:
    columns = zip(*((it.scores, it.is_faulty, it.is_sound) for it in folds), strict=True)
    groups = [f"{place} {group}" for place, fold in enumerate(folds) for group in fold.groups]
    return ImageScores(*map(np.concatenate, columns), np.array(groups))


def report(title: str, folds: list[ImageScores], thresholds: list[float]) -> None:
    every = pooled(folds)
    rejected = np.concatenate([*map(is_rejected, (fold.scores for fold in folds), thresholds)])
    print(f"{title}:")
    for name, kind, is_wrong in (
        ("sound images rejected", every.is_sound, rejected),
        ("faulty images missed", every.is_faulty, ~rejected),
    ):
        wrong = is_wrong[kind]
        low, high = rate_interval(wrong, every.groups[kind])
        print(
            f"  {name}: {wrong.sum()} of {len(wrong)}, {wrong.mean():.1%} ({low:.1%} to {high:.1%})"
        )


def main(runs: list[str]) -> None:
    folds = [scores_of(Path(run)) for run in runs]
    own = [fold.threshold_for(MISS_RATE) for fold in folds]
    report("Each rule chosen on its own fold, which flatters it", folds, own)
    if len(folds) > 1:
        shared = [pooled(folds).threshold_for(MISS_RATE)] * len(folds)
        report("One rule chosen on all the folds, which flatters it less", folds, shared)
        others = (pooled([it for it in folds if it is not fold]) for fold in folds)
        report(
            "Each chosen on the other folds", folds, [it.threshold_for(MISS_RATE) for it in others]
        )


if __name__ == "__main__":
    main(sys.argv[1:])
