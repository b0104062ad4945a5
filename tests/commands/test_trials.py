import pytest
import torch

from fastai_ext.commands import trials

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return trials.Trials(CPU, tmp_path_factory.mktemp("trials"))


@pytest.mark.slow
def test_a_resume_that_loses_the_optimizer_is_noticed(on_cpu, monkeypatch):
    monkeypatch.setattr(torch.optim.Optimizer, "load_state_dict", lambda *args: None)
    with pytest.raises(trials.TrialError, match="resumed losses differ"):
        on_cpu.resume("fp32")


@pytest.mark.slow
def test_the_trial_of_two_ranks_runs_on_the_cpu(on_cpu):
    assert on_cpu.two_ranks() > 0
