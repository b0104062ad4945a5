"""`fastai-ext evaluate`: score a model at the masks' own size."""

from argparse import Namespace
from typing import Any

from fastai_ext.base.files import claim
from fastai_ext.commands.flags import (
    data_request,
    predict_options,
)
from fastai_ext.commands.output import say, say_written, short, show, stdout_kept_for_json
from fastai_ext.errors import InputError
from fastai_ext.evaluation.scores import percent
from fastai_ext.report.score_files import score_files, write_score_files
from fastai_ext.report.terminal import text_table
from fastai_ext.runs.folder import RunFolder
from fastai_ext.runs.scoring import TrainedModel

__all__ = ["run", "score_table", "verdict_lines"]

_HEADINGS = {
    "iou": "IoU",
    "dice": "Dice",
    "precision": "precision",
    "recall": "recall",
    "boundary_f1": "boundary F1",
}


def run(args: Namespace) -> None:
    out, options = args.out, predict_options(args)
    if out is not None and RunFolder(out).is_run():
        raise InputError(f"{out} is a run, with a report of its own. Try --out {out / 'scores'}.")
    claim(files := {} if out is None else score_files(out))
    with stdout_kept_for_json(args):
        model = TrainedModel.open(args.run, args.device, trust=args.trust)
        model.predictor.precision = args.precision or model.predictor.precision
        dataset, split, _ = opened = model.open_data(data_request(args))
        for note in dataset.notes:
            say(note)
        evaluation = model.evaluate(opened, options, args.tolerance)
        if out is not None:
            data = dataset.root.resolve().name + (f", {split}" if len(dataset.splits) > 1 else "")
            write_score_files(out, args.run.resolve().name, data, evaluation)
    scores = {"run": str(args.run), "split": split, **evaluation.as_dict()}
    show(args, scores, score_table(scores))
    if files:
        say_written(args, files)


def _with_interval(scores: dict[str, Any], key: str, over: str = "") -> str:
    low, high = map(percent, scores[f"{key}_interval"])
    return f"{percent(scores[key])} (95% interval {low} to {high}{over})"


def _object_lines(scores: dict[str, Any], over: str) -> list[str]:
    """Return what a model of two classes is judged by, with any tuned threshold marked."""
    lines = []
    if (threshold := scores["threshold"]) is not None:
        split = scores["threshold_tuned_on"]
        mark = f", tuned on {split}" if split else ""
        lines.append(f"Scored at the predictor's threshold, {threshold}{mark}")
    if found := scores["object"]:
        name = short(found["name"])
        lines += [
            f"{name} IoU {_with_interval(found, 'iou', over)}",
            f"{name} Dice {_with_interval(found, 'dice')}",
            f"average precision {percent(scores['average_precision'])}",
        ]
    if best := scores["best_threshold"]:
        cells = ", ".join(
            f"{_HEADINGS[key]} {percent(best[key])}" for key in _HEADINGS if key in best
        )
        lines.append(f"best threshold {best['threshold']}, tuned on {best['tuned_on']}: {cells}")
    return lines


def _counts_of_objects(objects: dict[str, Any] | None) -> str:
    if objects is None:
        return ""
    named = [(short(row["name"]), row) for row in objects["per_class"]]
    named += [("{:,} to {:,} px".format(*row["pixels"]), row) for row in objects["per_size"]]
    keys = ["found", "missed", "invented"]
    rows = [
        ["objects", *keys],
        *([name, *(f"{row[key]:,}" for key in keys)] for name, row in named),
    ]
    note = f"\nPredicted regions under {objects['min_area']:,} px don't count, as chosen on val."
    return text_table(rows, ["left", *["right"] * len(keys)]) + note * bool(objects["min_area"])


def verdict_lines(verdicts: dict[str, Any]) -> str:
    """Format the rule and the rates of `ImageScores.as_dict`."""
    lines = [f"An image is rejected if its score is {verdicts['threshold']:.4g} or more."]
    for title, key, errors, kind in (
        ("miss rate", "miss_rate", "missed", "faulty"),
        ("false-reject rate", "false_reject_rate", "false_rejects", "sound"),
    ):
        if verdicts[kind]:
            rate = _with_interval(verdicts, key, f", over {verdicts[f'{kind}_groups']} group(s)")
            counts = f"{verdicts[errors]} of {verdicts[kind]} {kind} images"
            lines.append(f"{title} {rate.replace(' ', '% ', 1)}: {counts}")
    return "\n".join(lines)


def score_table(scores: dict[str, Any]) -> str:
    """Format `Evaluation.as_dict()`: the object's scores, a row for each class, and the means."""
    rows = [["class", *_HEADINGS.values()]]
    for row in scores["per_class"]:
        rows.append([short(row["name"]), *(percent(row[key]) for key in _HEADINGS)])
    images = " ".join(map(str, filter(None, (scores["images"], scores.get("split"), "images"))))
    if groups := scores.get("groups"):
        images = f"{groups} group{'s' * (groups > 1)} of {images}"
    pixel_acc, mean_acc, dice, boundary_f1 = (
        percent(scores[key]) for key in ("pixel_acc", "mean_acc", "mean_dice", "mean_boundary_f1")
    )
    blocks = [
        "\n".join(_object_lines(scores, f", over {images}")),
        text_table(rows, ["left", *["right"] * len(_HEADINGS)]),
        f"mIoU {_with_interval(scores, 'miou', f', over {images}')}\n"
        f"pixel accuracy {pixel_acc}, mean accuracy {mean_acc}\n"
        f"mean Dice {dice}, mean boundary F1 {boundary_f1} "
        f"(within {scores['boundary_tolerance']:g} px)",
        _counts_of_objects(scores["objects"]),
        scores["verdicts"] and verdict_lines(scores["verdicts"]),
        "\n".join(scores["caveats"]),
    ]
    return "\n\n".join(filter(None, blocks))
