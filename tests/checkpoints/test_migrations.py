import json
import shutil

import numpy as np
import pytest
import torch

import fastai_ext as fx
from fastai_ext.checkpoints.format import read_checkpoint
from fastai_ext.checkpoints.state import RunState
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
    assert newest["opt"]["fastai_ext"]["format"] == 3


def test_the_scaler_and_the_seed_of_format_1_are_found(folder):
    before = torch.load(STORED / "fp16_1.pth")["opt"]["fastai_ext"]["ranks"][0]["callbacks"]
    fit("fp16", folder)
    run = read_checkpoint(folder / "models" / "fp16_3.pth").run
    assert run.seed == before["SeededBatches 1"]["seed"]
    good_steps = run.ranks[0].callbacks["Autocast 1"]["_growth_tracker"]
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


def test_a_state_survives_its_dict():
    run = read_checkpoint(STORED / "flat_1.pth").run
    again = RunState.from_dict(run.to_dict())
    assert (run.saved_format, again.saved_format) == (1, 3)
    assert vars(again) | {"saved_format": 1} == vars(run)
