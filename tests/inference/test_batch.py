import os
import sys

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import fastai_ext as fx
from fastai_ext.inference.batch import predict_files
from fastai_ext.inference.options import PredictOptions
from fastai_ext.inference.outputs import plan_outputs


@pytest.mark.parametrize(("mode", "names"), [("L", ["a"]), ("RGB", ["a_0000", "a_0001", "a_0002"])])
def test_grey_channel_files_are_one_image_and_colour_frames_are_not(tmp_path, mode, names):
    (tmp_path / "in").mkdir()
    for channel in range(3):
        pixels = np.uint8(255 * (np.arange(3) == channel))[None]
        pixels = pixels if mode == "L" else np.dstack([pixels, 0 * pixels, pixels])
        Image.fromarray(pixels).save(tmp_path / "in" / f"a_{channel:04d}.png")
    plan = plan_outputs([tmp_path / "in"], tmp_path / "out", 3)
    assert list(predict_files(fx.Predictor(torch.nn.Identity(), ["r", "g", "b"]), plan)) == []
    assert sorted(path.stem for path in (tmp_path / "out").iterdir()) == names
    if mode == "L":  # the brightest band is the class
        assert np.array(Image.open(tmp_path / "out" / "a.png")).tolist() == [[0, 1, 2]]


def channel_files(folder, *names):
    folder.mkdir()
    for name in names:
        Image.new("L", (2, 1), 99).save(folder / f"{name}.png")
    return folder


def faults_of(sources, out, **options):
    plan = plan_outputs(sources, out, 3, **options)
    faults = predict_files(fx.Predictor(torch.nn.Identity(), "rgb"), plan)
    return {os.path.basename(fault.file): fault.finding for fault in faults}


def test_one_channels_file_is_never_a_whole_image(tmp_path):
    images = channel_files(tmp_path / "in", "a_0000", "a_0001", "a_0002", "b_0000", "b_0002")
    for name, sources in {"folder": [images], "files": sorted(images.iterdir())}.items():
        faults = faults_of(sources, tmp_path / name)
        assert faults.keys() == {"b_0001.png"}
        assert "is missing" in faults["b_0001.png"]
        assert os.listdir(tmp_path / name) == ["a.png"]

    others = channel_files(tmp_path / "others", "t1", *(f"c_000{number}" for number in range(4)))
    Image.new("RGB", (2, 1), "red").save(others / "joined.png")
    faults = faults_of([others, images / "a_0001.png"], tmp_path / "known", channel_files=True)
    assert faults.keys() == {"t1.png", "c_0000.png"}
    assert sorted(os.listdir(tmp_path / "known")) == ["a.png", "joined.png"]


def test_grey_frames_are_not_channels(tmp_path):
    frames = channel_files(tmp_path / "in", *(f"film_000{number}" for number in range(4)))
    assert not faults_of([frames], tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(frames))


def predict(tmp_path, names, predictor=None, overlays=False, batch_size=None, **options):
    """Predict red images of these names and sizes, and return the faults by the images' names."""
    (tmp_path / "in").mkdir(exist_ok=True)
    for name, size in names.items():
        Image.new("RGB", size, "red").save(tmp_path / "in" / name, "PNG")
    plan = plan_outputs([tmp_path / "in"], tmp_path / "out", 3, overlays=overlays)
    predictor = predictor or fx.Predictor(torch.nn.Identity(), ["r", "g", "b"])
    faults = predict_files(predictor, plan, PredictOptions(**options), batch_size=batch_size)
    return {os.path.basename(fault.file): fault.finding for fault in faults}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_no_size_or_name_stops_the_other_images(tmp_path):
    longest, latin = "n" * 251, os.fsdecode(b"caf\xe9")
    names = dict.fromkeys(["a.jpg", "a.png", f"{latin}.png", f"{longest}.png", "z.png"], (4, 4))
    names |= {"thin.png": (1200, 1), "folder.jpg": (4, 4)}
    (tmp_path / "out" / "folder.png").mkdir(parents=True)
    (tmp_path / "out" / ".z.png.123.partial").touch()
    for _ in range(2):
        faults = predict(tmp_path, names, overlays=True, size=256)
        names = {}
        assert faults.keys() == {"a.png", f"{longest}.png", "thin.png", "folder.jpg"}
        assert "a.jpg would both be written" in faults["a.png"]
        assert "enlarged to 307200x256" in faults["thin.png"]
    expected = {stem + end for stem in ("a", latin, "z") for end in (".png", ".overlay.jpg")}
    assert set(os.listdir(tmp_path / "out")) == {*expected, f"{longest}.png", "folder.png"}


