"""Deep images with many bands, from their files to a prediction."""

import json
import shutil
import warnings

import numpy as np
import pytest
import safetensors.torch
import tifffile
import timm
import torch
from fastai.basic_train import Learner, load_learner
from matplotlib import pyplot as plt
from PIL import Image

import fastai_ext as fx
from fastai_ext.cli import main
from fastai_ext.models.weights import load_model_or_backbone
from tests.imaging.test_tiff import PLACE
from tests.processes import FIXTURES

SMALL = ["model.backbone=test_resnet", "model.pretrained=false", "model.width=8", "device=cpu"]


def write_set(root, bands, convert=lambda counts: counts.astype(np.uint16), **options):
    """Write 12-bit noise with hot pixels. Only the last band shows the object."""
    rng = np.random.default_rng(0)
    for index in range(12):
        split, (top, left) = "train" if index < 10 else "val", rng.integers(0, 7, 2) * 4
        labels = np.zeros((48, 48), np.uint8)
        labels[top : top + 24, left : left + 24] = 1
        counts = rng.integers(500, 900, (48, 48, bands))
        counts[..., -1] += 1500 * labels.astype(int)
        counts[index, :2] = 65535
        for folder in ("images", "masks"):
            (root / folder / split).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(root / f"images/{split}/{index}.tif", convert(counts), **options)
        Image.fromarray(labels).save(root / f"masks/{split}/{index}.png")
    (root / "classes.txt").write_text("ground\nobject\n")
    return root


def with_holes(counts):
    values = (counts - 1000).astype(np.float32)
    values[20:23] = np.nan
    return values


def run(*command):
    return main(list(map(str, command)))


def test_five_bands_train_export_and_predict_from_the_command_line(tmp_path, capsys):
    data = write_set(tmp_path / "data", 5, extratags=PLACE)
    assert run("check", data, "--overlays", tmp_path / "sheet.png") == 0
    assert "5 deep bands" in capsys.readouterr().out
    train = ["train", "--data", data, "--out", tmp_path / "run", "--epochs=10", *SMALL]
    assert run(*train, "data.batch_size=2") == 0
    assert run(*train, "data.batch_size=2") == 0
    assert "is finished" in capsys.readouterr().out
    model = tmp_path / "model.safetensors"
    assert run("export", tmp_path / "run", model) == 0

    Image.new("RGB", (48, 48)).save(photo := tmp_path / "photo.png")
    (scan := tmp_path / "scan.dcm").write_bytes(bytes(200))
    for _ in range(2):  # it may replace its own masks
        assert run("predict", model, data / "images/val", photo, scan, "--out", tmp_path / "o") == 1
    errors = capsys.readouterr().err
    assert "photo.png doesn't fit the model. The image has 3 bands, and the model takes 5" in errors
    assert "scan.dcm is a DICOM file" in errors
    with tifffile.TiffFile(tmp_path / "o/10.tif") as file:
        mask = file.asarray()
        assert file.pages[0].tags[33922].value == PLACE[1][3]
    assert (mask == Image.open(data / "masks/val/10.png")).mean() > 0.9
    np.testing.assert_array_equal(Image.open(tmp_path / "o/10.png"), mask)

    predictor, stored = fx.Predictor.load(model), tifffile.imread(data / "images/val/10.tif")
    np.testing.assert_array_equal(predictor.predict(stored), mask)
    assert predictor.pixel_type == stored.dtype.name == "uint16"
    with pytest.warns(UserWarning, match="outside the levels"):
        predictor.predict(stored.astype(np.float32))


