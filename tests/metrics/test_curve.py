import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import fastai_ext as fx


def counted(scale=1.0, offset=0.0):
    """Return a curve, and its labelled pixels' truth and probabilities."""
    target = (torch.rand(3, 60, 70) < 0.1).long()
    probabilities = (offset + scale * (torch.randn(target.shape) + 2 * target)).sigmoid()
    target[:, :3] = 255
    curve = fx.PrecisionRecallCurve(ignore_index=255)
    curve.update(probabilities[0].numpy(), target[0])
    curve.update(probabilities[1:], target[1:, None])
    return curve, target[target != 255].numpy(), probabilities[target != 255].numpy()


@pytest.mark.parametrize(
    ("scale", "offset"), [(2, -3), (1, -40), (1, 12), (30, 0)], ids=["usual", "0", "1", "saturated"]
)
def test_average_precision_is_within_its_bound_of_sklearns(scale, offset):
    curve, truth, probabilities = counted(scale, offset)
    error = abs(curve.average_precision - sk.average_precision_score(truth, probabilities))
    assert error <= curve.average_precision_error < 2e-3


def test_the_bound_holds_where_all_pixels_share_a_bin():
    curve, probabilities = fx.PrecisionRecallCurve(), np.linspace(0.3001, 0.3009, 100)
    curve.update(probabilities, truth := np.arange(100) >= 90)
    assert sk.average_precision_score(truth, probabilities) == pytest.approx(1)
    assert 0.9 <= 1 - curve.average_precision <= curve.average_precision_error


def test_the_tuned_threshold_scores_as_promised_and_is_as_good_as_any():
    curve, truth, probabilities = counted(2, -3)
    threshold = curve.tuned["threshold"]
    labels = torch.from_numpy(probabilities) >= threshold
    assert curve.tuned == pytest.approx(
        {
            "threshold": round(threshold, 3),
            "iou": sk.jaccard_score(truth, labels),
            "dice": sk.f1_score(truth, labels),
            "precision": sk.precision_score(truth, labels),
            "recall": sk.recall_score(truth, labels),
        },
        abs=1e-12,
    )
    precision, recall, _ = sk.precision_recall_curve(truth, probabilities)
    best = (2 * precision * recall / (precision + recall + 1e-12)).max()
    assert curve.tuned["dice"] == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize(
    ("probabilities", "threshold"), [([1.0, 0.0], 0.5), ([0.2, 0.123], 0.2), ([0.9, 0.7], 0.701)]
)
def test_of_equal_thresholds_the_nearest_to_a_half_wins(probabilities, threshold):
    curve = fx.PrecisionRecallCurve(positive=0)
    curve.update(np.array(probabilities), np.array([0, 1]))
    assert (curve.tuned["threshold"], curve.tuned["iou"]) == (threshold, 1)


def test_without_an_object_nothing_is_defined_and_logits_are_refused():
    curve = fx.PrecisionRecallCurve()
    curve.update(torch.rand(5), torch.zeros(5, dtype=torch.long))
    assert np.isnan([curve.average_precision, *curve.tuned.values()]).all()
    curve.update(torch.tensor([1.5]), torch.tensor([1]))
    with pytest.raises(fx.InputError, match="softmax"):
        _ = curve.average_precision
