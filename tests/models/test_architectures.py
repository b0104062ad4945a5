"""What every row of `ARCHITECTURES` must do. A new row is tested without an edit here."""

import copy
import pickle

import numpy as np
import pytest
import torch

import fastai_ext as fx
from fastai_ext.models.architectures import ARCHITECTURES, build_from_spec
from fastai_ext.models.foreign import as_segmenter
from fastai_ext.models.spec import ModelSpec


@pytest.fixture(params=ARCHITECTURES)
def spec(request):
    return ModelSpec(request.param, 3, {"backbone": "test_resnet", "width": 8})


@pytest.fixture
def model(spec):
    return build_from_spec(spec)


@pytest.mark.parametrize("size", [(75, 101), (5, 20)])
def test_a_batch_of_one_trains_at_an_odd_size(model, size):
    logits = model(torch.randn(1, 3, *size))
    assert logits.shape == (1, 3, *size)
    assert logits.is_contiguous()
    logits.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_coarse_logits_enlarge_to_the_models_output(model):
    images, segmenter = torch.randn(2, 3, 37, 50), as_segmenter(model.eval())
    coarse = segmenter.logits(images, coarse=True)
    enlarged = torch.nn.functional.interpolate(coarse, (37, 50), mode="bilinear")
    torch.testing.assert_close(enlarged, model(images))
    assert torch.equal(segmenter.logits(images), model(images))


def test_layer_groups_hold_each_parameter_once_and_the_backbone_first(model):
    segmenter = as_segmenter(model)
    groups = [list(map(id, group.parameters())) for group in segmenter.layer_groups()]
    grouped = [weight for group in groups for weight in group]
    assert sorted(grouped) == sorted(map(id, model.parameters()))
    assert set(map(id, segmenter.backbone.parameters())) == set(grouped) - set(groups[-1])


def test_each_frozen_stage_freezes_more_of_the_backbone(model):
    segmenter, frozen = as_segmenter(model), []
    for n in (0, 1, 4):
        segmenter.freeze_stages(n)
        frozen.append({weight for weight in model.parameters() if not weight.requires_grad})
    assert set() == frozen[0] < frozen[1] < frozen[2] == set(segmenter.backbone.parameters())


def test_it_runs_under_autocast_and_survives_copying(model):
    model, images = model.eval(), torch.randn(1, 3, 64, 80)
    with torch.inference_mode():
        exact = model(images)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(images)
    rough.sum().backward()
    torch.testing.assert_close(rough.float(), exact.clone(), atol=0.05, rtol=0)
    assert torch.equal(pickle.loads(pickle.dumps(model))(images), copy.deepcopy(model)(images))


def test_a_predictor_file_holds_the_spec_and_all_else_it_needs(tmp_path, spec, model):
    caffe = fx.Preprocessing(mean=(1, 2, 3), gain=255, bgr=True, size=40)
    live = fx.Predictor(model, "abc", preprocessing=caffe, palette=[(1, 2, 3)] * 3)
    loaded = fx.Predictor.load(live.save(tmp_path / "a"), device="cpu")
    stored = as_segmenter(loaded.model).spec
    assert stored == as_segmenter(model).spec
    assert (stored.architecture, stored.n_classes) == (spec.architecture, 3)
    assert stored.options.items() >= spec.options.items()
    assert (loaded.classes, loaded.palette) == (["a", "b", "c"], live.palette)
    assert loaded.preprocessing == caffe
    image = torch.rand(3, 50, 70)
    np.testing.assert_array_equal(loaded.predict(image), live.predict(image))
