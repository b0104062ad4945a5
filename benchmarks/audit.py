"""Spoil a tenth of the training masks, train on them, and count those in the audit's top tenth."""

from collections import Counter
from pathlib import Path

from benchmarks.measure import Setting
from benchmarks.spoiling import KINDS, spoil
from fastai_ext.experiment.audit import audit_run
from fastai_ext.experiment.train import train

CONFIG = Path(__file__).parents[1] / "examples" / "configs" / "camvid_resnet18.yaml"


def run(setting: Setting) -> None:
    data, out = setting.scratch / "spoilt", setting.scratch / "spoilt_run"
    spoilt = spoil(setting.data, data, seed=0)
    train(CONFIG, [f"data.path={data}", f"device={setting.device}"], out)
    rows, planted = (
        audit_run(out, out, device=str(setting.device))["pairs"],
        Counter(spoilt.values()),
    )
    for score in ("suspicion", "loss"):
        top = sorted(rows, key=lambda row: -row[score])[: len(spoilt)]
        found = Counter(spoilt[row["image"]] for row in top if row["image"] in spoilt)
        kinds = ", ".join(f"{kind} {found[kind]} of {planted[kind]}" for kind in KINDS)
        print(f"  by {score}: {found.total()} of {len(spoilt)} ({kinds})", flush=True)
