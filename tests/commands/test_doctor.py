import json

import pytest

from fastai_ext.cli import main
from fastai_ext.commands import trials
from fastai_ext.metrics.confusion import ConfusionMatrix


@pytest.mark.slow
def test_every_check_passes_on_the_cpu_or_says_why_it_is_skipped(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")  # compiling has a test of its own
    assert main(["doctor", "--train", "--json"]) == 0
    rows = {row["check"]: row for row in json.loads(capsys.readouterr().out)["checks"]}
    passed = {name for name, row in rows.items() if row["result"] == "passed"}
    assert passed >= {
        *("train fp32", "train with workers", "stop and resume fp32", "export and predict"),
        *("loss against the CPU", "counts against the CPU"),
    }
    assert all(row["images_per_s" if name in passed else "reason"] for name, row in rows.items())
    assert rows["train fp32 compiled"]["reason"] == "there is no C++ compiler"
    assert rows["two ranks with sync_bn"]["reason"] == "it needs two GPUs"


def test_a_failure_gets_its_row_and_the_status_1(capsys, monkeypatch):
    def checks(own):
        return [("crash", None, lambda: 1 / 0), ("counts", None, own.counts), ("last", None, float)]

    update = ConfusionMatrix.update
    monkeypatch.setattr(trials, "_checks", checks)
    monkeypatch.setattr(
        ConfusionMatrix, "update", lambda counts, x, y: update(counts, x.roll(9), y)
    )
    assert main(["doctor", "--train"]) == 1
    crash, counts, last = (line.split() for line in capsys.readouterr().out.splitlines()[-3:])
    assert crash[:4] == ["crash", "failed", "-", "ZeroDivisionError:"]
    assert counts[:6] == ["counts", "failed", "-", "the", "counts", "differ"]
    assert last[:2] == ["last", "passed"]


def test_doctor_names_the_versions_and_the_patches(cli):
    lines = {line.split()[0]: line for line in cli("doctor").splitlines() if line}
    assert "1.0.61" in lines["fastai"]
    assert "applied" in lines["solve"]
    found = json.loads(cli("doctor", "--json"))
    assert found.keys() == {"versions", "gpus", "cuda_fault", "patches"}
    assert found["patches"][0].keys() == {"name", "state", "symptom"}
