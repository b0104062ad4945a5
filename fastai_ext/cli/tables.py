"""Format the commands' results for a terminal."""

from typing import Any

from fastai_ext.cli.comparison import comparison_table
from fastai_ext.inference.evaluation import percent
from fastai_ext.report.terminal import text_table

__all__ = [
    "CHECK_HEADER",
    "check_row",
    "comparison_table",
    "machine_table",
    "rate_summary",
    "score_table",
]

_LONGEST_NAME = 40
# Each check is printed as it ends, so these columns can't be fitted to their contents.
_CHECK_COLUMNS = "{:<25}{:<9}{:>8}"
CHECK_HEADER = _CHECK_COLUMNS.format("check", "result", "images/s")


def score_table(scores: dict[str, Any]) -> str:
    """Format `Evaluation.as_dict()`: a row for each class, then the means."""
    rows = [["class", "IoU", "precision", "recall"]]
    for row in scores["per_class"]:
        cells = [percent(row[key]) for key in ("iou", "precision", "recall")]
        rows.append([row["name"][:_LONGEST_NAME], *cells])
    low, high = map(percent, scores["miou_interval"])
    miou, pixel_acc, mean_acc = (percent(scores[key]) for key in ("miou", "pixel_acc", "mean_acc"))
    images = " ".join(map(str, filter(None, (scores["images"], scores.get("split"), "images"))))
    if groups := scores.get("groups"):
        images = f"{groups} group{'s' * (groups > 1)} of {images}"
    return (
        f"{text_table(rows, ['left', 'right', 'right', 'right'])}\n\n"
        f"mIoU {miou} (95% interval {low} to {high}, over {images})\n"
        f"pixel accuracy {pixel_acc}, mean accuracy {mean_acc}"
    )


def rate_summary(search: dict[str, Any]) -> str:
    """Format the result of `find-lr`."""
    rates, rate = search["rates"], search["suggested"]
    tried = f"Tried {len(rates)} rates from {rates[0]:.2g} to {rates[-1]:.2g}: {search['curve']}"
    if rate is None:
        return f"{tried}\nThe loss never fell clearly, so no rate is suggested. Try more --steps."
    return f"{tried}\nSuggested: optimizer.lr={rate:g} (the config has {search['configured']:g})"


def machine_table(machine: dict[str, Any], *, with_patches: bool) -> str:
    """Format what `describe_machine` returned."""
    device = f"cuda: {', '.join(machine['gpus'])}" if machine["gpus"] else "cpu"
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
