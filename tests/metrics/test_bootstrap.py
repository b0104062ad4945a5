import numpy as np
import pytest
from scipy import stats

from fastai_ext.metrics.bootstrap import miou_interval, paired_interval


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