@pytest.mark.parametrize(
    ("bands", "convert", "options"),
    [
        (1, with_holes, {}),
        (2, with_holes, {"cache_mb": 1, "transform": lambda image, mask: (image, mask)}),
        (6, with_holes, {"size": 16}),
        (6, lambda counts: (counts // 10).clip(0, 255).astype(np.uint8), {"cache_mb": 1}),
    ],
)
def test_batches_are_finite_and_have_contrast(tmp_path, bands, convert, options):
    dataset = fx.open_dataset(write_set(tmp_path, bands, convert))
    data = fx.segmentation_bunch(dataset, bs=2, num_workers=0, **options)
    for loader in (data.train_dl, data.valid_dl):
        images, masks = next(iter(loader))
        assert images.shape[1] == (3 if bands == 1 else bands)
        assert images.abs().max() < 3
        last = torch.nn.functional.interpolate(images[:, -1:], masks.shape[-2:])
        assert last[masks == 1].median() - last[masks == 0].median() > 1.5


def test_an_exported_learner_sees_a_file_as_validation_did(tmp_path):
    dataset = fx.open_dataset(write_set(tmp_path, 5, with_holes))
    data = fx.segmentation_bunch(dataset, bs=2, num_workers=0, path=tmp_path)
    data.show_batch(rows=1)
    data.valid_ds.x[0].show()
    plt.close("all")
    learn = Learner(data, torch.nn.Conv2d(5, 2, 1))
    expected = learn.model(next(iter(data.valid_dl))[0])[0].argmax(0)
    learn.export()
    found = load_learner(tmp_path).predict(tmp_path / "images/val/10.tif")[1][0]
    assert torch.equal(found, expected)
    assert len(found.unique()) == 2


def test_dark_16_bit_rgb_is_stretched_under_a_models_own_normalisation(tmp_path):
    dataset = fx.open_dataset(write_set(tmp_path, 3))
    data = fx.segmentation_bunch(dataset, bs=2, preprocessing=fx.Preprocessing())
    assert data.preprocessing.levels[0][0] == pytest.approx(500 / 65535)
    assert fx.segmentation_bunch(dataset, stretch=False).preprocessing.levels is None
    with pytest.warns(UserWarning, match="preprocessing=data.preprocessing"):
        fx.Predictor(torch.nn.Conv2d(3, 2, 1), "ab").predict(tmp_path / "images/val/10.tif")


def test_an_image_with_other_bands_is_named(tmp_path):
    tifffile.imwrite(write_set(tmp_path, 5) / "images/train/3.tif", np.zeros((48, 48, 6), "u2"))
    with pytest.raises(fx.DataError, match="3.tif: has 6 bands, where others have 5"):
        fx.open_dataset(tmp_path)


def test_a_run_from_before_keeps_its_scaling_and_its_three_bands(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "release_1", tmp_path / "stored"))
    expected = json.loads((tmp_path / "stored/expected.json").read_text())["train"][-1][1]
    for path in (tmp_path / "stored/scenes/images").rglob("*.png"):
        deep = np.asarray(Image.open(path)).astype(np.uint16) * 257
        tifffile.imwrite(path, deep[..., [0, 1, 2, 0]], photometric="rgb", extrasamples=[0])
    with warnings.catch_warnings(action="error", category=UserWarning):
        mask = fx.Predictor.load("predictor.safetensors").predict("scenes/images/val/scene_008.png")
    assert (mask == Image.open("masks/scene_008.png")).mean() > 0.99
    learn = fx.build_learner(fx.load_config("finished/config.yaml"), "finished").load("train_3")
    assert learn.data.preprocessing.levels is None
    assert float(learn.validate()[0]) == pytest.approx(expected, rel=5e-3)
    learn.data.one_batch()


def test_rgb_weights_are_spread_over_the_bands(tmp_path):
    weights = timm.create_model("test_resnet", features_only=True).state_dict()
    safetensors.torch.save_file(weights, path := tmp_path / "rgb.safetensors")
    model = fx.UPerNet(2, "test_resnet", width=8, in_channels=6)
    load_model_or_backbone(model, model.backbone.body, path)
    stem = next(iter(weights.values()))
    torch.testing.assert_close(next(model.parameters()), torch.cat([stem, stem], 1) / 2)
