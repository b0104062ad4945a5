import pytest
import torch
import torch.nn.functional as F
from fastai.basic_train import Learner
from hypothesis import given
from hypothesis import strategies as st

import fastai_ext as fx
from fastai_ext.models.decoder import Fusion
from tests.learners import tiny_learner


def assert_same_outputs_and_gradients(one, other, inputs):
    direction = torch.randn_like(one)
    torch.testing.assert_close(one, other, rtol=0, atol=1e-10)
    gradients = [torch.autograd.grad((out * direction).mean(), inputs) for out in (one, other)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)


@pytest.mark.parametrize("size", [(64, 64), (97, 211)])
def test_the_factored_network_is_the_plain_one(size):
    model, x = fx.UPerNet(4, "resnet10t", width=8).double(), torch.randn(2, 3, *size).double()
    factored = model(x)
    model.decoder.fusion.factored = False
    assert_same_outputs_and_gradients(factored, model(x), list(model.parameters()))


@given(st.integers(2, 150), st.integers(1, 150))
def test_the_fusion_is_a_convolution_of_resized_maps_at_any_size(height, width):
    fusion = Fusion(2, 4).double().eval()
    sizes = [(-(-height // stride), -(-width // stride)) for stride in (1, 2, 4, 8)]
    levels = [torch.randn(1, 2, *size, dtype=torch.double, requires_grad=True) for size in sizes]
    stacked = torch.cat(
        [F.interpolate(level, (height, width), mode="bilinear") for level in levels], 1
    )
    expected = fusion.norm(F.conv2d(stacked, fusion.conv.weight, padding=1)).relu()
    assert_same_outputs_and_gradients(fusion(levels), expected, [*levels, fusion.conv.weight])


@pytest.mark.parametrize(
    "backbone",
    ["convnext_atto", "mobilenetv3_small_050", "swin_tiny_patch4_window7_224"],
)
def test_any_backbone_trains_at_batch_size_one_on_any_size(backbone):
    model = fx.UPerNet(3, backbone, width=8)
    for size in ((75, 101), (5, 20)):
        logits = model(torch.randn(1, 3, *size))
        assert logits.shape == (1, 3, *size)
        assert logits.is_contiguous()
    logits.sum().backward()
    grouped = [id(weight) for group in model.layer_groups() for weight in group.parameters()]
    assert sorted(grouped) == sorted(map(id, model.parameters()))
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_freezing(tmp_path):
    model = fx.UPerNet(3, "test_resnet", width=8)
    model.backbone.freeze_stages(1)
    frozen = {
        name.split(".")[2] for name, weight in model.named_parameters() if not weight.requires_grad
    }
    assert frozen == {"conv1", "bn1", "layer1"}
    data = tiny_learner(tmp_path).data
    Learner(data, model, layer_groups=model.layer_groups(), train_bn=False).freeze()
    trainable = {
        name.split(".")[0] for name, weight in model.named_parameters() if weight.requires_grad
    }
    assert trainable == {"decoder", "classifier"}


def test_mistakes_are_named():
    with pytest.raises(fx.InputError, match="Did you mean 'resnet18'"):
        fx.UPerNet(3, "resnet-18")
    with pytest.raises(fx.InputError, match="strides|features_only"):
        fx.UPerNet(3, "convmixer_768_32")
    with pytest.raises(fx.CheckpointError, match="can't be downloaded.*pretrained=False"):
        fx.UPerNet(3, "resnet10t", pretrained=True)  # the tests are offline


def test_a_backbone_that_needs_multiples_of_32_takes_any_size():
    model = fx.UPerNet(3, "hrnet_w18_small", width=8)
    assert model(torch.randn(1, 3, 70, 90)).shape == (1, 3, 70, 90)


def test_the_detail_path_starts_as_nothing_and_learns_lines_that_stride_4_cant_hold():
    images = (torch.rand(4, 1, 1, 32) < 0.3).float().expand(4, 3, 32, 32)
    plain, model = (fx.UPerNet(2, "test_resnet", width=8, detail=on) for on in (False, True))
    model.load_state_dict(plain.state_dict(), strict=False)
    assert torch.equal(model.eval()(images), plain.eval()(images))
    optimizer = torch.optim.Adam(model.train().detail.parameters(), 3e-2)
    for _ in range(15):
        optimizer.zero_grad()
        F.cross_entropy(model(images), images[:, 0].long()).backward()
        optimizer.step()
    unseen = (torch.rand(4, 1, 1, 32) < 0.3).float().expand(4, 3, 32, 32)
    assert torch.equal(model(unseen).argmax(1), unseen[:, 0].long())
