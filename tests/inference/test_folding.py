"""Prediction on prepared weights, against the model's own forward pass."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import fastai_ext as fx
from fastai_ext.inference.folding import FoldedWeights
from tests.inference.test_predictor import logits, smooth_noise
from tests.models.test_architectures import ROWS, pickled

CLASSES = ["a", "b", "c"]


def with_statistics(model):
    """Fresh norms do nothing, so a wrong fold would pass."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.running_mean, layer.bias.data):
                values.normal_(0, 0.2)
            for values in (layer.running_var, layer.weight.data):
                values.uniform_(0.5, 1.5)
    return model.eval()


@pytest.fixture
def predictor():
    return fx.Predictor(with_statistics(pickle.loads(pickled(ROWS[0]))), CLASSES)


def assert_as_the_model(predictor, atol=1e-5):
    image = smooth_noise(45, 70)
    found = predictor.probabilities(image)
    with torch.no_grad():
        expected = predictor.model(predictor.preprocessing.normalize(image[None]))[0].softmax(0)
    np.testing.assert_allclose(found, expected, atol=atol)
    return found


@pytest.mark.parametrize("row", ROWS, ids=" ".join)
def test_every_architecture_predicts_as_it_does_unfolded(row):
    assert_as_the_model(fx.Predictor(with_statistics(pickle.loads(pickled(row))), CLASSES), 1e-4)


def test_no_norm_of_a_upernet_but_the_fusions_is_left_to_run(predictor):
    predictor.predict(image := smooth_noise(45, 70))
    with torch.profiler.profile() as profile:
        predictor.predict(image)
    assert sum(event.name == "aten::batch_norm" for event in profile.events()) == 1


def test_a_convolution_that_others_read_too_is_not_folded():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)

        def forward(self, x):
            return self.norm(x := self.conv(x)) + x

    model, x = with_statistics(Branching()), torch.randn(1, 3, 9, 9)
    with torch.no_grad():
        expected = model(x)
        with FoldedWeights(model, model, 3, torch.float32):
            torch.testing.assert_close(model(x), expected)


CHANGES = {
    "in place": lambda model: nn.init.normal_(model.classifier.weight),
    "through data": lambda model: model.classifier.weight.data.mul_(-3),
    "a new layer": lambda model: setattr(model, "classifier", nn.Conv2d(8, 3, 1)),
    "new statistics": lambda model: (model.train()(torch.randn(2, 3, 40, 40)), model.eval()),
    "a hook": lambda model: model.decoder.smooth[0][0].register_forward_hook(lambda *it: -it[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes_is_followed(predictor, change):
    assert_as_the_model(predictor)
    CHANGES[change](predictor.model)
    assert_as_the_model(predictor)


def test_a_used_predictor_can_be_pickled_and_its_model_trained(predictor):
    mask = predictor.predict(image := smooth_noise(45, 70))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(predictor)).predict(image), mask)
    predictor.model(image[None]).sum().backward()
    assert all(weight.grad is not None for weight in predictor.model.parameters())


def test_bf16_is_close_and_is_saved(predictor, tmp_path):
    exact = logits(predictor.model, image := smooth_noise(45, 70)).softmax(0).numpy()
    predictor.precision = "bf16"
    loaded = fx.Predictor.load(predictor.save(tmp_path / "a.safetensors"), device="cpu")
    assert loaded.precision == "bf16"
    assert 1e-5 < np.abs(loaded.probabilities(image) - exact).max() < 0.02
    with pytest.raises(fx.InputError, match="not 'half'"):
        fx.Predictor(predictor.model, CLASSES, precision="half")


def test_prepared_layers_predict_as_they_do_unfolded_at_each_new_size(predictor):
    predictor.predict(smooth_noise(90, 31))
    assert_as_the_model(predictor)
