import pytest
import torch
from fastai.torch_core import flatten_model
from torch import nn

import fastai_ext as fx
from fastai_ext.models.foreign import Segmenter


class InDict(nn.Conv2d):
    def __init__(self, key):
        super().__init__(3, 2, 1)
        self.key = key

    def forward(self, images):
        return {"aux": None, self.key: super().forward(images)}


class Subclass(fx.UPerNet):
    def forward(self, images):
        return -super().forward(images)


@pytest.mark.parametrize("key", ["object", "out", "logits"])
def test_logits_are_taken_from_a_dict(key):
    model, images = InDict(key), torch.randn(1, 3, 4, 4)
    assert torch.equal(Segmenter(model).logits(images), model(images)[key])


def test_what_a_model_lacks_is_named():
    segmenter = Segmenter(InDict("scores"))
    with pytest.raises(fx.InputError, match="returned a dict.*'out'"):
        segmenter.logits(torch.randn(1, 3, 4, 4))
    with pytest.raises(fx.ConfigError, match="frozen_stages.*Freeze your InDict"):
        segmenter.freeze_stages(1)


def test_the_default_layer_group_has_fastais_order():
    inner = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    model = nn.Sequential(inner, nn.Conv2d(4, 2, 1))
    inner.gain, inner.shift = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    model.gain, model.tied = nn.Parameter(torch.ones(1)), model[1].weight
    [group] = Segmenter(model).layer_groups()
    found, expected = (
        [list(map(id, layer.parameters())) for layer in layers]
        for layers in (group, flatten_model(model))
    )
    assert found == expected


def test_a_subclass_runs_its_own_forward_and_is_loaded_into_an_instance(tmp_path):
    model, images = Subclass(2, "test_resnet", width=8).eval(), torch.randn(1, 3, 32, 32)
    assert torch.equal(Segmenter(model).logits(images, coarse=True), model(images))
    path = fx.Predictor(model, "ab").save(tmp_path / "a")
    with pytest.raises(fx.CheckpointError, match="holds a Subclass"):
        fx.Predictor.load(path)


def test_a_hook_on_our_model_is_run_and_keeps_the_spec():
    model, images = fx.UPerNet(2, "test_resnet", width=8).eval(), torch.randn(1, 3, 32, 32)
    spec, plain = Segmenter(model).spec, model(images)
    model.register_forward_hook(lambda module, inputs, output: -output)
    assert torch.equal(Segmenter(model).logits(images, coarse=True), -plain)
    assert Segmenter(model).spec == spec
