"""`fastai-ext train`: train a model, or go on with a run."""

from argparse import Namespace
from pathlib import Path

from fastai.basic_train import Learner

from fastai_ext.callbacks.step_profile import StepProfile
from fastai_ext.commands.evaluate import score_table
from fastai_ext.commands.flags import (
    file_and_overrides,
)
from fastai_ext.commands.output import say
from fastai_ext.config.plan import Plan
from fastai_ext.data.dataset import SegmentationData
from fastai_ext.runs.folder import RunFolder
from fastai_ext.runs.training import Task, train

__all__ = ["run", "train_and_report"]


def run(args: Namespace) -> None:
    options = {"trust": args.trust, "profile": args.profile, "start": args.start}
    train_and_report(*file_and_overrides(args), args.out, **options)


def train_and_report(
    file: Path | None,
    overrides: list[str],
    out: Path,
    *,
    trust: bool = False,
    profile: bool = False,
    start: float | None = None,
) -> None:
    """Train, and print the plan before it and the scores after it."""

    profiles: list[StepProfile] = []

    def profiled(learn: Learner) -> StepProfile:
        profiles.append(StepProfile(learn))
        return profiles[0]

    def announce(task: Task, plan: Plan, dataset: SegmentationData) -> None:
        if task is Task.NOTHING:
            say(f"The run in {out} is finished. A larger --epochs lengthens it.")
            return
        say(dataset)
        if task is Task.START and (choices := plan.explanations()):
            say("\n  ".join(["Chosen for this run:", *choices]))

    more = [profiled] * profile
    if found := train(
        file, overrides, out, trust=trust, callback_fns=more, announce=announce, start=start
    ):
        for measured in profiles:
            say(f"\n{measured}")
        for scores in found:
            say(f"\n{score_table({'split': scores.split, **scores.as_dict()})}")
        folder = RunFolder(out)
        say("")
        say(f"CSV:         {folder.fit.csv}")
        say(f"Best model:  {folder.fit.best}, and as a predictor {folder.predictor}")
        say(f"Predictions: {folder.picture}")
        say(f"Report:      {folder.report}")
