from dataclasses import replace

import numpy as np
import pytest

from fastai_ext.checkpoints.format import read_checkpoint
from fastai_ext.checkpoints.policy import refused
from fastai_ext.checkpoints.schedule_spec import ScheduleSpec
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


def test_an_argument_that_a_schedule_gains_later_is_no_change(setup):
    later = ScheduleSpec(setup.schedule.name, setup.schedule.arguments | {"restarts": [0.0]})
    assert refused(setup.changes_to(replace(setup, schedule=later)).values()) == []


@pytest.mark.parametrize("high", [0.9, np.float32(0.9), np.array([0.95, 0.9]), [0.95, 0.9]])
def test_a_schedules_text_and_its_arguments_describe_it_alike(high):
    spec = ScheduleSpec.from_arguments("OneCycle", {"moms": (high, 0.8), "final_div": 1e20})
    assert spec == ScheduleSpec.from_text(f"OneCycle(moms={(high, 0.8)!r}, final_div=1e+20)")
    assert spec.arguments["moms"][-2:] == [0.9, 0.8]
