"""Which regions an audit disputes, and how it weighs them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastai_ext as fx
from fastai_ext.evaluation.audit import PixelScores, dispute, score_pixels, suspicion
from fastai_ext.inference.options import AS_TRAINED


def mask(*boxes):
    labels = np.zeros((200, 200), np.uint8)
    for label, top, left, height, width in boxes:
        labels[top : top + height, left : left + width] = label
    return labels


def changes(truth, prediction, margin=1.0):
    margins = (margin * ((truth != prediction) & (truth != 255))).astype(np.float32)
    return dispute(truth, PixelScores(prediction, margins, 0.0))[1]


def test_the_margin_and_the_loss_are_those_of_the_softmax():
    predictor = fx.Predictor(torch.nn.Conv2d(3, 4, 1), "abcd")
    image, truth = torch.rand(3, 9, 11), torch.randint(4, (9, 11))
    truth[:2] = 255
    scores = score_pixels(predictor, image, truth, 255, AS_TRAINED)
    logits = predictor.model(predictor.preprocessing.normalize(image)).detach()
    losses = F.cross_entropy(logits[None], truth[None], ignore_index=255, reduction="none")[0, 2:]
    assert scores.loss == pytest.approx(losses.mean().item(), 1e-5)
    margin = logits.softmax(0).amax(0)[2:] - losses.neg().exp()
    np.testing.assert_allclose(scores.margin, F.pad(margin, (0, 0, 2, 0)), atol=1e-6)


def test_a_missing_object_is_found_with_its_area_even_if_it_is_thin():
    found = changes(mask(), mask((2, 10, 10, 20, 20), (1, 100, 0, 1, 200)), margin=0.75)
    assert [change[:4] for change in found] == [(0, 2, 0.01, 0.75), (0, 1, 0.005, 0.75)]


@pytest.mark.parametrize(
    ("truth", "prediction", "margin"),
    [
        (mask((1, 50, 50, 80, 80)), mask((1, 51, 50, 80, 81)), 1),
        (mask(), mask((1, 50, 50, 4, 4)), 1),
        (mask(), mask((1, 50, 50, 80, 80)), 0.4),
        (mask((255, 50, 50, 80, 80)), mask((1, 50, 50, 80, 80)), 1),
    ],
    ids=["an outline", "a speck", "a doubt", "ignored pixels"],
)
def test_what_is_no_dispute(truth, prediction, margin):
    assert changes(truth, prediction, margin) == []


@pytest.mark.parametrize(("shift", "count"), [(8, 0), (13, 1)])
def test_a_large_image_has_the_same_tolerance_for_outlines(shift, count):
    truth = np.zeros((1801, 2003), np.uint8)  # half a percent of its side is 9 pixels
    truth[:, :1000] = 1
    found = changes(truth, np.pad(truth, [(0, 0), (shift, 0)], "edge")[:, :2003])
    assert len(found) == count


def test_a_whole_and_sure_region_outweighs_a_larger_rim_or_doubt():
    whole = suspicion(changes(mask(), mask((1, 0, 0, 30, 30))))
    rim = suspicion(changes(mask((1, 0, 0, 100, 100)), mask((1, 0, 0, 100, 115))))
    doubt = suspicion(changes(mask(), mask((1, 0, 0, 60, 60)), margin=0.7))
    assert whole > max(rim, doubt) >= min(rim, doubt) > 0
