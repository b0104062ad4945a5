"""`fastai-ext audit`: rank the pairs whose labels are probably wrong."""

from argparse import Namespace
from dataclasses import replace

from fastai_ext.base.files import claim
from fastai_ext.base.limits import MOST_SUSPECTS
from fastai_ext.commands.flags import (
    data_request,
    predict_options,
)
from fastai_ext.commands.output import say, say_written, short, show, stdout_kept_for_json
from fastai_ext.data.dataset import checked_split
from fastai_ext.data.seen import AllSeenError, unseen
from fastai_ext.errors import InputError
from fastai_ext.evaluation.scores import percent
from fastai_ext.report.audit_files import AuditRow, audit, audit_files, write_audit_files
from fastai_ext.report.terminal import text_table
from fastai_ext.runs.scoring import OpenedData, TrainedModel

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
        data = model.open_data(data_request(args))
        if args.split is None and data.is_own:  # where wrong labels do most harm
            data = data._replace(split="train")
        elif args.split is None and "train" in data.dataset.splits.keys() - {data.split}:
            data = _unseen_training_split(data, model)
        for note in data.dataset.notes:
            say(note)
        predictor, pairs = model.predictor_for(data, options), data.dataset[data.split]
        found = audit(predictor, pairs, split=data.split, **vars(options))
        if found.n_left_out:
            say(f"{found.n_left_out} image(s) that the model was trained on are left out.")
        write_audit_files(out, args.run.resolve().name, found, args.top)
    rows = found.rows
    values = {"run": str(args.run), "split": data.split, "pairs": [row._asdict() for row in rows]}
    show(args, values, _table(rows, data.split))
    say_written(args, files)


def _unseen_training_split(data: OpenedData, model: TrainedModel) -> OpenedData:
    """Choose what is new to the model in other data's training split, unless nothing is."""
    try:
        pairs = unseen(
            checked_split(data.dataset, "train"), model.predictor.card.trained_on, "train"
        )
    except AllSeenError:
        say(f"The model was trained on all of train, so {data.split} is audited.")
        return data
    if n_left_out := len(checked_split(data.dataset, "train")) - len(pairs):
        say(f"{n_left_out} image(s) that the model was trained on are left out.")
    return OpenedData(replace(data.dataset, splits={"train": pairs}), "train", False)


def _table(rows: list[AuditRow], split: str) -> str:
    disputed = [row for row in rows if row.label is not None]
    if not disputed:
        advice = " If it has learnt them by heart, audit a split that it hasn't seen: --split val."
        return f"The model disputes no region in the {len(rows)} {split} pairs." + advice * (
            split == "train"
        )
    cells = [["image", "suspicion", "% disputed", "likeliest change"]]
    for row in disputed[:_SUSPECTS_SHOWN]:
        change = f"{short(row.label)} -> {short(row.predicted)}"
        cells.append([row.image, f"{row.suspicion:.3f}", percent(row.disputed), change])
    return text_table(cells, ["left", "right", "right", "left"])
