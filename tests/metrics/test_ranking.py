import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import top_k_accuracy_score

import fastai_ext as fx


def test_top_k_and_rank_match_sklearn_and_scipy():
    scores, target = torch.randn(50, 7), torch.randint(7, (50,))
    expected = top_k_accuracy_score(target, scores, k=3, labels=range(7))
    assert fx.TopKAccuracy(3)(scores, target) == pytest.approx(expected)
    ranks = stats.rankdata(-scores, axis=1)[range(50), target]
    np.testing.assert_array_equal(fx.true_class_rank(scores, target), ranks)
    assert fx.mean_rank(scores, target) == pytest.approx(ranks.mean())


def test_constant_scores_get_no_credit():
    for value in (0.0, torch.nan):
        assert fx.TopKAccuracy(2)(torch.full((4, 5), value), torch.arange(4)) == 0
