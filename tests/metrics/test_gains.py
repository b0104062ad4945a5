import numpy as np
import pytest
from scipy import stats

from fastai_ext.metrics.gains import Match, paired_gain


def model(iou):
    """Four images that are alike, with one class of this IoU and one that is absent."""
    return np.array([[[iou, 0], [100, 0]]] * 4)


def test_folds_get_students_paired_interval():
    before, after = np.array([40, 70, 55, 62]), np.array([43, 71, 59, 63])
    gain = paired_gain([Match([model(a)], [model(b)]) for a, b in zip(before, after, strict=True)])
    expected = stats.ttest_rel(after / 100, before / 100).confidence_interval()
    np.testing.assert_allclose(np.transpose(gain)[:2], [[0.0225, *expected]] * 2)
    assert np.isnan(np.transpose(gain)[2]).all()


@pytest.mark.parametrize("after", [[61, 66], [64]])
def test_the_spread_between_seeds_widens_the_interval(after):
    before = [58, 60, 63]
    gain = paired_gain([Match([*map(model, before)], [*map(model, after)])])
    expected = stats.ttest_ind(np.divide(after, 100), np.divide(before, 100)).confidence_interval()
    assert (gain.low[0], gain.high[0]) == pytest.approx(tuple(expected))
