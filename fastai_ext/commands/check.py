"""`fastai-ext check`: read every file of a data set, and show what was understood."""

from argparse import Namespace
from typing import Any

from torch import Tensor

from fastai_ext.base.targets import top_labels
from fastai_ext.commands.named_data import named_data
from fastai_ext.commands.output import say, show
from fastai_ext.errors import DataError, InputError
from fastai_ext.report.dataset import describe, summarise
from fastai_ext.report.pictures import write_overlay_sheet

__all__ = ["run"]


class _Flat:
    """Pairs whose classes overlap, with the smaller class on top."""

    def __init__(self, pairs: Any) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, planes = self.pairs[index]
        return image, top_labels(planes)


def run(args: Namespace) -> None:
    try:
        dataset = named_data(args)
    except DataError as error:
        if args.json:
            show(args, {"faults": [fault._asdict() for fault in error.faults]}, "")
        raise
    if sheet := args.overlays:
        if sheet.exists() and sheet.resolve().is_relative_to(dataset.root.resolve()):
            raise InputError(f"{sheet} is among the data. Name a file elsewhere.")
        pairs = dataset[next(iter(dataset))]
        write_overlay_sheet(sheet, _Flat(pairs) if dataset.overlapping else pairs, dataset.palette)
        say(f"Wrote {sheet}", aside=args.json)
    summary = summarise(dataset)
    show(args, summary, describe(summary))
