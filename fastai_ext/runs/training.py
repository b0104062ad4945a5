"""Start, resume or lengthen a run, and write its results."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from pathlib import Path
from time import perf_counter

from fastai.basic_train import Learner
from fastai.callback import Callback
from torch import Tensor

from fastai_ext.base.devices import precision_on
from fastai_ext.base.distributed import (
    group_size,
    is_main_process,
    leads_group,
    on_main,
    process_group,
)
from fastai_ext.base.durations import seconds_in
from fastai_ext.base.progress import ProgressBarCtx
from fastai_ext.callbacks.checkpointer import CheckedStart
from fastai_ext.callbacks.time_left import TimeLeft
from fastai_ext.callbacks.time_limit import Deadline
from fastai_ext.config.build import fit_arguments, learner_for
from fastai_ext.config.load import with_values
from fastai_ext.config.network import choose_device
from fastai_ext.config.plan import Plan
from fastai_ext.config.schema import Config
from fastai_ext.config.statistics import Statistics
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.seen import AllSeenError
from fastai_ext.driver import FitResult, fit_and_log
from fastai_ext.errors import CheckpointError, ConfigError, InputError
from fastai_ext.evaluation.subject import for_splits
from fastai_ext.imaging.card import ImageSet
from fastai_ext.inference.photos import open_photos
from fastai_ext.inference.predictor import Predictor
from fastai_ext.report.score_files import Evaluation, evaluate, write_run_report
from fastai_ext.runs import writer
from fastai_ext.runs.folder import RunFolder
from fastai_ext.runs.last_logits import KnowingScorer, LastLogits
from fastai_ext.runs.learner import load_starting_weights
from fastai_ext.runs.model import best_predictor, open_teacher
from fastai_ext.runs.resume import Request, check_can_go_on, read_request
from fastai_ext.runs.run import Problem, Run

__all__ = ["Task", "train"]

_FINISHING = 3.0  # seconds to save the predictor, draw the report and exit


class Task(Enum):
    """What a run needs."""

    START = auto()
    RESUME = auto()  # which also lengthens it, and rebuilds its files
    NOTHING = auto()


def train(
    file: Path | None,
    overrides: Sequence[str],
    out: Path,
    *,
    trust: bool = False,
    callback_fns: Sequence[Callable[[Learner], Callback]] = (),
    announce: Callable[[Task, Plan, SegmentationData], None] = lambda *_: None,
    start: float | None = None,
) -> list[Evaluation]:
    """Train the run in `out`, under a config file and overrides.

    Args:
        callback_fns: Each makes one more callback, which changes nothing that is learnt.
        announce: Is called on rank 0, once it is known what there is to do.
        start: The `perf_counter` from which the config's `time` counts. By default, now.

    Returns:
        The scores on val, and then on any test split. There are none on the other ranks, or if
        the run had finished already.
    """
    folder, start = RunFolder(out), start or perf_counter()
    with ExitStack() as held:
        if is_locked := is_main_process() and folder.is_run():  # before it is read
            held.enter_context(folder.locked())
        own = read_request(out, file, overrides, trust)
        with process_group(choose_device(own.config.device)), ProgressBarCtx(show=leads_group()):
            request, is_main = on_main(lambda: own), leads_group()  # others may lack the folder
            dataset = request.open_data()
            if not len(checked_split(dataset, "val")):
                raise InputError(f"{dataset.root} has no image to validate on. Add more pairs.")
            plan = on_main(partial(request.plan, dataset))
            if is_main and not is_locked:  # only now, so that a mistake leaves no folder
                out.mkdir(parents=True, exist_ok=True)
                held.enter_context(folder.locked())
            task = on_main(partial(_prepare, request, plan, dataset))
            on_main(partial(announce, task, plan, dataset))
            if task is Task.NOTHING:
                return []
            last = _last_logits(plan.config, dataset)
            result = _fit(request, task, plan, dataset, callback_fns, start, last)
        # The other ranks have nothing left to wait for.
        known = last.logits if last and result.best_epoch == plan.config.epochs - 1 else {}
        return _finish(Run.open(out, trust=True), dataset, result, known) if is_main else []


def _prepare(request: Request, plan: Plan, dataset: SegmentationData) -> Task:
    """Check the folder against the request, and say what is to be done."""
    run = request.run
    if run is None:
        writer.check_is_free(request.folder)
    writer.clear_leftovers(request.folder)
    if run is None or not run.has_begun:
        return Task.START
    check_can_go_on(run, plan.config, dataset)
    task = _task_of(run, plan.config.epochs)
    if task is Task.NOTHING:
        writer.repair(run, plan, dataset)
    return task


def _task_of(run: Run, epochs: int) -> Task:
    is_finished, checkpoints = run.record.results is not None, run.folder.fit.best.parent
    damaged = [path for path in run.folder.hashed if is_finished and not run.is_intact(path)]
    is_as_long = run.plan is not None and run.config.epochs == epochs
    if is_finished and is_as_long and not damaged:
        return Task.NOTHING
    if (state := run.folder.fit.saved_state()) is not None:
        if epochs < (least := max(len(state.rows), state.epochs or 0)):
            raise ConfigError(
                f"{run.path} has trained {len(state.rows)} of its {least} epochs, and a run can't "
                f"be shortened to {epochs}. Ask for {least} or more, or choose another folder."
            )
        for path in damaged:
            warnings.warn(f"{path} {Problem.finding_on(path)}, and is rebuilt.", stacklevel=2)
        return Task.RESUME
    if not is_finished:
        return Task.START

    gone = f"{checkpoints} has no whole checkpoint of an epoch"
    if run.plan is not None and not is_as_long:
        raise CheckpointError(
            f"{run.path} can't go on, because {gone}. Train into another folder, with "
            f"model.weights={run.path} to start from its model."
        )
    for path in damaged:
        if path.parent != checkpoints:  # users delete those, to save room
            finding = Problem.finding_on(path)
            warnings.warn(f"{path} {finding}, and can't be rebuilt: {gone}.", stacklevel=2)
    return Task.NOTHING


def _last_logits(config: Config, dataset: SegmentationData) -> LastLogits | None:
    """Return that callback on a CPU, if validation computes what the predictor will."""
    val, device = checked_split(dataset, "val"), choose_device(config.device)
    is_alike = config.precision == precision_on(device, config.predict_precision)
    is_urgent = config.predict_precision == "auto" or config.time is not None
    is_plain = val.facts and not (config.data.window or config.callbacks or config.model.custom)
    is_alone = device.type == "cpu" and group_size() == 1
    return (
        LastLogits(val, len(dataset.classes))
        if is_alike and is_urgent and is_plain and is_alone
        else None
    )


def _fit(
    request: Request,
    task: Task,
    plan: Plan,
    dataset: SegmentationData,
    callback_fns: Sequence[Callable[[Learner], Callback]],
    start: float,
    last: LastLogits | None,
) -> FitResult:
    folder, run, config = request.folder, request.run, plan.config
    is_resumed = task is Task.RESUME
    working = _without_starting_weights(config, run) if run and is_resumed else config
    learn = learner_for(working, dataset, folder.path, load_starting_weights)
    options, photos = fit_arguments(config, learn), ImageSet()
    options["teacher"] = open_teacher(config, trust=request.trust)
    if config.unlabelled is not None:
        found = open_photos(config.unlabelled, learn.data.card, learn.data.splits, learn.data.group)
        options["unlabelled"], photos = found, found.images
        if (
            is_resumed
            and run
            and run.pairs
            and run.pairs.taught_by != writer.taught_by(plan, photos)
        ):
            warnings.warn(
                "The unlabelled images or the teacher have changed since the run last trained. It "
                "goes on with them as they are now.",
                stacklevel=2,
            )
    if config.time is not None:
        options["time"] = _deadline(config, dataset, start, last)
    # A run that goes on is changed only once its checkpoint is accepted.
    record = partial(writer.record_start, folder, run, plan, dataset, photos)
    if not is_resumed:
        on_main(record)
    changed = run.pairs.differences(dataset) if run and run.pairs and is_resumed else {}
    checked = CheckedStart(record if is_resumed else None, has_other_validation="val" in changed)
    callbacks = [checked, *filter(None, [last]), *(make(learn) for make in callback_fns)]
    if config.time is None:
        callbacks.append(TimeLeft(learn))
    return fit_and_log(learn, save=folder.NAME, resume=True, callbacks=callbacks, **options)


def _deadline(
    config: Config, dataset: SegmentationData, start: float, last: LastLogits | None
) -> Deadline:
    """Keep time for `_finish`, which scores val and test, and writes the report."""
    val, test = (Statistics(dataset).pixels_in(name, config.data.size) for name in ("val", "test"))
    passes, seconds = 1 + test / val, seconds_in(config.time or 0)
    return Deadline(
        seconds, start, passes - (last.share if last else 0), passes, _FINISHING + seconds / 50
    )


def _without_starting_weights(config: Config, run: Run) -> Config:
    """Spare a resumed run its starting weights, which may be gone or out of reach by now."""
    weights = config.model.weights
    if config.callbacks and (weights is None or weights.is_file()):  # a callback may copy them
        return config
    return with_values(config, run.backbone | {"model.weights": None, "model.pretrained": False})


def _finish(
    run: Run, dataset: SegmentationData, result: FitResult, known: dict[str, Tensor]
) -> list[Evaluation]:
    config, predictor = run.config, best_predictor(run, run.config.device)
    with writer.staged_results(run) as stage:
        scored = for_splits(predictor, dataset.splits)
        if known:
            scored.scorer = KnowingScorer(predictor.model, predictor.precision, known)
        val, test = _final_scores(scored, dataset, "val", config).with_best_min_area(), None
        predictor.min_area = scored.min_area = val.card.min_area
        predictor.save(stage.predictor)
        if "test" in dataset.splits and checked_split(dataset, "test").class_pixels().any():
            try:
                test = _final_scores(scored, dataset, "test", config)
            except AllSeenError as error:  # no reason to lose the trained model
                warnings.warn(f"The run has no test score. {error}", stacklevel=2)
        write_run_report(
            stage.path,
            run.path.resolve().name,
            val,
            dataset,
            test=test,
            history=result.history,
            rates=[float(config.optimizer.lr) * factor for factor in result.rate_factors],
            best_epoch=result.best_epoch,
            monitor=result.monitor,
        )
    return [val, test] if test else [val]


def _final_scores(
    predictor: Predictor, dataset: SegmentationData, split: str, config: Config
) -> Evaluation:
    score = partial(evaluate, predictor, dataset[split], tolerance=config.boundary_tolerance)
    try:
        return score(split=split)
    except AllSeenError:  # a trained run must finish, with a score that says what it is
        if split == "test":
            raise
        return score(split="train")
