"""What every row of `ARCHITECTURES` must do. A new row is tested without an edit here."""

import copy
import pickle
from functools import cache

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import fastai_ext as fx
from fastai_ext.models.architectures import ARCHITECTURES, build_from_spec
from fastai_ext.models.foreign import Segmenter
from fastai_ext.models.spec import ModelSpec
from tests.loop.test_on_device import NoTransfers, can_fake_a_gpu, on_device

STAGED = {
    "backbone": "resnet10t",
    "backbone_options": {"channels": [16] * 4, "stem_width": 16, "zero_init_last": False},
}
PLAIN = {
    "backbone": "test_vit",
    "backbone_options": {"embed_dim": 16, "depth": 4, "patch_size": 14, "img_size": 42},
}
ROWS = [
    *((name, "staged") for name in ARCHITECTURES),
    ("upernet", "plain detail"),
]
# A row runs the same code on either backbone, so one test of each pairing is enough.
ON_TRANSFORMERS = [(name, "plain") for name in ARCHITECTURES]


def spec_of(row, bands=3):
    name, kind = row
    options = dict(PLAIN if "plain" in kind else STAGED)
    if "width" in ARCHITECTURES[name].keys:
        options["width"] = 8
    if "detail" in kind:
        options["detail"] = True
    return ModelSpec(name, 3, options, bands)


@cache
def pickled(row):
    return pickle.dumps(build_from_spec(spec_of(row)))


@pytest.fixture(params=ROWS, ids=" ".join)
def row(request):
    return request.param


@pytest.fixture
def model(row):
    return pickle.loads(pickled(row))


@pytest.mark.parametrize("row", ROWS + ON_TRANSFORMERS, ids=" ".join)
def test_a_batch_of_one_trains_at_odd_sizes_and_with_other_bands(row):
    model = build_from_spec(spec_of(row, bands=5))
    assert Segmenter(model).preprocessing.bands == 5
    for size in ((37, 67), (5, 20)):
        logits = model(torch.randn(1, 5, *size))
        assert logits.shape == (1, 3, *size)
        assert logits.is_contiguous()
    logits.sum().backward()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert all(weight.grad is not None for weight in trained)  # or torchrun would stop
    assert set(trained) > set(Segmenter(model).backbone.parameters())


def test_coarse_logits_enlarge_to_the_models_output(model):
    images, segmenter = torch.randn(1, 3, 37, 50), Segmenter(model.eval())
    with torch.no_grad():
        coarse, full = segmenter.logits(images, coarse=True), segmenter.logits(images)
    enlarged = torch.nn.functional.interpolate(coarse, (37, 50), mode="bilinear")
    torch.testing.assert_close(enlarged, full)


def test_layer_groups_hold_each_parameter_once_and_the_backbone_first(model):
    segmenter = Segmenter(model)
    groups = [list(map(id, group.parameters())) for group in segmenter.layer_groups()]
    grouped = [weight for group in groups for weight in group]
    assert sorted(grouped) == sorted(map(id, model.parameters()))
    assert set(map(id, segmenter.backbone.parameters())) == set(grouped) - set(groups[-1])


def test_the_classifiers_hold_the_rows_of_each_class(model):
    with torch.no_grad():
        for layer in Segmenter(model).classifiers(3):
            for weight in layer.parameters():
                weight.normal_().unflatten(0, (3, -1))[1] = 0
        logits = model.eval()(torch.randn(1, 3, 20, 20))
    assert [bool(scores.any()) for scores in logits[0]] == [True, False, True]


def test_each_frozen_stage_freezes_more_of_the_backbone(model):
    segmenter, frozen = Segmenter(model), []
    for n in (0, 1, 4):
        segmenter.freeze_stages(n)
        frozen.append({weight for weight in model.parameters() if not weight.requires_grad})
    assert set() == frozen[0] < frozen[1] < frozen[2] == set(segmenter.backbone.parameters())


def test_it_runs_in_bf16_and_survives_copying(model):
    model, images = model.eval(), torch.randn(1, 3, 40, 56)
    with torch.inference_mode():
        exact = model(images).clone()
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(images)
    rough.sum().backward()
    assert rough.dtype == torch.bfloat16
    assert (rough - exact).abs().max() < 0.1 * exact.abs().max()
    assert torch.equal(copy.deepcopy(model)(images), exact)


@pytest.mark.parametrize("device", ["fake cuda", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_stays_on_the_gpu(model, device):
    if device == "cuda":
        logits = model.cuda()(torch.zeros(2, 3, 40, 56, device="cuda"))
        logits.sum().backward()
    elif not can_fake_a_gpu():
        pytest.skip("this torch needs a driver even for fake CUDA tensors")
    else:
        with FakeTensorMode(allow_non_fake_inputs=True), NoTransfers():
            on_device(model, "cuda")
            logits = model(torch.zeros(2, 3, 40, 56, device="cuda"))
    assert (logits.device.type, logits.shape) == ("cuda", (2, 3, 40, 56))


def test_it_compiles_to_one_graph(model):
    torch.compiler.reset()
    model, images = model.eval(), torch.randn(1, 3, 37, 50)
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(images), model(images))


def test_a_predictor_file_holds_the_spec_and_all_else_it_needs(tmp_path, row, model):
    caffe = fx.Preprocessing(mean=(1, 2, 3), gain=255, bgr=True, size=40)
    live = fx.Predictor(model, "abc", preprocessing=caffe, palette=[(1, 2, 3)] * 3)
    loaded = fx.Predictor.load(live.save(tmp_path / "a"), device="cpu")
    stored = Segmenter(loaded.model).spec
    assert stored == Segmenter(model).spec
    assert (stored.architecture, stored.n_classes) == (row[0], 3)
    assert stored.options.items() >= spec_of(row).options.items()
    assert (loaded.classes, loaded.palette) == (["a", "b", "c"], live.palette)
    assert loaded.preprocessing == caffe
    image = torch.rand(3, 50, 70)
    masks = [predictor.predict(image, window=40) for predictor in (loaded, live)]
    np.testing.assert_array_equal(*masks)


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS + ON_TRANSFORMERS, ids=" ".join)
def test_it_exports_to_onnx_for_any_size(tmp_path, model):
    live, image = fx.Predictor(model, "abc"), torch.randint(256, (3, 75, 101), dtype=torch.uint8)
    loaded = fx.Predictor.load(live.export_onnx(tmp_path / "a.onnx"))
    np.testing.assert_allclose(loaded.probabilities(image), live.probabilities(image), atol=1e-4)
