from types import SimpleNamespace
from unittest import mock

import pytest
import timm
import torch

import fastai_ext as fx
from tests.config.test_load import load
from tests.processes import ROOT


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/configs/*.yaml")), ids=lambda path: path.stem
)
def test_the_shipped_configs_build_their_learners(tmp_path, scenes, path):
    small = [f"data.path={scenes}", "data.batch_size=2", "model.pretrained=false", "device=cpu"]
    if "transformers:" in path.read_text():  # that backbone's config is on the hub
        small.append("model.backbone=test_vit")
    config = fx.load_config(path, small)
    assert (
        fx.build_learner(config, tmp_path).data.one_batch()[0].shape[2:] == config.augmentation.crop
    )


OWN_CODE = """
import torch
from fastai.callback import Callback
import fastai_ext as fx

def model(n_classes, kernel):
    return torch.nn.Conv2d(3, n_classes, kernel, padding="same")

def data(count):
    pairs = [(torch.zeros(3, 8, 8, dtype=torch.uint8), torch.ones(8, 8).long())] * count
    return fx.SegmentationData({"train": pairs, "val": pairs}, ["a", "b"])

class Counter(Callback):
    def __init__(self, step):
        self.step, self.total = step, 0

    def on_step_end(self, **kwargs):
        self.total += self.step
"""
OWN_CONFIG = """
data: {custom: {target: "my_code.py:data", args: {count: 8}}}
model: {custom: {target: my_code.model, args: {kernel: 5}}}
loss: {custom: {target: "fastai_ext:DiceLoss"}}
callbacks: [{target: "my_code:Counter", args: {step: 1e1}}]
optimizer: {name: sgd, clip: 1}
schedule: {name: polynomial}
epochs: 2
"""


def test_a_config_names_the_users_own_code_and_gives_a_learner(tmp_path):
    (tmp_path / "my_code.py").write_text(OWN_CODE)
    config = load(tmp_path, OWN_CONFIG)
    learn = fx.build_learner(config, tmp_path)
    result = fx.fit_and_log(learn, **fx.fit_options(config, learn))
    assert (learn.model.weight.shape, type(learn.loss_func.func)) == ((2, 3, 5, 5), fx.DiceLoss)
    assert learn.callbacks[-1].total == 40
    assert "grad_norm" in result.history[1]

    for wrong, message in [("target=gone:x", "can't import 'gone:x'"), ("args={}", "'kernel'")]:
        with pytest.raises(fx.ConfigError, match=f"model.custom: .*{message}"):
            fx.build_learner(load(tmp_path, OWN_CONFIG, f"model.custom.{wrong}"), tmp_path)


def test_a_backbones_own_file_is_read_once_and_not_frozen(tmp_path, scenes):
    saved = timm.create_model("test_resnet").state_dict()
    torch.save(saved, tmp_path / "timm.pth")
    options = [
        f"data.path={scenes}",
        "model.backbone=test_resnet",
        f"model.weights={tmp_path}/timm.pth",
    ]
    with (
        pytest.warns(UserWarning, match="timm.pth .* 2 unexpected .fc"),
        mock.patch("torch.load", wraps=torch.load) as read,
    ):
        body = fx.build_learner(fx.load_config(None, options), tmp_path).model.backbone.body
    assert read.call_count == 1
    assert all(torch.equal(value, saved[key]) for key, value in body.state_dict().items())
    assert all(weight.requires_grad for weight in body.parameters())


@pytest.mark.parametrize(("epochs", "momentum"), [(1, 0.1), (200, 0.05), (5000, 0.02)])
def test_longer_runs_average_more_batch_statistics(tmp_path, scenes, epochs, momentum):
    options = [
        f"data.path={scenes}",
        "model.backbone=test_resnet",
        "model.pretrained=false",
        f"{epochs=}",
        "data.min_batches=0",
    ]
    model = fx.build_learner(fx.load_config(None, options), tmp_path).model
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    assert {norm.momentum for norm in norms} == {momentum}


class Described(torch.nn.Conv2d):
    """A custom model with every optional member."""

    preprocessing = fx.Preprocessing(mean=(0, 0, 0), std=(1, 1, 1), gain=-1)

    def __init__(self, n_classes):
        super().__init__(3, n_classes, 1)
        self.frozen, self.own = [], [torch.nn.Sequential(), torch.nn.Sequential(self)]
        self.backbone = SimpleNamespace(freeze_stages=self.frozen.append)

    def layer_groups(self):
        return self.own

    def forward(self, images):
        return {"out": super().forward(images)}


def test_a_custom_model_stays_itself_and_its_own_members_are_used(tmp_path, scenes):
    settings = [f"data.path={scenes}", f"model.custom={{target: {__name__}.Described}}"]
    learn = fx.build_learner(fx.load_config(None, [*settings, "model.frozen_stages=2"]), tmp_path)
    model, (images, _) = learn.model, next(iter(learn.data.valid_dl))
    assert (type(model), list(model.state_dict())) == (Described, ["weight", "bias"])
    assert (model.frozen, learn.layer_groups) == ([2], model.own)
    assert -1.001 < images.min() < images.max() <= 0
    assert model(images).shape[1] == learn.data.c
