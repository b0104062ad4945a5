"""Format a comparison of runs for a terminal."""

import json
from typing import Any

from fastai_ext.errors import some
from fastai_ext.evaluation.scores import percent
from fastai_ext.report.terminal import text_table

__all__ = ["comparison_table"]

_LONGEST_NAME = 40
Row = dict[str, Any]  # a run, a set, or one class of either


def comparison_table(comparison: dict[str, Any]) -> str:
    """Format what `compare_runs` returned: runs, configs, the keys that differ, and classes."""
    runs, sets = comparison["runs"], comparison.get("sets", [])
    has_sets = any(len(own["runs"]) > 1 for own in sets)
    names = [f"#{place}" if has_sets else own["runs"][0] for place, own in enumerate(sets, 1)]
    lead = comparison.get("object_class")
    blocks = [_run_table(comparison, lead)]
    if has_sets:
        blocks.append(_set_table(names, sets, lead))
    if differences := comparison.get("differences"):
        blocks.append(_key_table(names, sets, differences))
    if len(sets) == 1 and all(run["baseline"] == runs[0]["run"] for run in runs):
        blocks.append(_class_table([run["run"] for run in runs], runs))
    elif sets:
        blocks.append(_class_table(names, sets))
    return "\n\n".join(blocks)


def _leading(row: Row, lead: int | None) -> tuple[Row, str]:
    """Return where the leading score is, and its key: the object's IoU, or else the mIoU."""
    return (row, "miou") if lead is None else (row["per_class"][lead], "iou")


def _heading(row: Row, lead: int | None) -> str:
    return "mIoU" if lead is None else f"{str(row['per_class'][lead]['name'])[:_LONGEST_NAME]} IoU"


def _verdict(row: Row) -> str:
    low, high = row["gain_interval"] or (0, 0)
    return "better" if low > 0 else "worse" if high < 0 else "within noise"


def _gain_cells(row: Row, *, is_paired: bool) -> list[str]:
    if row["gain_interval"] is None:
        return [percent(row["gain"], "+"), "" if is_paired else "scored on other images"]
    low, high = (percent(bound, "+") for bound in row["gain_interval"])
    return [percent(row["gain"], "+"), f"{low} to {high}: {_verdict(row)}"]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _run_table(comparison: dict[str, Any], lead: int | None) -> str:
    runs, split, groups = comparison["runs"], comparison["split"], comparison.get("groups")
    has_folds = any(run.get("fold") for run in runs)
    shown = [key for key in ("fold", "seed") if len({run.get(key) for run in runs} - {None}) > 1]
    is_one_split = all(run.get("baseline", runs[0]["run"]) == runs[0]["run"] for run in runs)
    if is_one_split:
        over = f"{comparison['images']} {split} images"
        over = f"{_counted(groups, 'group')} of {over}" if groups else over
    else:
        shown = ["fold"] * (has_folds and "fold" not in shown) + shown
        shown += ["images", "groups"] if groups else ["images"]
        over = f"each fold's {'groups' if groups else 'images'}"
    means = ["mIoU"] * (lead is not None)
    heading = _heading(runs[0], lead)
    rows = [["run", *shown, heading, "gain", f"95% interval, paired over {over}", *means]]
    for place, run in enumerate(runs):
        (own, key), baseline = _leading(run, lead), run.get("baseline", runs[0]["run"])
        is_baseline = not place or baseline == run["run"] != runs[0]["run"]
        gain = ["", ""] if is_baseline else _gain_cells(own, is_paired=baseline is not None)
        facts = ["-" if run[name] is None else str(run[name]) for name in shown]
        rows.append([run["run"], *facts, percent(own[key]), *gain])
        rows[-1] += [percent(run["miou"])] * len(means)
    align = ["left", *["right"] * (len(shown) + 2), "left", *["right"] * len(means)]
    return text_table(rows, align)


def _set_table(names: list[str], sets: list[Row], lead: int | None) -> str:
    rows = [["config", "runs", f"mean {_heading(sets[0], lead)}", "sd", "gain", "95% interval"]]
    for name, row in zip(names, sets, strict=True):
        (own, key), folds = _leading(row, lead), row["shared_folds"]
        gain = ["", ""] if row is sets[0] else _gain_cells(own, is_paired=folds > 0)
        if gain[1] and folds:
            has_seeds = len(row["runs"]) + len(sets[0]["runs"]) > 2
            gain[1] += f", paired over {folds} folds" if folds > 1 else ", on one split" * has_seeds
        scores = percent(own[key]), percent(own[f"{key}_std"])
        rows.append([name, some(row["runs"], 3), *scores, *gain])
    align = ["left", "left", "right", "right", "right", "left"][: 6 if len(sets) > 1 else 4]
    return text_table([row[: len(align)] for row in rows], align)


def _key_table(names: list[str], sets: list[Row], differences: dict[str, dict[str, Any]]) -> str:
    def cell(values: dict[str, Any], runs: list[str]) -> str:
        own = (values[run] for run in runs if run in values)  # an exported file has no config
        texts = (value if isinstance(value, str) else json.dumps(value) for value in own)
        return some(dict.fromkeys(texts)) or "-"

    rows = [
        [key, *(cell(values, own["runs"]) for own in sets)] for key, values in differences.items()
    ]
    return text_table([["key", *names], *rows], ["left"] * (len(names) + 1))


def _class_table(names: list[str], columns: list[Row]) -> str:
    """Show the first column's IoUs, and each other's with its gain, starred if beyond noise."""
    rows = [["class IoU", names[0], *(cell for name in names[1:] for cell in (name, "gain"))]]
    for first, *others in zip(*(column["per_class"] for column in columns), strict=True):
        rows.append([str(first["name"])[:_LONGEST_NAME], percent(first["iou"])])
        for own in others:
            star = "" if _verdict(own) == "within noise" else "*"
            rows[-1] += [percent(own["iou"]), star + percent(own["gain"], "+")]
    table = text_table(rows, ["left", *["right"] * (len(rows[0]) - 1)])
    is_starred = any(cell.startswith("*") for row in rows[1:] for cell in row[1:])
    return table + "\n* The 95% interval excludes 0." * is_starred
