from dataclasses import replace

import numpy as np
import pytest

from fastai_ext.checkpoints.format import read_checkpoint
from fastai_ext.checkpoints.policy import refused
from fastai_ext.checkpoints.state import schedule_text
from tests.processes import FIXTURES


@pytest.fixture(scope="module")
def setup():
    return read_checkpoint(FIXTURES / "checkpoint_1" / "fp16_1.pth").run.setup


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        ({}, [[0.5], 2, 9]),
        ({"lengthened": True}, [[0.5], 2]),
        ({"other_processes": True}, [[0.5], 9]),
        ({"lengthened": True, "other_processes": True}, [[0.5]]),
    ],
)
def test_each_situation_frees_only_its_own_settings(setup, situation, expected):
    changes = setup.changes_to(replace(setup, lr=[0.5], batches=2, epochs=9))
    assert [change.now for change in refused(changes.values(), **situation)] == expected


@pytest.mark.parametrize("high", [0.9, np.float32(0.9), np.array([0.9]), [0.9], "0.9"])
def test_a_schedule_is_spelt_alike_whatever_the_types_of_its_numbers(high):
    text = schedule_text("OneCycle", {"moms": (high, 0.8), "final_div": 10**20})
    assert text == "OneCycle(moms=(0.9, 0.8), final_div=1e+20)"
