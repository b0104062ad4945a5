import copy

import pytest
import timm
import torch
from fastai.basic_train import Learner
from fastai.torch_core import set_bn_eval
from torch import nn

import fastai_ext as fx
from fastai_ext.callbacks.synced_norms import synchronised_norms
from tests.learners import tiny_learner


def decayed_vectors(learn):
    learn.create_opt(1e-3)
    decayed = {weight for group in learn.opt.param_groups[::2] for weight in group["params"]}
    named = learn.model.named_parameters()
    return [name for name, weight in named if weight in decayed and weight.ndim == 1]


@pytest.mark.parametrize(
    "backbone",
    ["test_efficientnet", "test_efficientnet_gn", "test_efficientnet_ln", "test_efficientnet_evos"],
)
def test_no_kind_of_norm_is_decayed(tmp_path, backbone):
    model = fx.UPerNet(3, backbone, width=8)
    learn = Learner(tiny_learner(tmp_path).data, model, layer_groups=model.layer_groups())
    assert decayed_vectors(learn) == []
    assert learn.opt.n_params == len(list(model.parameters()))


def own_model(n_classes):
    norm = timm.layers.BatchNormAct2d(4)
    return nn.Sequential(nn.Conv2d(3, 4, 1), norm, nn.RMSNorm(8), nn.Conv2d(4, n_classes, 1))


def test_the_norms_of_a_custom_model_are_not_decayed(tmp_path, scenes):
    settings = [f"data.path={scenes}", f"model.custom={{target: {__name__}.own_model}}"]
    assert decayed_vectors(fx.build_learner(fx.load_config(None, settings), tmp_path)) == []


@pytest.mark.parametrize("train_bn", [True, False])
def test_freeze_treats_timms_batch_norms_as_torchs(tmp_path, train_bn):
    model, data = fx.UPerNet(3, "test_efficientnet", width=8), tiny_learner(tmp_path).data
    Learner(data, model, layer_groups=model.layer_groups(), train_bn=train_bn).freeze()
    body = model.backbone.body
    assert (body.conv_stem.weight.requires_grad, body.bn1.weight.requires_grad) == (False, train_bn)


def test_every_batch_norm_is_synchronised_and_keeps_its_activation():
    model, images = fx.UPerNet(3, "test_efficientnet", width=8), torch.randn(2, 3, 64, 64)
    plain = copy.deepcopy(model)
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    with synchronised_norms(model):
        assert all(isinstance(norm, nn.SyncBatchNorm) for norm in norms)
        torch.testing.assert_close(model(images), plain(images))
        set_bn_eval(model.requires_grad_(False))  # what fastai's BnFreeze calls
        assert not any(norm.training for norm in norms)
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))


def test_a_norm_that_cannot_be_synchronised_is_named():
    model = nn.Sequential(timm.layers.EvoNorm2dB0(4), nn.InstanceNorm2d(4), nn.GroupNorm(2, 4))
    with pytest.warns(UserWarning, match=r"pool 0 \(EvoNorm2dB0\), so"), synchronised_norms(model):
        pass
