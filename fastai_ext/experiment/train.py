"""Train the run that a config describes, and write its results."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

from fastai_ext.base.distributed import leads_group, on_main, process_group
from fastai_ext.base.files import atomic_write, write_csv, write_text
from fastai_ext.base.progress import ProgressBarCtx
from fastai_ext.callbacks.checkpointer import CheckedStart
from fastai_ext.callbacks.time_left import TimeLeft
from fastai_ext.checkpoints.state import RunState
from fastai_ext.checkpoints.store import run_lock
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.driver import FitResult, fit_and_log
from fastai_ext.errors import CheckpointError, ConfigError, InputError, printable
from fastai_ext.evaluation.scores import Evaluation, evaluate
from fastai_ext.experiment import upkeep
from fastai_ext.experiment.choices import choices_for, with_choices
from fastai_ext.experiment.columns import with_object_as_monitor
from fastai_ext.experiment.components import choose_device
from fastai_ext.experiment.config import with_values
from fastai_ext.experiment.continuing import (
    check_can_go_on,
    check_is_free,
    open_own_data,
    read_request,
)
from fastai_ext.experiment.fine_tuning import with_model_of_run
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.last_labels import LastLabels
from fastai_ext.experiment.learner import build_learner, fit_options
from fastai_ext.experiment.results import finding_on, is_intact
from fastai_ext.experiment.schema import Config
from fastai_ext.experiment.training_data import resolved
from fastai_ext.inference.predictor import Predictor
from fastai_ext.report.examples import worst_and_best
from fastai_ext.report.page import render_report
from fastai_ext.report.plots import plot_predictions

__all__ = ["train"]


class _Task(Enum):
    """What a run needs."""

    START = auto()
    RESUME = auto()  # which also lengthens it, and rebuilds its files
    NOTHING = auto()


def train(
    file: Path | None, overrides: Sequence[str], out: Path, *, trust: bool = False
) -> Evaluation | None:
    """Start, resume or lengthen the run in `out`, under a config file and overrides.

    Returns:
        The scores on rank 0, unless the run had finished already.
    """
    folder = RunFolder(out, trust=trust)
    with ExitStack() as held:
        request = read_request(folder, file, overrides)
        folder.trust = True  # what code is left, the user has named or allowed
        device = choose_device(request.config.device)
        with process_group(device), ProgressBarCtx(show=leads_group()):
            config, settings = on_main(lambda: request)  # another machine may lack the folder
            dataset, is_main = open_own_data(folder, config), leads_group()
            if not len(checked_split(dataset, "val")):
                raise InputError(f"{dataset.root} has no image to validate on. Add more pairs.")
            config = with_model_of_run(config, trust=trust)
            choices = on_main(partial(choices_for, config, dataset))
            config = resolved(with_choices(config, choices), dataset)
            if not on_main(folder.has_begun):  # a run keeps the monitor that it began with
                config = with_object_as_monitor(config, dataset, settings)
            if is_main:
                out.mkdir(parents=True, exist_ok=True)
                held.enter_context(run_lock(out / ".lock", str(out)))
            task = on_main(lambda: _prepare(folder, config, dataset, settings))
            if task is _Task.NOTHING:
                return None
            if task is _Task.START and is_main and choices:
                print("Chosen for this run:", *(printable(f"  {it}") for it in choices), sep="\n")
            working = _for_resuming(config, folder) if task is _Task.RESUME else config
            learn = build_learner(working, out, dataset=dataset)
            record = partial(upkeep.record_start, folder, config, dataset, settings)
            if task is _Task.START:
                on_main(record)
            labels = LastLabels(config, dataset)
            start = CheckedStart(record if task is _Task.RESUME else None)
            callbacks = [TimeLeft(learn), labels, start]
            options = fit_options(config, learn)
            result = fit_and_log(
                learn, save=folder.NAME, resume=True, callbacks=callbacks, **options
            )
        # The other ranks have nothing left to wait for.
        return _write_results(folder, config, dataset, result, labels) if is_main else None


def _for_resuming(config: Config, folder: RunFolder) -> Config:
    """Spare a resumed run its starting weights, which may be gone or out of reach by now."""
    weights = config.model.weights
    if config.callbacks and (weights is None or weights.is_file()):  # a callback may copy them
        return config
    blank = {"model.weights": None, "model.pretrained": False}
    return with_values(config, on_main(folder.backbone) | blank)


def _prepare(
    folder: RunFolder, config: Config, dataset: SegmentationData, settings: dict[str, Any]
) -> _Task:
    """Check the folder against the request, and say what is to be done."""
    if not folder.is_run():
        check_is_free(folder)
    upkeep.clear_leftovers(folder)
    task = _Task.START
    if folder.has_begun():
        check_can_go_on(folder, config, dataset)
        task = _choose_task(folder, config)
    if task is not _Task.NOTHING:
        print(printable(str(dataset), keep="\n"))
        return task
    if upkeep.needs_repair(folder, config):
        upkeep.record_repair(folder, config, dataset, settings)
    print(printable(f"The run in {folder.path} is finished. A larger --epochs lengthens it."))
    return task


def _check_length(folder: RunFolder, state: RunState, epochs: int) -> None:
    done = len(state.rows)
    if epochs < (least := max(done, state.epochs or 0)):
        raise ConfigError(
            f"{folder.path} has trained {done} of its {least} epochs, and a run can't be shortened "
            f"to {epochs}. Ask for --epochs {least} or more, or choose another --out."
        )


def _choose_task(folder: RunFolder, config: Config) -> _Task:
    results = folder.results()
    faulty = [path for path, known in (results or {}).items() if not is_intact(path, known)]
    epochs = folder.started_config().epochs if folder.has_config() else None
    if results is not None and not faulty and config.epochs == epochs:
        return _Task.NOTHING
    if (state := upkeep.saved_state(folder)) is not None:
        _check_length(folder, state, config.epochs)
        for path in faulty:
            warnings.warn(f"{finding_on(path)}, and is rebuilt.", stacklevel=2)
        return _Task.RESUME
    if results is None:
        return _Task.START
    gone = f"{folder.best_path.parent} has no whole checkpoint of an epoch"
    if epochs not in (None, config.epochs):
        raise CheckpointError(
            f"{folder.path} can't go on, because {gone}. Train into another --out, with "
            f"model.weights={folder.path} to start from its model."
        )
    for path in faulty:
        if path != folder.best_path:  # users delete the checkpoints to save room
            warnings.warn(f"{finding_on(path)}, and can't be rebuilt: {gone}.", stacklevel=2)
    return _Task.NOTHING


def _write_results(
    folder: RunFolder,
    config: Config,
    dataset: SegmentationData,
    result: FitResult,
    labels: LastLabels,
) -> Evaluation:
    predictor = folder.best_so_far(config.device)
    with upkeep.staged_results(folder) as stage:
        predictor.save(stage.predictor_path)
        evaluation = evaluate(
            predictor,
            checked_split(dataset, "val"),
            dataset.ignore_index,
            tolerance=config.boundary_tolerance,
            predicted=labels.of_epoch(result.best_epoch),
        )
        title = folder.path.resolve().name
        _write_scores(stage, title, predictor, config, dataset, result, evaluation)
        return evaluation


def _write_scores(
    folder: RunFolder,
    title: str,
    predictor: Predictor,
    config: Config,
    dataset: SegmentationData,
    result: FitResult,
    evaluation: Evaluation,
) -> None:
    per_class = evaluation.per_class()
    write_csv(
        folder.scores_path, [per_class[0].keys(), *(row.values() for row in per_class)], bom=True
    )

    worst, best = worst_and_best(predictor, checked_split(dataset, "val"), evaluation)
    with atomic_write(folder.picture_path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the report has every name as text
        plot_predictions(best[:2] + worst[:1], dataset.classes, palette=predictor.palette).savefig(
            file
        )

    page = render_report(
        title,
        history=result.history,
        rates=[float(config.optimizer.lr) * factor for factor in result.rate_factors],
        best_epoch=result.best_epoch,
        monitor=result.monitor,
        evaluation=evaluation,
        examples={"Worst images": worst, "Best images": best},
        palette=predictor.palette,
    )
    write_text(folder.report_path, page)
