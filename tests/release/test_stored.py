"""Open what each release stored, and compare with the values that it computed."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.basic_train import load_learner

import fastai_ext as fx
from fastai_ext.config.load import given_values
from fastai_ext.config.schema import KEYS
from tests.learners import contents, read_rows
from tests.processes import FIXTURES, python
from tests.release import programs
from tests.release.upgrades import other_defaults

RELEASES = sorted(path.name for path in FIXTURES.glob("release_*"))


def since(release):
    return pytest.mark.parametrize("expected", RELEASES[release - 1 :], indirect=True)


@pytest.fixture(params=RELEASES)
def expected(request, tmp_path, monkeypatch):
    """Work in a copy of a release's files."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def has_the_releases_torch():
    [start] = json.loads(Path("finished/run.json").read_text())["starts"]
    return start["versions"]["torch"].split(".")[:2] == torch.__version__.split(".")[:2]


def assert_same_losses(found, wanted):
    # Another CPU rounds differently, and training amplifies that. Another torch differs more.
    np.testing.assert_allclose(found, wanted, rtol=5e-3 if has_the_releases_torch() else 1e-2)


def test_a_finished_run_stays_finished_and_scores_the_same(expected):
    before = contents("finished")
    assert programs.train("finished") == expected["train"]
    assert contents("finished") == before
    assert programs.evaluate("finished") == pytest.approx(expected["evaluate"], abs=1e-3)


@pytest.mark.parametrize("model", ["finished", "predictor.safetensors"])
def test_a_model_gives_the_same_masks(expected, model):
    stored = programs.masks_in("masks")
    assert len(np.unique(stored)) > 2
    assert (programs.predict(model, "again") == stored).mean() > 0.999


@pytest.mark.parametrize("upgrade", [nullcontext, other_defaults])
def test_the_same_command_resumes_a_run(expected, upgrade):
    before = read_rows("interrupted/train.csv")
    assert len(before) == 2
    with upgrade():
        assert_same_losses(programs.train("interrupted"), expected["train"])
    assert read_rows("interrupted/train.csv")[:2] == before


def test_a_stored_config_trains_as_it_did(expected):
    programs.command("train", "finished/config.yaml", "--out", "again")
    assert fx.load_config("again/config.yaml") == fx.load_config("finished/config.yaml")
    # Another torch draws other weights, and a new network pads the validation images.
    train_loss, _ = programs.losses_of("again/train.csv")[0]
    assert train_loss == pytest.approx(expected["train"][0][0], rel=0.05)


def test_padding_is_all_that_a_stored_config_does_differently(expected, monkeypatch):
    if not has_the_releases_torch():
        pytest.skip("another torch draws other weights from the same seed")
    monkeypatch.setattr(fx.UPerNet, "pads", property(lambda _: False, lambda *_: None))
    programs.command("train", "finished/config.yaml", "--out", "again")
    assert_same_losses(programs.losses_of("again/train.csv")[0], expected["train"][0])


def test_every_later_key_says_what_older_configs_mean():
    first = FIXTURES / "release_1" / "finished" / "config.yaml"
    assert given_values(fx.load_config(first)).keys() == KEYS.keys()


@pytest.mark.parametrize("expected", ["release_1"], indirect=True)
def test_only_a_saved_config_keeps_the_behaviour_from_before_a_key(expected):
    Path("typed.yaml").write_text("epochs: 3")
    assert fx.load_config("finished/config.yaml").data.min_batches == 0
    assert fx.load_config("finished/config.yaml", ["data.min_batches=2"]).data.min_batches == 2
    assert fx.load_config("typed.yaml").data.min_batches == "auto"


def test_a_fit_resumes_to_the_same_weights(expected, capsys):
    found = programs.fit("fit")
    assert "at epoch 2" in capsys.readouterr().out
    assert_same_losses(found["losses"], expected["fit"]["losses"])
    if not has_the_releases_torch():
        pytest.skip("another torch may drop other units from the same seed")
    assert found["weights"] == pytest.approx(expected["fit"]["weights"], abs=1e-3)


def test_a_frozen_upernet_resumes(expected, capsys):
    assert_same_losses(programs.fit_frozen("fit_frozen"), expected["fit_frozen"])
    assert "at epoch 2" in capsys.readouterr().out


@since(2)
def test_a_fit_resumes_at_the_rates_and_the_normalisation_that_were_the_defaults(expected, capsys):
    assert_same_losses(programs.fit_by_default("fit_by_default"), expected["fit_by_default"])
    assert "at epoch 2" in capsys.readouterr().out


@since(2)
@pytest.mark.parametrize("file", ["threshold.safetensors", "threshold.onnx"])
def test_a_predictor_keeps_its_scores_and_its_threshold(expected, file):
    predictor, image = fx.Predictor.load(file), min(Path("scenes/images/val").iterdir())
    found = predictor.probabilities(image)[1, ::8, ::8]
    np.testing.assert_allclose(found, expected["threshold"], atol=1e-5)
    assert predictor.predict(image).mean() == pytest.approx(0.5, abs=0.05)  # it is the median


@since(2)
def test_every_exported_network_computes_the_same(expected):
    found = programs.use_export("other_networks")
    assert found == pytest.approx(expected["other_networks"], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("expected", ["release_1"], indirect=True)
def test_fastai_loads_a_checkpoint_with_its_optimizer(expected):
    learn = fx.build_learner(fx.load_config("finished/config.yaml"), "finished")
    learn.load("train_3", with_opt=True)
    moments = [(weight, learn.opt.state[weight]["exp_avg"]) for weight in learn.model.parameters()]
    assert all(weight.shape == moment.shape for weight, moment in moments)
    # Norms have changed groups since the first release, and each must have its own moments.
    saved = torch.load("finished/checkpoints/train_3.pth")["opt"]["state"].values()
    order = {state["exp_avg"].numpy().tobytes(): place for place, state in enumerate(saved)}
    norms = [
        layer for layer in learn.model.backbone.modules() if isinstance(layer, torch.nn.BatchNorm2d)
    ]
    weights = [weight for norm in norms for weight in (norm.weight, norm.bias)]
    places = [order[learn.opt.state[weight]["exp_avg"].numpy().tobytes()] for weight in weights]
    assert places == sorted(set(places))
    assert float(learn.validate()[0]) == pytest.approx(expected["train"][-1][1], rel=1e-3)


@pytest.mark.parametrize("name", programs.EXPORTS)
def test_an_exported_learner_computes_the_same(expected, name):
    assert programs.use_export(name) == pytest.approx(
        expected[name], rel=1e-3, abs=1e-4, nan_ok=True
    )


@pytest.mark.slow
def test_a_plain_torch_load_finds_every_class_that_has_moved():
    paths = sorted(map(str, FIXTURES.glob("release_*/exports/*.pkl")))
    program = (
        f"import torch; print(sum('model' in torch.load(it, weights_only=False) for it in {paths}))"
    )
    assert python("-c", program).communicate()[0].split()[-1:] == [str(len(paths))]


@pytest.mark.parametrize("name", ["configured", "custom", "by_hand"])
def test_an_exported_learner_trains_on(expected, name):
    learn = load_learner("exports", f"{name}.pkl")
    learn.data, before = programs.scenes_bunch(), learn.model.cpu().state_dict()
    before = {key: tensor.clone() for key, tensor in before.items()}
    learn.fit(1)
    assert not all(map(torch.equal, before.values(), learn.model.state_dict().values()))
