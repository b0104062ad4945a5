"""`fastai-ext predict`: write a palette mask for each image."""

from argparse import Namespace

from fastai_ext.commands.flags import (
    predict_options,
)
from fastai_ext.commands.output import say
from fastai_ext.errors import InputError, printable
from fastai_ext.inference.batch import predict_files
from fastai_ext.inference.objects import least_area
from fastai_ext.inference.outputs import plan_outputs
from fastai_ext.inference.pixel_size import PixelSize
from fastai_ext.runs.scoring import TrainedModel

__all__ = ["run"]


def run(args: Namespace) -> int:
    if not args.objects and (args.min_area is not None or args.pixel_size):
        raise InputError("--min-area and --pixel-size are for objects.csv. Add --objects.")
    pixel_size = None if args.pixel_size is None else PixelSize.parse(args.pixel_size)
    predictor = TrainedModel.open(args.run, args.device, trust=args.trust).predictor
    predictor.precision = args.precision or predictor.precision
    card = predictor.card
    plan = plan_outputs(
        args.images,
        args.out,
        predictor.preprocessing.bands,
        channel_files=card.channel_files,
        layers=card.classes if card.overlapping else (),
        overlays=args.overlay,
        confidence=args.confidence,
        polygons=args.drafts == "labelme",
        coco=args.drafts == "coco",
        areas=args.areas,
        objects=args.objects,
        verdicts=args.objects and card.verdict is not None,
        min_area=least_area(card, args.min_area),
        pixel_size=pixel_size,
    )
    failures = 0
    for fault in predict_files(predictor, plan, predict_options(args)):
        say(printable(f"error: {fault.file} {fault.finding} {fault.remedy}"), aside=True)
        failures += 1
    say(f"Wrote {len(plan) - failures} of {len(plan)} mask(s) to {args.out}")
    for file in filter(None, (plan.coco, plan.areas, plan.objects, plan.verdicts)):
        say(f"Wrote {file}")
    if plan.objects and plan.min_area and args.min_area is None:
        say(
            f"Regions under {plan.min_area:,} pixels aren't listed, since on val they were noise. "
            "--min-area 0 lists them all."
        )
    return 1 if failures else 0
