"""Train the run that a config describes, and write its results."""

import math
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from fastai_ext.checkpoints.store import run_lock
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.distributed import get_world_size, is_main_process, on_main, process_group
from fastai_ext.errors import InputError
from fastai_ext.experiment.components import choose_device
from fastai_ext.experiment.config import given_settings
from fastai_ext.experiment.datasets import open_data
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.learner import build_learner, build_schedule, fit_options
from fastai_ext.experiment.schema import Config
from fastai_ext.experiment.training_data import resolved
from fastai_ext.files import atomic_write, write_csv, write_text
from fastai_ext.inference.evaluation import Evaluation, evaluate
from fastai_ext.inference.predictor import Predictor
from fastai_ext.progress import ProgressBarCtx
from fastai_ext.report.page import render_report
from fastai_ext.report.pictures import Example
from fastai_ext.report.plots import plot_predictions
from fastai_ext.training.driver import FitResult, fit_and_log

__all__ = ["train"]

_EXAMPLES = 4


def train(config: Config, out: Path) -> Evaluation | None:
    """Start or resume the run in `out`. On rank 0, return the scores, unless it had finished."""
    folder = RunFolder(out)
    with ExitStack() as held:
        with process_group(choose_device(config.device)), ProgressBarCtx(show=is_main_process()):
            settings, config = given_settings(config), on_main(lambda: folder.continuing(config))
            labels, classes = on_main(lambda: (folder.stored_labels(config), folder.classes()))
            dataset = open_data(config, stored=labels, run_classes=classes)
            is_main = is_main_process()
            if not len(checked_split(dataset, "val")):
                raise InputError(f"{dataset.root} has no image to validate on. Add more pairs.")
            config = resolved(config, dataset)
            if is_main:
                out.mkdir(parents=True, exist_ok=True)
                held.enter_context(run_lock(out / ".lock", str(out)))
                folder.check_reusable(config, dataset)
                print(f"The run in {out} is finished." if folder.is_finished() else dataset)
            if on_main(folder.is_finished):
                return None
            learn = build_learner(config, out, dataset=dataset)
            on_main(lambda: folder.record_start(config, dataset, settings))
            steps = math.ceil(
                len(learn.data.train_dl) // get_world_size() / config.optimizer.accumulate
            )
            result = fit_and_log(learn, save=folder.NAME, resume=True, **fit_options(config, learn))
        # The other ranks have nothing left to wait for.
        return _write_results(folder, config, dataset, result, steps) if is_main else None


def _examples(
    predictor: Predictor, pairs: CheckedSplit, scores: np.ndarray, indices: Any
) -> list[Example]:
    shown = []
    for index in map(int, indices):
        image, mask = pairs[index]
        caption = f"{pairs.pair_name(index)} (mIoU {100 * scores[index]:.1f})"
        shown.append(Example(caption, image, mask.numpy(), predictor.predict(image)))
    return shown


def _write_results(
    folder: RunFolder, config: Config, dataset: SegmentationData, result: FitResult, steps: int
) -> Evaluation:
    predictor = folder.best_so_far(config.device)
    predictor.save(folder.predictor_path)
    val = checked_split(dataset, "val")
    evaluation = evaluate(predictor, val, dataset.ignore_index)
    per_class = evaluation.per_class()
    write_csv(
        folder.scores_path, [per_class[0].keys(), *(row.values() for row in per_class)], bom=True
    )

    scores = evaluation.image_scores()
    ranked = np.argsort(scores)[: np.count_nonzero(~np.isnan(scores))]
    n_worst = min(_EXAMPLES, math.ceil(len(ranked) / 2))
    worst = _examples(predictor, val, scores, ranked[:n_worst])
    best = _examples(predictor, val, scores, ranked[n_worst:][::-1][:_EXAMPLES])
    with atomic_write(folder.picture_path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the report has every name as text
        plot_predictions(best[:2] + worst[:1], dataset.classes, palette=predictor.palette).savefig(
            file
        )

    schedule = build_schedule(config)
    rates = [
        config.optimizer.lr * schedule(step, steps * config.epochs)
        for step in range(steps * len(result.history))
    ]
    page = render_report(
        folder.path.resolve().name,
        history=result.history,
        rates=rates,
        best_epoch=result.best_epoch,
        evaluation=evaluation,
        examples={"Worst images": worst, "Best images": best},
        palette=predictor.palette,
    )
    write_text(folder.report_path, page)  # last, because it marks the run as finished
    return evaluation