def test_a_size_that_the_model_or_jpeg_refuses_stops_nothing(tmp_path):
    predictor = fx.Predictor(torch.nn.Conv2d(3, 2, 3), ["a", "b"])
    faults = predict(tmp_path, {"a.png": (1, 1), "b.png": (66_000, 3)}, predictor, overlays=True)
    assert faults.keys() == {"a.png"}
    assert sorted(os.listdir(tmp_path / "out")) == ["b.overlay.jpg", "b.png"]


def test_a_prediction_that_the_user_corrected_is_not_overwritten(tmp_path):
    predict(tmp_path, {"a.png": (4, 4)})
    mask, comment = Image.open(path := tmp_path / "out" / "a.png"), PngImagePlugin.PngInfo()
    comment.add_text("Comment", mask.info["Comment"])  # as GIMP keeps it
    mask.putpixel((0, 0), 2)
    mask.save(path, pnginfo=comment)
    with pytest.raises(fx.InputError, match=r"a\.png is there already, and was edited"):
        predict(tmp_path, {})


def test_a_mask_that_names_no_image_is_not_overwritten(tmp_path):
    predict(tmp_path, {"a.png": (4, 4)})
    mask, comment = Image.open(path := tmp_path / "out" / "a.png"), PngImagePlugin.PngInfo()
    comment.add_text("Comment", mask.info["Comment"].split(", image")[0])  # as 0.2.0 wrote it
    mask.load()
    mask.save(path, pnginfo=comment)
    with pytest.raises(fx.InputError, match="doesn't say which image"):
        predict(tmp_path, {})


def test_a_file_that_comes_after_the_plan_is_not_overwritten(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.jpg")
    plan = plan_outputs([tmp_path / "a.jpg"], tmp_path, 3)
    (tmp_path / "a.png").write_text("mine")
    assert len(list(predict_files(fx.Predictor(torch.nn.Identity(), ["r", "g", "b"]), plan))) == 1
    assert (tmp_path / "a.png").read_text() == "mine"


@pytest.mark.parametrize("size", [None, 12])
def test_batches_give_each_image_its_own_mask_and_spare_a_damaged_one(tmp_path, size):
    model, seen = torch.nn.Conv2d(3, 3, 3, stride=2), []
    predictor = fx.Predictor(model, list("abc"), preprocessing=fx.Preprocessing(size=size))
    (tmp_path / "in").mkdir()
    expected = {}
    for name, width in zip("abcdef", (20, 20, 20, 31, 31, 20), strict=True):
        pixels = np.random.randint(256, size=(17, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / "in" / f"{name}.png")
        expected[f"{name}.png"] = predictor.predict(pixels)
    (tmp_path / "in" / "e2.png").write_bytes((tmp_path / "in" / "e.png").read_bytes()[:100])
    model.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    assert predict(tmp_path, {}, predictor, batch_size=2).keys() == {"e2.png"}
    assert seen == [2, 1, 2, 1]
    found = {path.name: np.array(Image.open(path)) for path in (tmp_path / "out").iterdir()}
    np.testing.assert_equal(found, expected)


def test_a_subclass_predicts_in_its_own_way(tmp_path):
    class Shifted(fx.Predictor):
        def predict(self, image):
            return super().predict(image) + 1

    names = dict.fromkeys(["a.png", "b.png"], (2, 1))
    assert not predict(tmp_path, names, Shifted(torch.nn.Identity(), "rgb"), batch_size=2)
    assert np.array(Image.open(tmp_path / "out" / "b.png")).tolist() == [[1, 1]]
