"""`model.weights=RUN`."""

import pytest
import torch

import fastai_ext as fx
from fastai_ext.cli import main

NETWORK = ["model.backbone=test_vit", "model.width=8", "model.detail=true"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, scenes):
    out = tmp_path_factory.mktemp("run")
    settings = [*NETWORK, "model.pretrained=false", "epochs=1"]
    assert main(["train", "--data", str(scenes), "--out", str(out), *settings]) == 0
    return out


def learner(run, tmp_path, classes, *settings):
    pairs = [(torch.zeros(3, 8, 8, dtype=torch.uint8), torch.ones(8, 8).long())] * 4
    dataset = fx.SegmentationData({"train": pairs, "val": pairs}, classes)
    config = fx.load_config(None, [f"model.weights={run}", *settings])
    return config, fx.build_learner(config, tmp_path, dataset=dataset)


@pytest.mark.parametrize("as_many", [False, True])
def test_a_class_of_the_same_name_scores_as_before(run, tmp_path, capsys, as_many):
    before, images = fx.Predictor.load(run / "predictor.safetensors"), torch.randn(1, 3, 32, 32)
    names = [before.classes[2].upper(), "unicorn", before.classes[0]]
    names += [f"other {n}" for n in range(len(before.classes) - 3) if as_many]
    config, learn = learner(run, tmp_path, names)
    old, new = before.model(images)[0], learn.model.eval()(images)[0]
    torch.testing.assert_close(new[[0, 2]], old[[2, 0]])
    assert not any(torch.allclose(new[1], scores, atol=1e-3) for scores in old)
    assert f"knows 2 of the {len(names)} classes. New: unicorn" in capsys.readouterr().out
    assert max(fx.fit_options(config, learn)["lr"][:-1]) < 2e-4  # it is now a trained transformer


def test_a_given_key_wins_over_the_runs_and_what_doesnt_fit_is_named(run, tmp_path):
    with pytest.warns(UserWarning, match="loaded in part.*wrong-shaped"):
        _, learn = learner(run, tmp_path, ["a", "b"], "model.width=4")
    assert learn.model.classifier.weight.shape[:2] == (2, 4)
    with pytest.raises(fx.CheckpointError, match="is not a run"):
        learner(tmp_path, tmp_path, ["a", "b"])
