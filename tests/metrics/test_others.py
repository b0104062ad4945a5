import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import top_k_accuracy_score

import fastai_ext as fx
from fastai_ext.metrics.bootstrap import miou_interval, paired_interval


def test_top_k_and_rank_match_sklearn_and_scipy():
    scores, target = torch.randn(50, 7), torch.randint(7, (50,))
    expected = top_k_accuracy_score(target, scores, k=3, labels=range(7))
    assert fx.TopKAccuracy(3)(scores, target) == pytest.approx(expected)
    ranks = stats.rankdata(-scores, axis=1)[range(50), target]
    np.testing.assert_array_equal(fx.true_class_rank(scores, target), ranks)
    assert fx.mean_rank(scores, target) == pytest.approx(ranks.mean())


def test_a_model_that_says_nothing_gets_no_credit():
    for value in (0.0, torch.nan):
        assert fx.TopKAccuracy(2)(torch.full((4, 5), value), torch.arange(4)) == 0


def test_the_running_average_is_weighted():
    average = fx.RunningAverage()
    assert np.isnan(average.value)
    average.update(1.0, 3)
    average.update(torch.tensor(5.0, requires_grad=True))
    assert average.value == 2


def test_intervals_match_scipy_and_pairing_cancels_the_images_noise():
    union = np.random.randint(50, 100, (60, 3))
    overlaps = np.stack([(union * np.random.rand(60, 1) * 0.9).astype(int), union], 1)

    def miou(images):
        intersections, unions = overlaps[images.astype(int)].sum(0)
        return (intersections / unions).mean()

    expected = stats.bootstrap(
        [np.arange(60)], miou, method="percentile", vectorized=False, n_resamples=2000
    )
    assert miou_interval(overlaps) == pytest.approx(tuple(expected.confidence_interval), abs=0.01)
    low, high = paired_interval(overlaps, overlaps + np.array([[1], [0]]))
    assert 0.012 < low < high < 0.015
