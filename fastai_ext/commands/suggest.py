"""`fastai-ext suggest`: choose varied images to label."""

from argparse import Namespace
from pathlib import Path

from fastai_ext.base.files import claim
from fastai_ext.commands.output import say_written, show, stdout_kept_for_json
from fastai_ext.errors import printable
from fastai_ext.suggest.folder import suggest_images
from fastai_ext.suggest.suggestions import SHEET

__all__ = ["run"]


def run(args: Namespace) -> None:
    claim({(sheet := (args.out or Path()) / "suggested.html"): SHEET})
    with stdout_kept_for_json(args):
        result = suggest_images(
            args.images,
            args.count,
            run=args.run,
            backbone=args.backbone,
            out=args.out,
            device=args.device,
            trust=args.trust,
        )
    result.report(sheet)
    values = {
        "images": [*map(str, result.images)],
        "candidates": result.n_images,
        "skipped": result.n_skipped,
        "left_out": [fault.file for fault in result.faults],
        "sheet": str(sheet),
    }
    names = (printable(str(image)) for image in result.images)
    show(args, values, "\n".join([repr(result), *names]))
    say_written(args, [sheet, *([Path(f"the copies in {args.out}")] if args.out else [])])
