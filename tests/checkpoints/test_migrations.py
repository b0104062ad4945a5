import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fastai_ext as fx
from fastai_ext.checkpoints.format import read_checkpoint
from tests.checkpoints import format_3
from tests.checkpoints.format_1 import NAMES, Halving, fit
from tests.processes import FIXTURES

STORED = FIXTURES / "checkpoint_1"


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(STORED, tmp_path / "models")
    return tmp_path


@pytest.mark.parametrize("name", NAMES)
def test_a_format_1_run_ends_as_its_release_ended_it(folder, capsys, name):
    (folder / f"{name}.csv").touch()
    expected = json.loads((STORED / "valid_losses.json").read_text())[name]
    np.testing.assert_allclose(fit(name, folder), expected, rtol=2e-3 if name == "fp16" else 1e-5)
    assert "at epoch 2" in capsys.readouterr().out
    newest = torch.load(folder / "models" / f"{name}_3.pth", weights_only=True)
    assert newest["opt"]["fastai_ext"]["format"] == 4


def test_the_scaler_and_the_seed_of_format_1_are_found(folder):
    before = torch.load(STORED / "fp16_1.pth")["opt"]["fastai_ext"]["ranks"][0]["callbacks"]
    fit("fp16", folder)
    run = read_checkpoint(folder / "models" / "fp16_3.pth").run
    assert run.shared["batches"]["seed"] == before["SeededBatches 1"]["seed"]
    good_steps = run.ranks[0]["Autocast 1"]["_growth_tracker"]
    assert good_steps == before["Autocast 1"]["_growth_tracker"] + 8 > 8


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp16", {"schedule": fx.OneCycle()}, r"was OneCycle\(pct_start=0.4.*pct_start=0.3"),
        ("function", {"schedule": lambda step, total: 1}, "the schedule's shape was"),
        ("own_class", {"schedule": Halving(every=3)}, r"was Halving\(every=5\)"),
        ("flat", {"mode": "min"}, "mode was max, and is now min"),
        ("fit_one_cycle", {"moms": (0.9, 0.8)}, r"moms=\(0.95, 0.85\).*moms=\(0.9, 0.8\)"),
    ],
)
def test_a_change_to_a_format_1_run_is_still_refused(folder, name, changes, message):
    with pytest.raises(fx.CheckpointError, match=message):
        fit(name, folder, **changes)


def test_a_lengthened_format_3_run_goes_on_from_within_an_epoch(tmp_path, capsys):
    stored = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "models")
    expected = json.loads((stored / "rows.json").read_text())
    rows = format_3.fit(tmp_path, 3)
    assert "at epoch 1, batch 4" in capsys.readouterr().out
    np.testing.assert_allclose(rows, expected, rtol=1e-4)
