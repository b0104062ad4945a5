"""Backbones from transformers and from timm's hub format, saved here so that none is downloaded."""

import json
import shutil
import sys

import pytest
import timm
import torch

import fastai_ext as fx
from fastai_ext.models.architectures import build_from_spec
from fastai_ext.models.spec import ModelSpec

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
NORMALISATION = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}


def saved(folder, model_type="dinov2", **options):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, image_size=40, **TINY, **options)
    model = transformers.AutoModel.from_config(config).eval()
    for weight in model.parameters():  # biases and scales start equal, and would hide a mix-up
        torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(NORMALISATION))
    return model


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("dinov2", {}),
        ("dinov2_with_registers", {"use_swiglu_ffn": True, "num_register_tokens": 2}),
        ("dinov3_vit", {"intermediate_size": 40, "num_register_tokens": 4}),
        ("dinov3_vit", {"intermediate_size": 40, "use_gated_mlp": True, "hidden_act": "silu"}),
        ("vit", {"intermediate_size": 50}),
    ],
)
@pytest.mark.parametrize("size", [(40, 40), (24, 64)])
def test_the_tokens_are_those_of_transformers(tmp_path, monkeypatch, model_type, options, size):
    theirs, images = saved(tmp_path, model_type, **options), torch.randn(2, 3, *size)
    library = sys.modules["transformers"]
    monkeypatch.setitem(sys.modules, "transformers", None)
    ours = fx.UPerNet(3, f"transformers:{tmp_path}", width=8, pretrained=True).eval()
    monkeypatch.setitem(sys.modules, "transformers", library)
    tokens = ours.backbone._tokens(images)[-1].flatten(2).mT
    resampling = {"interpolate_pos_encoding": True} if model_type == "vit" else {}
    expected = theirs(images, **resampling)[0]
    torch.testing.assert_close(tokens, expected[:, -tokens.shape[1] :], atol=1e-4, rtol=0)
    assert (ours.preprocessing.mean, ours.preprocessing.std) == ((0.1, 0.2, 0.3), (0.4, 0.5, 0.6))


def test_weights_from_before_plain_positions_keep_timms(tmp_path):
    saved(tmp_path)
    model, images = (
        fx.UPerNet(3, f"transformers:{tmp_path}", width=8).eval(),
        torch.randn(1, 3, 24, 64),
    )
    timms = fx.UPerNet(
        3, **{key: model.options[key] for key in ("backbone", "backbone_options", "width")}
    )
    earlier = {key: value for key, value in model.state_dict().items() if "positions" not in key}
    plain = model(images)
    for each in (model, timms.eval()):
        each.load_state_dict(earlier)
    assert torch.equal(model(images), timms(images))
    assert not torch.equal(model(images), plain)


@pytest.mark.slow
def test_plain_positions_and_one_logit_export_to_onnx(tmp_path):
    saved(tmp_path)
    model = fx.UPerNet(1, f"transformers:{tmp_path}", width=8, pretrained=True)
    live, image = fx.Predictor(model, "ab"), torch.randint(256, (3, 75, 101), dtype=torch.uint8)
    loaded = fx.Predictor.load(live.export_onnx(tmp_path / "a.onnx"))
    torch.testing.assert_close(
        loaded.probabilities(image), live.probabilities(image), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("source", ["transformers", "local-dir"])
def test_an_export_needs_nothing_of_the_source(tmp_path, source):
    folder, image = tmp_path / "model", torch.rand(3, 30, 50)
    if source == "transformers":
        saved(folder)
    else:
        timm.models._hub.save_for_hf(timm.create_model("test_vit"), folder)
    model = fx.UPerNet(3, f"{source}:{folder}", width=8, pretrained=True, in_channels=3)
    live = fx.Predictor(model, "abc")
    live.save(tmp_path / "file")
    shutil.rmtree(folder)
    loaded = fx.Predictor.load(tmp_path / "file")
    assert (loaded.predict(image) == live.predict(image)).all()
    assert loaded.model.preprocessing == model.preprocessing


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "segmentation_models_pytorch", None)
    with pytest.raises(fx.InputError, match="smp extra .* pip install segmentation-models-pytorch"):
        build_from_spec(ModelSpec("smp:FPN", 3))


def test_what_cant_be_read_is_named(tmp_path):
    with pytest.raises(fx.CheckpointError, match="nobody/nothing can't be loaded.*Check the name"):
        fx.UPerNet(3, "transformers:nobody/nothing")  # the tests are offline
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(fx.InputError, match="of the type resnet.*name in timm"):
        fx.UPerNet(3, f"transformers:{tmp_path}")
    saved(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.warns(UserWarning, match="no image_mean"):
        fx.UPerNet(3, f"transformers:{tmp_path}", width=8)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_an_option_that_timm_refuses_is_named_in_one_line(backbone):
    options = {"drop_path_rate": "0.1"}
    with pytest.raises(fx.FastaiExtError, match=r"\A.*backbone_options: .*'0\.1'.*\Z"):
        fx.UPerNet(2, backbone=backbone, pretrained=False, backbone_options=options)
