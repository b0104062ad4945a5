"""Several models as one predictor, and as one file."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fastai_ext as fx
from fastai_ext.imaging.card import ImageSet


def predictor_of(classes="abc", trained_on="", unlabelled="", **steps):
    model = fx.UPerNet(len(classes), backbone="test_resnet", width=8, pretrained=False)
    predictor = fx.Predictor(model, classes, preprocessing=fx.Preprocessing(**steps))
    seen = {"trained_on": ImageSet((*trained_on,)), "unlabelled": ImageSet((*unlabelled,))}
    predictor.card = replace(predictor.card, **seen)
    return predictor


def test_a_file_averages_models_that_each_keep_their_own_size_and_windows(tmp_path):
    members = [predictor_of("abc", "123", "23", size=40), predictor_of("abc", "34", window=32)]
    loaded = fx.Predictor.load(fx.Predictor.average(members).save(tmp_path / "a.safetensors"))
    image = np.random.randint(256, size=(50, 36, 3), dtype=np.uint8)
    expected = np.mean([member.probabilities(image) for member in members], 0)
    np.testing.assert_allclose(loaded.probabilities(image), expected, atol=1e-6)
    assert torch.is_grad_enabled()
    assert (loaded.card.trained_on.digests, loaded.card.unlabelled.digests) == ((*"1234",), ("2",))


def test_other_classes_are_refused():
    first = fx.Predictor(torch.nn.Identity(), "abc")
    with pytest.raises(fx.InputError, match="predictor 1 has the classes a, c, b"):
        fx.Predictor.average([first, fx.Predictor(first.model, "acb")])
