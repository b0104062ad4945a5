"""`fastai-ext compare`: tell whether runs differ by more than noise."""

import json
import math
from argparse import Namespace
from collections import defaultdict
from typing import Any

from fastai_ext.commands.flags import (
    data_request,
    predict_options,
)
from fastai_ext.commands.output import say, short, show, stdout_kept_for_json
from fastai_ext.errors import some
from fastai_ext.evaluation.scores import percent
from fastai_ext.metrics.bootstrap import count_groups
from fastai_ext.report.terminal import text_table
from fastai_ext.runs.comparison import Comparison, RunSet, compare_runs

__all__ = ["run"]

# A `RunSet`'s arrays have the mIoU in this place, and each class's IoU after it.
_MIOU = 0


def run(args: Namespace) -> None:
    paths, options = [args.baseline, *args.others], predict_options(args)
    with stdout_kept_for_json(args):
        found = compare_runs(paths, data_request(args), options, args.device, args.trust)
        for note in found.notes:
            say(note)
    show(args, _as_json(found), _as_text(found))


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _interval(row: RunSet, place: int) -> list[float] | None:
    bounds = [float(row.gain.low[place]), float(row.gain.high[place])]
    return None if any(map(math.isnan, bounds)) else bounds


def _as_json(found: Comparison) -> dict[str, Any]:
    def scores(row: RunSet, *, with_spread: bool) -> dict[str, Any]:
        def column(place: int, name: str) -> dict[str, Any]:
            spread = {f"{name}_std": _number(row.spread[place])} if with_spread else {}
            gain = {"gain": _number(row.gain.mean[place]), "gain_interval": _interval(row, place)}
            return {name: _number(row.mean[place])} | spread | gain

        named = enumerate(found.classes)
        per_class = [
            {"id": label, "name": name} | column(label + 1, "iou") for label, name in named
        ]
        return column(_MIOU, "miou") | {"per_class": per_class}

    runs = [
        {"run": row.runs[0].name, **_facts(row), "baseline": baseline, "marks": row.runs[0].marks}
        | scores(row, with_spread=False)
        for row, baseline in zip(found.runs, found.baselines, strict=True)
    ]
    sets = [
        {"runs": _names(row), "shared_folds": row.shared_folds} | scores(row, with_spread=True)
        for row in found.sets
    ]
    planned = [row.runs[0] for row in found.runs if row.runs[0].plan]
    return {
        "split": found.split,
        "images": runs[0]["images"],
        "groups": runs[0]["groups"],
        "object_class": found.object_class,
        "runs": runs,
        "sets": sets,
        "differences": {
            key: {it.name: it.value(key) for it in planned} for key in found.differences
        },
    }


def _names(row: RunSet) -> list[str]:
    return [scored.name for scored in row.runs]


def _facts(row: RunSet) -> dict[str, Any]:
    [scored] = row.runs
    return {
        "fold": scored.value("data.fold"),
        "seed": scored.value("seed"),
        "images": len(scored.overlaps),
        "groups": count_groups(scored.groups),
    }


def _as_text(found: Comparison) -> str:
    """Return the tables of the runs, the configs, the keys that differ, and the classes."""
    sets, has_sets = found.sets, any(len(row.runs) > 1 for row in found.sets)
    names = [f"#{place}" if has_sets else row.runs[0].name for place, row in enumerate(sets, 1)]
    # Two classes are judged by the object's IoU.
    label = found.object_class
    lead, heading = (
        (_MIOU, "mIoU") if label is None else (label + 1, f"{short(found.classes[label])} IoU")
    )
    blocks = [_run_table(found, lead, heading)]
    if has_sets:
        blocks.append(_set_table(names, sets, lead, heading))
    if found.differences:
        blocks.append(_key_table(names, sets, found.differences))
    if len(sets) == 1 and len(set(found.baselines)) == 1:
        names, sets = [row.runs[0].name for row in found.runs], found.runs
    blocks.append(_class_table(names, sets, found.classes))
    marked = defaultdict(list)
    for [scored] in (row.runs for row in found.runs):
        for mark in scored.marks:
            marked[mark].append(scored.name)
    blocks += ["\n".join(f"Each of these {mark}: {some(marked[mark])}." for mark in marked)]
    return "\n\n".join(filter(None, blocks))


