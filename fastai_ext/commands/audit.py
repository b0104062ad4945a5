"""`fastai-ext audit`: rank the pairs whose labels are probably wrong."""

from argparse import Namespace

from fastai_ext.base.files import claim
from fastai_ext.base.limits import MOST_SUSPECTS
from fastai_ext.commands.flags import (
    data_request,
    predict_options,
)
from fastai_ext.commands.output import say, say_written, short, show, stdout_kept_for_json
from fastai_ext.errors import InputError
from fastai_ext.evaluation.audit import rank_pairs
from fastai_ext.evaluation.scores import percent
from fastai_ext.report.audit_files import AuditRow, audit_files, write_audit_files
from fastai_ext.report.terminal import text_table
from fastai_ext.runs.scoring import TrainedModel

__all__ = ["run"]

_SUSPECTS_SHOWN = 10


def run(args: Namespace) -> None:
    if not 1 <= args.top <= MOST_SUSPECTS:
        raise InputError(f"--top must be from 1 to {MOST_SUSPECTS:,}, not {args.top}.")
    out, options = (
        args.out or (args.run.parent if args.run.is_file() else args.run),
        predict_options(args),
    )
    claim(files := audit_files(out))
    with stdout_kept_for_json(args):
        model = TrainedModel.open(args.run, args.device, trust=args.trust)
        dataset, usual = model.open_data(data_request(args))
        for note in dataset.notes:
            say(note)
        split = args.split or ("train" if "train" in dataset.splits else usual)
        pairs, title = model.pairs_of(dataset, split, options), args.run.resolve().name
        suspects = rank_pairs(model.predictor, pairs, options)
        rows = write_audit_files(
            out, title, model.predictor, pairs, suspects, options, split=split, top=args.top
        )
    values = {"run": str(args.run), "split": split, "pairs": [row._asdict() for row in rows]}
    show(args, values, _table(rows, split))
    say_written(args, files)


def _table(rows: list[AuditRow], split: str) -> str:
    disputed = [row for row in rows if row.label is not None]
    if not disputed:
        return f"The model disputes no region in the {len(rows)} {split} pairs."
    cells = [["image", "suspicion", "% disputed", "likeliest change"]]
    for row in disputed[:_SUSPECTS_SHOWN]:
        change = f"{short(row.label)} -> {short(row.predicted)}"
        cells.append([row.image, f"{row.suspicion:.3f}", percent(row.disputed), change])
    return text_table(cells, ["left", "right", "right", "left"])
