import numpy as np
import pytest

from fastai_ext.data.levels import pooled_levels, sketch_bands


def levels_of(*images):
    return np.array(pooled_levels([sketch_bands(image.astype(np.float32)) for image in images]))


def test_clean_bands_keep_their_extremes_and_missing_data_is_left_out():
    image = np.random.default_rng(0).uniform([-3, 100], [5, 900], (40, 50, 2))
    expected = np.stack([image[9:].min((0, 1)), image[9:].max((0, 1))], 1)
    image[:3], image[3:6], image[6:9] = np.nan, -9999, np.inf
    np.testing.assert_allclose(levels_of(image, image * np.nan), expected, rtol=1e-6)


def test_hot_pixels_count_as_in_the_pooled_percentiles():
    rng = np.random.default_rng(0)
    images = [rng.uniform(0, top, (side, side, 1)) for top, side in ((10, 90), (20, 60), (900, 4))]
    images[0][0, :9] = 65535
    low, high = np.percentile(np.concatenate([image.ravel() for image in images]), [0.5, 99.5])
    assert levels_of(*images)[0] == pytest.approx([0, high + (high - low) / 2], abs=0.5)


def test_sparse_and_constant_bands_have_a_range():
    image = np.zeros((50, 50, 2))
    image[0, 0, 0] = 7
    assert levels_of(image).tolist() == [[0, 7], [0, 1]]
