import numpy as np
import pytest
from scipy import stats

from fastai_ext.metrics.bootstrap import gain_intervals, miou_interval


def paired_interval(baseline, other, groups=None):
    return tuple(gain_intervals([baseline], [other], groups)[:, 0])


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


def test_groups_are_drawn_whole_as_scipy_draws_their_totals():
    union = np.random.randint(50, 100, (30, 3))
    patients = np.stack([(union * np.random.rand(30, 1)).astype(int), union], 1)
    order = np.random.permutation(300)
    frames, groups = patients.repeat(10, 0)[order], [f"p{index // 10}" for index in order]

    def miou(drawn):
        intersections, unions = patients[drawn.astype(int)].sum(0)
        return (intersections / unions).mean()

    expected = stats.bootstrap(
        [np.arange(30)], miou, method="percentile", vectorized=False, n_resamples=2000
    ).confidence_interval
    assert miou_interval(frames, groups) == pytest.approx(tuple(expected), abs=0.015)
    assert np.ptp(miou_interval(frames)) < np.ptp(expected) / 2
    assert paired_interval(frames * [[0], [1]], frames, groups) == miou_interval(frames, groups)
    assert miou_interval(frames, ["one"] * 300) == (0, 1)
    assert paired_interval(frames, frames, ["one"] * 300) == (-1, 1)
