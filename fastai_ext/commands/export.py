"""`fastai-ext export`: write a model, or the average of several, as one file."""

from argparse import Namespace

from fastai_ext.commands.evaluate import verdict_lines
from fastai_ext.commands.flags import data_request
from fastai_ext.commands.output import say
from fastai_ext.errors import InputError
from fastai_ext.runs.exporting import export_models

__all__ = ["run"]


def run(args: Namespace) -> None:
    if args.dtype and args.file.suffix.lower() != ".onnx":
        raise InputError(f"--dtype is for an ONNX file, and not for {args.file}. Leave it out.")
    is_tuned = args.threshold == "tuned"
    if (args.data or args.settings) and not (
        is_tuned or args.int8 or args.max_miss_rate is not None
    ):
        raise InputError(
            "--data is for --max-miss-rate, --int8 and --threshold tuned. Leave it out."
        )
    card, images, quantised = export_models(
        args.runs,
        args.file,
        data_request(args),
        threshold=args.threshold,
        max_miss_rate=args.max_miss_rate,
        int8=args.int8,
        dtype=args.dtype,
        trust=args.trust,
    )
    if is_tuned:
        say(f"The threshold is {card.decision.threshold}, tuned on val.")
    if quantised:
        say(f"On {quantised.split}:\n  fp32: {quantised.fp32}\n  int8: {quantised.int8}")
    if images and card.verdict:
        say(verdict_lines(images.as_dict(card.verdict)))
        say("The rule was chosen on these same images, so expect more misses on new ones.")
    say(f"Wrote {args.file}")
