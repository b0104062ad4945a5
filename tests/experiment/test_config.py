import pytest
import timm
import torch

import fastai_ext as fx
from fastai_ext.experiment.config import to_yaml
from tests.processes import ROOT


def load(folder, text, *overrides):
    (folder / "c.yaml").write_text(text, "utf-8")
    return fx.load_config(folder / "c.yaml", overrides)


def test_paths_follow_the_file_and_overrides_win(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    text = "\ufeffdata:\r\n  path: ../d\r\nmodel:\r\noptimizer: {lr: 1e-4}\r\nepochs: 3\r\n"
    config = load(tmp_path, text, "epochs=5", "model.weights=1e3", "augmentation.crop=[8, 9]")
    assert (config.data.path, config.model.weights) == (
        tmp_path.parent / "d",
        tmp_path.parent / "1e3",
    )
    assert (config.optimizer.lr, config.epochs, config.augmentation.crop) == (1e-4, 5, (8, 9))
    assert load(tmp_path, to_yaml(config)) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "epoch is not a key. Did you mean 'epochs'"),
        ("model: {bakbone: x}", "Did you mean 'model.backbone'"),
        ("lr: 1", "Did you mean 'optimizer.lr'"),
        ("callbacks: [{target: a.b, arg: 1}]", "Did you mean 'callbacks.0.args'"),
        ("callbacks: [{args: {}}]", "callbacks.0.target is missing"),
        ("precision: int8", "precision can't be 'int8'. Allowed: 'fp32', 'bf16' or 'fp16'"),
        ("data: {size: big}", "data.size can't be 'big'.*integer.*'auto' or 'native'"),
        ("epochs: 0", "epochs can't be 0. Allowed: greater than 0"),
        ("epochs: yes", "epochs can't be True"),
        ("optimizer: {lr: .nan}", "optimizer.lr can't be nan"),
        ("keep: some", "keep.*powers_of_two"),
        ("epochs: 1\nepochs: 2", "line 2: epochs is given twice"),
        ("data:\n\tsize: 1", "line 2.*spaces"),
        ("- a", "keys and values"),
    ],
)
def test_a_mistake_names_its_key_and_the_remedy(tmp_path, text, message):
    with pytest.raises(fx.ConfigError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize("name", ["camvid", "ade20k", "cityscapes"])
def test_the_shipped_configs_build_their_learners(tmp_path, scenes, name):
    small = [f"data.path={scenes}", "data.batch_size=2", "model.pretrained=false", "device=cpu"]
    config = fx.load_config(ROOT / "examples" / "configs" / f"{name}.yaml", small)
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


def test_a_backbones_own_file_is_loaded_and_not_frozen(tmp_path, scenes):
    saved = timm.create_model("test_resnet").state_dict()
    torch.save(saved, tmp_path / "timm.pth")
    options = [
        f"data.path={scenes}",
        "model.backbone=test_resnet",
        f"model.weights={tmp_path}/timm.pth",
    ]
    with pytest.warns(UserWarning, match="2 unexpected .fc"):
        body = fx.build_learner(fx.load_config(None, options), tmp_path).model.backbone.body
    assert all(torch.equal(it, saved[key]) for key, it in body.state_dict().items())
    assert all(it.requires_grad for it in body.parameters())


@pytest.mark.parametrize(("epochs", "momentum"), [(1, 0.1), (200, 0.05), (5000, 0.02)])
def test_longer_runs_average_more_batch_statistics(tmp_path, scenes, epochs, momentum):
    options = [
        f"data.path={scenes}",
        "model.backbone=test_resnet",
        "model.pretrained=false",
        f"{epochs=}",
    ]
    model = fx.build_learner(fx.load_config(None, options), tmp_path).model
    assert {it.momentum for it in model.modules() if hasattr(it, "momentum")} == {momentum}
