"""The rates and the freezing that a model gets where the config is silent."""

import shutil

import pytest
import torch
import yaml
from fastai.basic_train import Learner
from fastai.callback import Callback

import fastai_ext as fx
from fastai_ext.cli import main
from fastai_ext.config.load import given_values
from fastai_ext.models.weights import read_weights
from tests.models.test_catalogue import saved


def rates(*settings):
    optimizer = fx.load_config(None, settings).optimizer
    return optimizer.lr, optimizer.lr * optimizer.backbone_lr_factor, optimizer.layer_decay


def test_a_convolutional_network_keeps_its_rates():
    for more in ("model.pretrained=false", "model.architecture=smp:FPN", "optimizer.lr=auto"):
        assert rates(more) == (1e-2, 1.5e-3, 1)
    assert rates("model.backbone=test_vit", "model.custom.target=a:b") == (1e-2, 1.5e-3, 1)


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3.lvd1689m", "transformers:any/name"])
def test_a_pretrained_transformer_gets_a_small_rate_that_decays(name):
    _, gentle, decay = rates(f"model.backbone={name}")
    _, fresh, no_decay = rates(f"model.backbone={name}", "model.pretrained=false")
    assert gentle <= 2e-4 < fresh <= 1e-3
    assert decay < no_decay == 1
    assert rates(f"model.backbone={name}", "model.pretrained=false", "model.weights=a")[1] == gentle
    assert rates("model.backbone=swin_tiny_patch4_window7_224")[1] == gentle


def test_a_given_rate_wins_and_a_settled_one_doesnt_count_as_given():
    settings = ["model.backbone=test_vit", "optimizer.lr=0.5", "optimizer.layer_decay=auto"]
    assert rates(*settings)[0] == 0.5
    given = given_values(fx.load_config(None, settings))
    assert given == {"model.backbone": "test_vit", "optimizer.lr": 0.5}


@pytest.mark.slow
def test_dinov2_goes_the_whole_way_with_its_own_defaults(tmp_path, scenes):
    saved(tmp_path / "dino")
    settings = [f"model.backbone=transformers:{tmp_path / 'dino'}", "model.width=8", "epochs=1"]
    run, file = str(tmp_path / "run"), str(tmp_path / "model.safetensors")
    assert main(["train", "--data", str(scenes), "--out", run, *settings, "ema=0.9"]) == 0
    assert main(["export", run, file]) == 0
    exported = fx.Predictor.load(file).model.classifier.weight
    best, raw = (read_weights(f"{run}/checkpoints/{name}.pth") for name in ("train", "train_0"))
    assert torch.equal(exported, best["classifier.weight"])
    assert not torch.equal(exported, raw["classifier.weight"])
    assert main(["evaluate", file, "--data", str(scenes), "--window", "32"]) == 0
    stored = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert "auto" not in stored["optimizer"].values()
    assert stored["model"]["frozen_stages"] == 3

    config = fx.load_config(None, [*settings, f"data.path={scenes}"])
    *backbone, head = fx.fit_options(config, fx.build_learner(config, tmp_path))["lr"]
    assert head == stored["optimizer"]["lr"]
    assert backbone == pytest.approx([4.2e-5 * 0.9**depth for depth in (2, 1, 0)])
    reused = fx.load_config(
        tmp_path / "run" / "config.yaml", ["optimizer.lr=1e-2", "optimizer.backbone_lr_factor=0.15"]
    )
    with pytest.warns(UserWarning, match="rate 0.0015, at which a pretrained transformer forgets"):
        fx.build_learner(reused, tmp_path)


@pytest.mark.slow
def test_a_run_outlives_the_source_of_its_backbone(tmp_path, scenes, monkeypatch):
    saved(tmp_path / "dino")
    (tmp_path / "a.yaml").write_text("model: {backbone: 'transformers:dino', width: 8}\nepochs: 1")
    monkeypatch.chdir(scenes)  # the folder is found beside the config
    run, tuned = tmp_path / "run", tmp_path / "tuned"
    assert main(["train", str(tmp_path / "a.yaml"), "--data", ".", "--out", str(run)]) == 0
    shutil.rmtree(tmp_path / "dino")
    assert main(["train", "--out", str(run), "--epochs", "2"]) == 0
    assert (run / "checkpoints" / "train_1.pth").exists()
    settings = [f"model.weights={run}", "epochs=1", "model.backbone_options.drop_path_rate=0.1"]
    assert main(["train", "--data", ".", "--out", str(tuned), *settings]) == 0
    options = fx.load_config(tuned / "config.yaml").model.backbone_options
    assert (options["depth"], options["drop_path_rate"]) == (2, 0.1)


def test_a_run_that_never_saved_settles_its_defaults_anew(tmp_path, scenes, capsys):
    run = str(tmp_path / "run")
    failing = ["model.backbone=test_resnet", "model.pretrained=false", "model.width=8", "epochs=1"]
    assert main(["train", "--data", str(scenes), "--out", run, *failing, "monitor=grad_norm"]) == 2
    assert "grad_norm" in capsys.readouterr().err
    changes = ["monitor=miou", "model.backbone=test_vit", "data.size=48"]
    assert main(["train", "--out", run, *changes]) == 0
    fresh = str(tmp_path / "fresh")
    assert main(["train", "--data", str(scenes), "--out", fresh, *failing, *changes]) == 0
    assert fx.load_config(f"{run}/config.yaml") == fx.load_config(f"{fresh}/config.yaml")


def test_weights_are_no_option_of_the_backbone():
    with pytest.raises(fx.ConfigError, match=r"model\.weights names that file"):
        fx.load_config(None, ["model.backbone_options.checkpoint_path=a.pth"])


def test_fit_and_log_without_a_rate_spares_a_transformer(tmp_path, scenes):
    class Rates(Callback):
        def on_batch_begin(self, **kwargs):
            seen.append([group["lr"] for group in learn.opt.param_groups[::2]])
            raise KeyboardInterrupt

    saved(tmp_path / "dino")
    dino = fx.UPerNet(6, f"transformers:{tmp_path / 'dino'}", width=8, pretrained=True)
    data, seen = fx.segmentation_bunch(fx.open_dataset(scenes), bs=4, num_workers=0), []
    for model, groups, options in [
        (dino, dino.layer_groups(), {}),
        (dino, None, {}),
        (dino, None, {"lr": 1e-2}),
        (fx.UPerNet(6, "test_resnet", width=8), None, {}),
    ]:
        learn = Learner(data, model, path=tmp_path, layer_groups=groups)
        with pytest.raises(KeyboardInterrupt):
            fx.fit_and_log(learn, "valid_loss", no_one_cycle=True, callbacks=[Rates()], **options)
    assert seen[0] == pytest.approx([1.2e-4 * 0.81, 1.2e-4 * 0.9, 1.2e-4, 6e-3])
    assert seen[1:] == [pytest.approx([1.2e-4]), [1e-2], [1e-2]]


def test_an_option_that_an_architecture_lacks_is_pointed_out(tmp_path, scenes):
    settings = ["model.architecture=smp:FPN", "model.backbone=resnet10t", "model.pretrained=false"]
    config = fx.load_config(None, [*settings, "model.detail=true", f"data.path={scenes}"])
    with pytest.warns(UserWarning, match="model.detail has no effect on smp:FPN"):
        fx.build_learner(config, tmp_path)