def _percent(value: float, sign: str = "") -> str:
    return percent(_number(value), sign)


def _verdict(row: RunSet, place: int) -> str:
    low, high = _interval(row, place) or (0, 0)
    return "better" if low > 0 else "worse" if high < 0 else "within noise"


def _gain_cells(row: RunSet, place: int) -> list[str]:
    gain = _percent(row.gain.mean[place], "+")
    if (bounds := _interval(row, place)) is None:
        return [gain, "" if row.shared_folds else "scored on other images"]
    return [gain, f"{percent(bounds[0], '+')} to {percent(bounds[1], '+')}: {_verdict(row, place)}"]


def _run_table(found: Comparison, lead: int, heading: str) -> str:
    facts = list(map(_facts, found.runs))
    images, groups = facts[0]["images"], facts[0]["groups"]
    shown = [key for key in ("fold", "seed") if len({it[key] for it in facts} - {None}) > 1]
    if len(set(found.baselines)) == 1:
        over = f"{groups} group{'s' * (groups != 1)} of " if groups else ""
        over += f"{images} {found.split} images"
    else:
        shown = ["fold"] * (any(it["fold"] for it in facts) and "fold" not in shown) + shown
        shown += ["images", "groups"] if groups else ["images"]
        over = f"each fold's {'groups' if groups else 'images'}"
    means = ["mIoU"] * (lead != _MIOU)
    rows = [["run", *shown, heading, "gain", f"95% interval, paired over {over}", *means]]
    for row, own, baseline in zip(found.runs, facts, found.baselines, strict=True):
        name = row.runs[0].name
        is_baseline = row is found.runs[0] or baseline == name != found.baselines[0]
        cells = ["-" if own[key] is None else str(own[key]) for key in shown]
        gain = ["", ""] if is_baseline else _gain_cells(row, lead)
        rows.append([name, *cells, _percent(row.mean[lead]), *gain])
        rows[-1] += [_percent(row.mean[_MIOU])] * len(means)
    return text_table(
        rows, ["left", *["right"] * (len(shown) + 2), "left", *["right"] * len(means)]
    )


def _set_table(names: list[str], sets: list[RunSet], lead: int, heading: str) -> str:
    rows = [["config", "runs", f"mean {heading}", "sd", "gain", "95% interval"]]
    for name, row in zip(names, sets, strict=True):
        gain = ["", ""] if row is sets[0] else _gain_cells(row, lead)
        if gain[1] and (folds := row.shared_folds):
            has_seeds = len(row.runs) + len(sets[0].runs) > 2
            gain[1] += f", paired over {folds} folds" if folds > 1 else ", on one split" * has_seeds
        scores = _percent(row.mean[lead]), _percent(row.spread[lead])
        rows.append([name, some(_names(row), 3), *scores, *gain])
    align = ["left", "left", "right", "right", "right", "left"][: 6 if len(sets) > 1 else 4]
    return text_table([row[: len(align)] for row in rows], align)


def _key_table(names: list[str], sets: list[RunSet], keys: list[str]) -> str:
    def cell(key: str, row: RunSet) -> str:
        values = (scored.value(key) for scored in row.runs if scored.plan)
        texts = (value if isinstance(value, str) else json.dumps(value) for value in values)
        return some(dict.fromkeys(texts)) or "-"

    rows = [[key, *(cell(key, row) for row in sets)] for key in keys]
    return text_table([["key", *names], *rows], ["left"] * (len(names) + 1))


def _class_table(names: list[str], columns: list[RunSet], classes: list[str]) -> str:
    """Show the first column's IoUs, and each other's with its gain, starred if beyond noise."""
    rows = [["class IoU", names[0], *(cell for name in names[1:] for cell in (name, "gain"))]]
    for place, name in enumerate(classes, 1):
        rows.append([short(name), _percent(columns[0].mean[place])])
        for other in columns[1:]:
            star = "" if _verdict(other, place) == "within noise" else "*"
            rows[-1] += [_percent(other.mean[place]), star + _percent(other.gain.mean[place], "+")]
    table = text_table(rows, ["left", *["right"] * (len(rows[0]) - 1)])
    is_starred = any(cell.startswith("*") for row in rows[1:] for cell in row[1:])
    return table + "\n* The 95% interval excludes 0." * is_starred
