"""`fastai-ext predict`: write a palette mask for each image."""

from argparse import Namespace

from fastai_ext.commands.flags import (
    predict_options,
)
from fastai_ext.commands.output import say
from fastai_ext.errors import printable
from fastai_ext.inference.batch import predict_files
from fastai_ext.inference.outputs import plan_outputs
from fastai_ext.runs.scoring import TrainedModel

__all__ = ["run"]


def run(args: Namespace) -> int:
    predictor = TrainedModel.open(args.run, args.device, trust=args.trust).predictor
    predictor.precision = args.precision or predictor.precision
    plan = plan_outputs(
        args.images,
        args.out,
        predictor.preprocessing.bands,
        channel_files=predictor.card.channel_files,
        overlays=args.overlay,
        confidence=args.confidence,
        polygons=args.polygons,
        areas=args.areas,
    )
    failures = 0
    for fault in predict_files(predictor, plan, predict_options(args)):
        say(printable(f"error: {fault.file} {fault.finding} {fault.remedy}"), aside=True)
        failures += 1
    say(f"Wrote {len(plan) - failures} of {len(plan)} mask(s) to {args.out}")
    if plan.areas:
        say(f"Wrote {plan.areas}")
    return 1 if failures else 0
