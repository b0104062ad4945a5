"""Results as text."""

from typing import Any

from fastai_ext.inference.evaluation import percent

__all__ = ["CHECK_HEADER", "check_row", "comparison_table", "machine_table", "score_table"]

CHECK_HEADER = f"{'check':<25}{'result':<9}{'images/s':>8}"


def score_table(scores: dict[str, Any]) -> str:
    """Lay out `Evaluation.as_dict()`."""
    wide = min(max(len("class"), *(len(it["name"]) for it in scores["per_class"])), 40)
    lines = [f"{'class':<{wide}}     IoU  precision  recall"]
    for it in scores["per_class"]:
        iou, precision, recall = (percent(it[key]) for key in ("iou", "precision", "recall"))
        lines.append(f"{it['name'][:wide]:<{wide}}  {iou:>6}  {precision:>9}  {recall:>6}")
    low, high = map(percent, scores["miou_interval"])
    miou, pixel_acc, mean_acc = (percent(scores[it]) for it in ("miou", "pixel_acc", "mean_acc"))
    images = " ".join(map(str, filter(None, (scores["images"], scores.get("split"), "images"))))
    lines += [
        "",
        f"mIoU {miou} (95% interval {low} to {high}, over {images})",
        f"pixel accuracy {pixel_acc}, mean accuracy {mean_acc}",
    ]
    return "\n".join(lines)


def comparison_table(comparison: dict[str, Any]) -> str:
    """Lay out what `compare_runs` returned."""
    baseline, *others = comparison["runs"]
    wide = max(len(it["run"]) for it in comparison["runs"])
    images = f"{comparison['images']} {comparison['split']} images"
    lines = [
        f"{'run':<{wide}}   mIoU   gain  95% interval, paired over {images}",
        f"{baseline['run']:<{wide}}  {percent(baseline['miou']):>5}",
    ]
    for it in others:
        low, high = it["gain_interval"]
        verdict = "better" if low > 0 else "worse" if high < 0 else "within noise"
        lines.append(
            f"{it['run']:<{wide}}  {percent(it['miou']):>5}  {percent(it['gain'], '+'):>5}  "
            f"{percent(low, '+')} to {percent(high, '+')}: {verdict}"
        )
    return "\n".join(lines)


def machine_table(machine: dict[str, Any], *, with_mends: bool) -> str:
    """Lay out what `describe_machine` returned."""
    device = f"cuda: {', '.join(machine['gpus'])}" if machine["gpus"] else "cpu"
    lines = [f"{name:<14}{it}" for name, it in {**machine["versions"], "device": device}.items()]
    if machine["cuda_fault"]:
        lines += ["", machine["cuda_fault"]]
    if all(mend["state"] == "off" for mend in machine["mends"]):
        lines += ["", "FASTAI_EXT_COMPAT=0 has turned the mends off."]
    if with_mends:
        lines += [
            "",
            *(f"{it['name']:<29}{it['state']:<14}{it['symptom']}" for it in machine["mends"]),
        ]
    return "\n".join(lines)


def check_row(outcome: dict[str, Any]) -> str:
    """Lay out one check of `doctor --train`, under `CHECK_HEADER`."""
    speed = "-" if outcome["images_per_s"] is None else f"{outcome['images_per_s']:.0f}"
    row = f"{outcome['check']:<25}{outcome['result']:<9}{speed:>8}  {outcome['reason'] or ''}"
    return row.rstrip()
