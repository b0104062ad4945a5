"""Spoil a tenth of the training masks, train on them, and count those in the audit's top tenth."""

import csv
from collections import Counter

from benchmarks.measure import Setting
from benchmarks.spoiling import KINDS, spoil
from fastai_ext.cli import main
from fastai_ext.runs.training import train

RECIPE = ["model.backbone=resnet18", "data.size=288", "epochs=13", "validate_every=13"]


def run(setting: Setting) -> None:
    data, out = setting.scratch / "spoilt", setting.scratch / "spoilt_run"
    spoilt = spoil(setting.data, data, seed=0)
    train(None, [*RECIPE, f"data.path={data}", f"device={setting.device}"], out)
    main(["audit", str(out), f"--device={setting.device}"])
    rows = list(csv.DictReader((out / "audit.csv").read_text("utf-8-sig").splitlines()))
    planted = Counter(spoilt.values())
    for score in ("suspicion", "loss"):
        top = sorted(rows, key=lambda row: -float(row[score]))[: len(spoilt)]
        found = Counter(spoilt[row["image"]] for row in top if row["image"] in spoilt)
        kinds = ", ".join(f"{kind} {found[kind]} of {planted[kind]}" for kind in KINDS)
        print(f"  by {score}: {found.total()} of {len(spoilt)} ({kinds})", flush=True)
