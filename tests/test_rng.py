import torch

from fastai_ext.base import rng


def test_the_generator_of_the_runs_own_gpu_is_saved(monkeypatch):
    states = {"cuda:0": "first", "cuda:1": "second"}
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device="cuda:0": states[device])
    monkeypatch.setattr(
        torch.cuda, "set_rng_state", lambda state, device: states.update({device: state})
    )
    saved = rng.get_rng_state("cuda:1")
    states["cuda:1"] = "later"
    rng.set_rng_state(saved, "cuda:1")
    assert states == {"cuda:0": "first", "cuda:1": "second"}
