import copy

import h5py
import pytest
import safetensors.torch
import torch
from torch import nn

import fastai_ext as fx
from tests.learners import assert_same_weights


def network(outputs=2):
    return nn.ModuleDict({"submodule": nn.Linear(2, 2), "head": nn.Linear(2, outputs)})


def save_hdf5(state, path):
    with h5py.File(path, "w") as file:
        for key, value in state.items():
            file[key.replace(".", "/")] = value.numpy()


SAVERS = {
    "bare.pth": torch.save,
    **{
        f"{key}.pt": lambda state, path, key=key: torch.save({key: state, "epoch": 3}, path)
        for key in ("model", "net", "state_dict")
    },
    "a.safetensors": safetensors.torch.save_file,
    "a.h5": save_hdf5,
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("wrapper", ["", "module."])
def test_every_form_loads(tmp_path, name, wrapper):
    source, model = network(), network()
    SAVERS[name](
        {wrapper + key: value for key, value in source.state_dict().items()}, tmp_path / name
    )
    assert fx.load_weights(model, tmp_path / name).complete
    assert_same_weights(model, source)


def test_a_prefix_picks_a_part_and_a_wrapped_model_takes_plain_keys():
    source, head = network(), nn.DataParallel(nn.Linear(2, 2))
    fx.load_weights(head, source.state_dict(), prefix="head")
    assert_same_weights(head.module.cpu(), source["head"])


def test_mismatches_are_reported_and_strict_changes_nothing():
    state, model = network(outputs=5).state_dict(), network()
    state["extra"], before = state.pop("submodule.bias"), copy.deepcopy(model)
    with pytest.raises(fx.CheckpointError, match=r"submodule.bias.*extra.*head.weight \(5, 2\)"):
        fx.load_weights(model, state)
    assert_same_weights(model, before)
    with pytest.warns(UserWarning, match="loaded in part"):
        report = fx.load_weights(model, state, strict=False)
    assert (report.loaded, report.missing, report.unexpected) == (
        ["submodule.weight"],
        ["submodule.bias"],
        ["extra"],
    )
    assert list(report.wrong_shape) == ["head.weight", "head.bias"]


def test_loading_nothing_and_pickled_code_are_errors(tmp_path):
    with pytest.raises(fx.CheckpointError, match="nothing that fits"):
        fx.load_weights(network(), {"other": torch.zeros(1)}, strict=False)
    torch.save(network(), tmp_path / "whole.pth")
    with pytest.raises(fx.CheckpointError, match="pickled objects"):
        fx.load_weights(network(), tmp_path / "whole.pth")
