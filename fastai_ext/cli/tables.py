"""Format the commands' results for a terminal."""

from typing import Any

from fastai_ext.cli.comparison import comparison_table
from fastai_ext.errors import printable
from fastai_ext.evaluation.scores import percent
from fastai_ext.report.terminal import text_table

__all__ = [
    "CHECK_HEADER",
    "audit_table",
    "check_row",
    "comparison_table",
    "machine_table",
    "rate_summary",
    "score_table",
]

_LONGEST_NAME, _SUSPECTS_SHOWN = 40, 10
_HEADINGS = {
    "iou": "IoU",
    "dice": "Dice",
    "precision": "precision",
    "recall": "recall",
    "boundary_f1": "boundary F1",
}
# Each check is printed as it ends, so these columns can't be fitted to their contents.
_CHECK_COLUMNS = "{:<25}{:<9}{:>8}"
CHECK_HEADER = _CHECK_COLUMNS.format("check", "result", "images/s")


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
        name = printable(str(found["name"]))[:_LONGEST_NAME]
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


def score_table(scores: dict[str, Any]) -> str:
    """Format `Evaluation.as_dict()`: the object's scores, a row for each class, and the means."""
    rows = [["class", *_HEADINGS.values()]]
    for row in scores["per_class"]:
        rows.append([row["name"][:_LONGEST_NAME], *(percent(row[key]) for key in _HEADINGS)])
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
    ]
    return "\n\n".join(filter(None, blocks))


def audit_table(audit: dict[str, Any]) -> str:
    """Format the first few pairs of what `audit_run` returned."""
    pairs = [pair for pair in audit["pairs"] if pair["label"] is not None]
    if not pairs:
        return f"The model disputes no region in the {len(audit['pairs'])} {audit['split']} pairs."
    rows = [["image", "suspicion", "% disputed", "likeliest change"]]
    for pair in pairs[:_SUSPECTS_SHOWN]:
        change = " -> ".join(str(pair[key])[:_LONGEST_NAME] for key in ("label", "predicted"))
        rows.append([pair["image"], f"{pair['suspicion']:.3f}", percent(pair["disputed"]), change])
    return text_table(rows, ["left", "right", "right", "left"])


def rate_summary(search: dict[str, Any]) -> str:
    """Format the result of `find-lr`."""
    rates, rate = search["rates"], search["suggested"]
    tried = f"Tried {len(rates)} rates from {rates[0]:.2g} to {rates[-1]:.2g}: {search['curve']}"
    if rate is None:
        return f"{tried}\nThe loss never fell clearly, so no rate is suggested. Try more --steps."
    return f"{tried}\nSuggested: optimizer.lr={rate:g} (the config has {search['configured']:g})"


def machine_table(machine: dict[str, Any], *, with_patches: bool) -> str:
    """Format what `describe_machine` returned."""
    device = ", ".join(machine["gpus"]) or "cpu"
    patches = machine["mends"]
    blocks = [text_table([*machine["versions"].items(), ("device", device)], ["left"] * 2)]
    if machine["cuda_fault"]:
        blocks.append(machine["cuda_fault"])
    if all(patch["state"] == "off" for patch in patches):
        blocks.append("FASTAI_EXT_COMPAT=0 has turned the patches off.")
    if with_patches:
        rows = [[patch["name"], patch["state"], patch["symptom"]] for patch in patches]
        blocks.append(text_table(rows, ["left"] * 3))
    return "\n\n".join(blocks)


def check_row(outcome: dict[str, Any]) -> str:
    """Format one check of `doctor --train`, to go under `CHECK_HEADER`."""
    speed = "-" if outcome["images_per_s"] is None else f"{outcome['images_per_s']:.0f}"
    columns = _CHECK_COLUMNS.format(outcome["check"], outcome["result"], speed)
    return f"{columns}  {outcome['reason'] or ''}".rstrip()
