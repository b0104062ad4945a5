import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision.transforms.functional import normalize

import fastai_ext as fx
from fastai_ext.imaging import row_chunks
from fastai_ext.inference.scorer import blended_strips

CLASSES = ["a", "b", "c", "d"]


def noise(height, width):
    return torch.randint(256, (3, height, width), dtype=torch.uint8)


def smooth_noise(height, width):
    return F.interpolate(torch.rand(1, 3, 5, 5), (height, width), mode="bilinear")[0]


@torch.no_grad()
def logits(model, image, seen_at=None, returned_at=None):
    image = image / 255 if image.dtype == torch.uint8 else image
    x = normalize(image, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))[None]
    x = model(F.interpolate(x, seen_at or x.shape[2:], mode="bilinear"))
    return F.interpolate(x, returned_at or image.shape[1:], mode="bilinear")[0]


def assert_best_of(mask, scores):
    chosen = scores.gather(0, torch.from_numpy(mask).long()[None])[0]
    torch.testing.assert_close(chosen, scores.amax(0), atol=1e-4, rtol=0)  # rounding breaks ties


def test_every_form_of_an_image_gives_its_mask_and_leaves_the_model_training(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4))
    predictor, image = fx.Predictor(model, CLASSES), noise(21, 34)
    array = image.permute(1, 2, 0).numpy()
    Image.fromarray(array).save(path := tmp_path / "a.png")
    masks = [
        predictor.predict(form) for form in (image, image / 255, array, path, Image.open(path))
    ]
    assert model[1].training
    for mask in masks:
        assert_best_of(mask, logits(model.eval(), image))


@pytest.mark.parametrize("size", [24, 60])
def test_the_mask_has_the_images_own_size(monkeypatch, size):
    monkeypatch.setattr(row_chunks, "SCORES_AT_ONCE", 1000)  # a few rows, as in a huge image
    model, image = nn.Conv2d(3, 4, 3, padding=1), smooth_noise(40, 60)
    mask = fx.Predictor(model, CLASSES, preprocessing=fx.Preprocessing(size=size)).predict(image)
    assert_best_of(mask, logits(model, image, (size, size * 3 // 2)))


def test_flips_and_scales_average_probabilities():
    model, image = nn.Conv2d(3, 4, 5, padding=2), smooth_noise(20, 30)
    views = [logits(model, image, size) for size in ((20, 30), (30, 45))]
    views += [logits(model, image.flip(2), size).flip(2) for size in ((20, 30), (30, 45))]
    mask = fx.Predictor(model, CLASSES).predict(image, flip=True, scales=[1, 1.5])
    assert_best_of(mask, sum(view.softmax(0) for view in views))


@pytest.mark.parametrize(("window", "overlap"), [(16, 0.25), (16, 0), (7, 0.9), (40, 0.5), (99, 0)])
@pytest.mark.parametrize("size", [None, 24])
def test_windows_of_a_pixelwise_model_give_the_whole_images_mask(window, overlap, size):
    model, image, lengths = nn.Conv2d(3, 4, 1), smooth_noise(36, 54), []
    expected = logits(model, image, size and (24, 36))
    model.register_forward_hook(lambda module, inputs, output: lengths.extend(output.shape[2:]))
    predictor = fx.Predictor(model, CLASSES, preprocessing=fx.Preprocessing(size=size))
    assert_best_of(predictor.predict(image, window=window, overlap=overlap), expected)
    assert max(lengths) <= window


def test_windows_in_batches_as_on_a_gpu_give_the_same_scores(monkeypatch):
    predictor, image = fx.Predictor(nn.Conv2d(3, 3, 3, padding=1), "abc"), torch.rand(3, 20, 33)
    expected = predictor.probabilities(image, window=8, flip=True)
    monkeypatch.setattr(type(predictor.scorer), "_windows_at_once", lambda *_: 4)
    np.testing.assert_allclose(
        predictor.probabilities(image, window=8, flip=True), expected, atol=1e-6
    )


def test_overlapping_windows_fade_into_each_other():
    def score(rows, spans):
        return torch.full((1, 1, 1, 8), float(spans[0].start > 0))

    row = next(blended_strips(score, (1, 12), window=8, overlap=0.5))
    assert row.flatten().tolist() == pytest.approx([0] * 4 + [0.2, 0.4, 0.6, 0.8] + [1] * 4)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros((4, 4), np.uint8), {}, "H,W,3"),
        (torch.full((3, 4, 4), 200.0), {}, "floats in 0-1"),
        (torch.zeros(3, 4, 4), {"overlap": 1}, "overlap=1"),
        (torch.zeros(3, 4, 4), {}, "one class for each"),
    ],
)
def test_wrong_input_is_explained(image, options, message):
    with pytest.raises(fx.InputError, match=message):
        fx.Predictor(nn.Identity(), CLASSES).predict(image, **options)


