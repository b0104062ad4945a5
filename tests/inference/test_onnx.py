"""ONNX files, run by onnxruntime alone and compared with the predictor."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import fastai_ext as fx
from fastai_ext.imaging.card import Decision, VerdictRule
from tests.processes import ROOT
from tests.test_docs import blocks


def predictor_of(classes="abc", threshold=None, **steps):
    bands = len(steps.get("levels") or "rgb")
    preprocessing = replace(fx.Preprocessing().for_bands(bands), **steps)
    model = nn.Sequential(nn.Conv2d(bands, len(classes), 3, stride=2, padding=1))
    return fx.Predictor(model, classes, preprocessing=preprocessing, threshold=threshold)


def noise(*shape, high=256, dtype=np.uint8):
    return np.random.default_rng(0).integers(high, size=shape).astype(dtype)


def assert_agrees(predictor, path, images, atol=1e-4):
    session = onnxruntime.InferenceSession(path)
    labels, probabilities = session.run(["labels", "probabilities"], {"image": images})
    assert (labels.shape, labels.dtype) == (images.shape[:3], np.uint8)
    assert (labels == [predictor.predict(image) for image in images]).mean() > 0.99
    expected = np.stack([predictor.probabilities(image) for image in images])
    np.testing.assert_allclose(probabilities, expected, atol=atol)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    predictor = predictor_of(["sky", "=é", "road"], size=24, bgr=True, gain=2.0)
    return predictor, predictor.save(tmp_path_factory.mktemp("onnx") / "model.ONNX")


@pytest.mark.parametrize("shape", [(1, 24, 31), (3, 11, 7), (2, 35, 60), (1, 120, 167)])
def test_the_resizes_are_inside(exported, shape):
    assert_agrees(*exported, noise(*shape, 3), atol=0.01)  # OpenCV rounds in fixed point


def test_the_file_is_standard_and_describes_itself(exported):
    predictor, path = exported
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["classes"] == predictor.classes
    assert metadata["palette"] == list(map(list, predictor.palette))
    assert b"site-packages" not in path.read_bytes()


def test_an_average_of_overlapping_classes_has_its_layers_and_its_verdict(tmp_path):
    members = [predictor_of(), predictor_of(window=16, mean=(0.2, 0.3, 0.4))]
    for member in members:
        member.card = replace(member.card, overlapping=True)
    members[0].model[0].bias.data[0] = -30  # where a coarse sigmoid fails the export's own check
    predictor, images = fx.Predictor.average(members), noise(2, 24, 31, 3)
    images[1] //= 9
    highest = [predictor.probabilities(image).max() for image in images]
    rule = VerdictRule(float(np.mean(highest)), 0.05)
    predictor.card = replace(predictor.card, decision=Decision((0.2, 0.5, 0.6)), verdict=rule)
    path = predictor.save(tmp_path / "a.onnx")
    onnx.checker.check_model(path, full_check=True)
    labels, probabilities, reject = onnxruntime.InferenceSession(path).run(None, {"image": images})
    expected = [np.mean([it.probabilities(image) for it in members], 0) for image in images]
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    np.testing.assert_array_equal(labels, probabilities >= np.float32([[[0.2]], [[0.5]], [[0.6]]]))
    loaded = fx.Predictor.load(path)
    assert (
        [*reject] == [loaded.verdict(it).reject for it in images] == [*(highest > np.mean(highest))]
    )


def test_the_manuals_five_lines_run(exported, tmp_path, monkeypatch):
    (predictor, path), [image], names = exported, noise(1, 24, 30, 3), {}
    monkeypatch.chdir(tmp_path)
    shutil.copy(path, "model.onnx")
    Image.fromarray(image).save("photo.png")
    exec(*blocks(ROOT / "docs" / "guides" / "shipping.md", "py"), names)
    np.testing.assert_array_equal(names["labels"][0], predictor.predict(image))


def test_windows_and_a_threshold_are_inside(tmp_path):
    predictor = predictor_of(["crack", "background"], threshold=0.4, window=16)
    path = predictor.export_onnx(tmp_path / "a.onnx")
    for shape in ((1, 9, 16), (2, 29, 53), (1, 40, 17)):
        assert_agrees(predictor, path, noise(*shape, 3))
    assert fx.Predictor.load(path).threshold == 0.4


def test_deep_bands_come_as_they_are_stored(tmp_path):
    predictor = predictor_of(levels=[(0.001, 0.05)] * 5, size=20)
    path = predictor.export_onnx(tmp_path / "a.onnx", dtype="uint16")
    assert_agrees(predictor, path, noise(2, 50, 67, 5, high=4000, dtype=np.uint16))
    with pytest.warns(UserWarning, match="takes float32"):
        predictor.export_onnx(path)
    images = noise(1, 30, 31, 5, high=4000, dtype=np.float32) / 65535
    images[0, 3:6] = np.nan
    assert_agrees(predictor, path, images)


@pytest.mark.parametrize(
    ("stored", "levels", "dtype", "reason"),
    [
        ("float32", (100, 3000), "uint16", "can't hold the range"),
        ("float32", (0, 0.001), "uint16", "is too coarse"),
        ("uint16", (0.1, 0.9), "int16", "can't hold the range"),
        ("int16", (-0.01, 0.01), "uint16", "can't hold the range"),
        ("uint16", (0, 0.06), "uint8", "is too coarse"),
    ],
)
def test_a_dtype_that_loses_the_models_levels_is_refused(tmp_path, stored, levels, dtype, reason):
    predictor = predictor_of(levels=[levels] * 3)
    predictor.pixel_type = stored
    with pytest.raises(fx.InputError, match=f"{dtype} {reason}"):
        predictor.export_onnx(tmp_path / "a.onnx", dtype=dtype)


def test_a_dtype_on_another_scale_predicts_on_the_scale_that_is_told(tmp_path):
    predictor = predictor_of(levels=[(0.001, 0.05)] * 3)
    predictor.pixel_type, images = "uint16", noise(1, 9, 12, 3, high=4000, dtype=np.uint16)
    with pytest.warns(UserWarning, match="65535 becomes 1"):
        path = predictor.export_onnx(tmp_path / "a.onnx", dtype="float32")
    [labels] = onnxruntime.InferenceSession(path).run(
        ["labels"], {"image": images / np.float32(65535)}
    )
    np.testing.assert_array_equal(labels[0], predictor.predict(images[0]))


def test_a_loaded_file_predicts_and_refuses_what_it_cannot_do(exported, tmp_path):
    predictor, path = exported
    loaded, [image] = fx.Predictor.load(path), noise(1, 24, 40, 3)
    assert (loaded.classes, loaded.preprocessing) == (predictor.classes, predictor.preprocessing)
    np.testing.assert_array_equal(loaded.predict(image), predictor.predict(image))
    with pytest.raises(fx.InputError, match="Leave out flip and window"):
        loaded.predict(image, flip=True, window=8)
    with pytest.raises(fx.InputError, match="can't be exported again"):
        loaded.save(tmp_path / "a.safetensors")


def test_a_damaged_or_foreign_file_is_named(exported, tmp_path):
    (cut := tmp_path / "cut.onnx").write_bytes(exported[1].read_bytes()[:700])
    foreign = onnx.load(exported[1])
    del foreign.metadata_props[:]
    onnx.save(foreign, tmp_path / "foreign.onnx")
    for path in (cut, tmp_path / "foreign.onnx"):
        with pytest.raises(fx.CheckpointError, match=f"{path.name} is damaged, or is not"):
            fx.Predictor.load(path)


class Branching(nn.Conv2d):
    def forward(self, images):
        return super().forward(images if images.mean() > 0 else -images)


class BySize(nn.Conv2d):
    def forward(self, images):
        return super().forward(images if images.shape[-1] > 300 else -images)


@pytest.mark.parametrize(
    ("kind", "reason"), [(Branching, "can't be exported to ONNX"), (BySize, "wasn't kept")]
)
def test_a_model_that_is_traced_wrongly_replaces_no_file(tmp_path, kind, reason):
    (path := tmp_path / "a.onnx").write_bytes(b"earlier")
    with pytest.raises(fx.CheckpointError, match=reason):
        fx.Predictor(kind(3, 3, 1), "abc").export_onnx(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_swin_is_refused_at_once(tmp_path):
    options = {"embed_dim": 24, "depths": (1, 1, 1, 1)}
    model = fx.UPerNet(3, "swin_tiny_patch4_window7_224", width=8, backbone_options=options)
    with pytest.raises(fx.CheckpointError, match="shifted windows"):
        fx.Predictor(model, "abc").export_onnx(tmp_path / "a.onnx")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(fx.InputError, match=r"\[onnx\]"):
        predictor_of().export_onnx(tmp_path / "a.onnx")
