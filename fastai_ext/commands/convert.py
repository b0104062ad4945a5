"""`fastai-ext convert`: write a data set as plain images, palette masks and classes.txt."""

from argparse import Namespace

from fastai_ext.commands.named_data import named_data
from fastai_ext.commands.output import say
from fastai_ext.data.convert import check_destination, write_dataset

__all__ = ["run"]


def run(args: Namespace) -> None:
    out = args.out.expanduser()
    check_destination(out, [args.data.expanduser()])  # before the scan, which may take minutes
    say(dataset := named_data(args))
    say(f"Wrote {write_dataset(dataset, out)} image(s), their masks and classes.txt to {out}")