def test_a_file_that_would_predict_otherwise_is_not_written(tmp_path):
    model = fx.UPerNet(4, "test_resnet", width=8)
    model.classifier.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(fx.CheckpointError, match="logits differ"):
        fx.Predictor(model, CLASSES).save(tmp_path / "a")
    assert not any(tmp_path.iterdir())


def test_another_architecture_is_loaded_into_an_instance(tmp_path):
    live = nn.Conv2d(3, 4, 1)
    path = fx.Predictor(live, CLASSES).save(tmp_path / "a")
    with pytest.raises(fx.CheckpointError, match="holds a Conv2d.*model="):
        fx.Predictor.load(path)
    loaded = fx.Predictor.load(path, model=nn.Conv2d(3, 4, 1), device="cpu")
    assert torch.equal(loaded.model.weight, live.weight)


def test_a_model_of_tiles_sees_a_large_image_at_its_native_size():
    per_pixel = torch.nn.Conv2d(3, 4, 1)
    predictor = fx.Predictor(per_pixel, "abcd", preprocessing=fx.Preprocessing(size=16))
    image = torch.rand(3, 64, 80)
    with pytest.warns(UserWarning, match="shrunk to the model's size, 16"):
        predictor.predict(image, window=16)
    expected = per_pixel(fx.Preprocessing().normalize(image)).argmax(0).numpy()
    assert (predictor.predict(image, window=16, size="native") == expected).mean() > 0.999


@pytest.mark.filterwarnings("ignore:An image is deeper than a byte")
def test_a_deep_pillow_image_is_read_like_its_file(tmp_path):
    levels = np.linspace(0, 65535, 64).astype(np.uint16).reshape(8, 8)
    Image.fromarray(levels).save(path := tmp_path / "deep.png")
    brightness = torch.nn.Conv2d(3, 2, 1, bias=False)
    brightness.weight.data = torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1).expand(2, 3, 1, 1)
    predictor = fx.Predictor(brightness, ["dark", "bright"])
    with Image.open(path) as image:
        mask = predictor.predict(image)
    assert (mask[0, 0], mask[-1, -1]) == (0, 1)
    np.testing.assert_array_equal(mask, predictor.predict(path))


@pytest.mark.parametrize("flip", [False, True])
def test_probabilities_are_the_mean_softmax_at_the_images_size(monkeypatch, flip):
    monkeypatch.setattr(row_chunks, "SCORES_AT_ONCE", 1000)
    model, image = nn.Conv2d(3, 4, 5, padding=2), smooth_noise(20, 30)
    views = [logits(model, image), logits(model, image.flip(2)).flip(2)][: 1 + flip]
    found = fx.Predictor(model, CLASSES).probabilities(image, flip=flip)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, torch.stack(views).softmax(1).mean(0), atol=1e-5)


@pytest.mark.parametrize(("classes", "found"), [(["road", "crack"], 1), (["pet", "Background"], 0)])
def test_a_threshold_applies_to_the_object(classes, found):
    model, image = nn.Conv2d(3, 2, 1), noise(20, 30)
    likelihood = logits(model, image).softmax(0)[found]
    threshold = likelihood.flatten().sort()[0][100:102].mean().item()
    mask = fx.Predictor(model, classes, threshold=threshold).predict(image)
    np.testing.assert_array_equal(mask == found, likelihood > threshold)


def test_attributes_are_those_of_the_card_and_a_copy_has_its_own():
    first = fx.Predictor(nn.Conv2d(3, 2, 1), ["road", "crack"])
    second = copy.copy(first)
    second.threshold, second.precision, second.classes = 0.25, "bf16", ["a", "b"]
    assert (second.card.decision.threshold, second.card.classes) == (0.25, ["a", "b"])
    assert (first.threshold, first.precision, first.classes) == (None, "fp32", ["road", "crack"])
    third = fx.Predictor.from_card(first.model, replace(second.card, pixel_type="uint16"))
    assert (third.threshold, third.pixel_type) == (0.25, "uint16")


@pytest.mark.parametrize("later", [{}, {"threshold": 0.3, "precision": "bf16"}])
def test_a_predictor_that_a_release_pickled_works(later):
    model, image = nn.Conv2d(3, 2, 1), noise(9, 9)
    state = {"classes": ["a", "b"], "palette": [(1, 1, 1), (2, 2, 2)], "model": model, **later}
    old = object.__new__(fx.Predictor)
    vars(old).update(state, preprocessing=fx.Preprocessing(size=5))
    loaded, expected = pickle.loads(pickle.dumps(old)), fx.Predictor(model, "ab", **later)
    expected.preprocessing = fx.Preprocessing(size=5)
    assert (loaded.palette, loaded.threshold) == (state["palette"], later.get("threshold"))
    np.testing.assert_array_equal(loaded.probabilities(image), expected.probabilities(image))
