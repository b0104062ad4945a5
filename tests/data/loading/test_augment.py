import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastai_ext as fx

sides = st.tuples(st.integers(24, 90), st.integers(24, 90))
geometries = st.builds(
    fx.Augmentation,
    scale=st.floats(0.3, 3).map(lambda zoom: (zoom, 1.3 * zoom)),
    flip_vertical=st.just(0.5),
    rotate=st.sampled_from([0, 10, 180]),
    **dict.fromkeys(["brightness", "contrast", "saturation"], st.just(0)),
)


@given(geometries, sides, sides, st.integers(0, 999))
def test_image_and_mask_come_from_the_same_place(augmentation, source, shape, seed):
    rows, columns = np.indices(source, np.int32)
    image = np.dstack([rows, columns, np.ones(source)]).astype(np.float32) / 100
    rng = np.random.default_rng(seed)
    image, mask = augmentation.apply(image, rows * 100 + columns, rng, shape=shape, ignore_index=-1)

    assert (image.shape, mask.shape) == ((*shape, 3), shape)
    origins = np.dstack(np.divmod(mask, 100))
    inside = ((origins >= 4) & (origins < np.subtract(source, 4))).all(2)  # borders blend
    assert inside.any()
    assert np.abs(image[inside, :2] * 100 - origins[inside]).max() < 0.55  # the nearest pixel
    assert (mask[image[..., 2] == 0] == -1).all()


@given(geometries, sides, st.sampled_from([np.uint8, np.int16, np.int32]), st.integers(0, 999))
def test_no_label_is_invented(augmentation, source, dtype, seed):
    rng, labels = np.random.default_rng(seed), [3, 100, np.iinfo(dtype).max - 1]
    image, mask = np.zeros((*source, 3), np.uint8), rng.choice(labels, source).astype(dtype)
    image, mask = augmentation.apply(image, mask, rng, shape=(32, 40), ignore_index=255)
    assert (image.dtype, mask.dtype) == (np.uint8, dtype)
    assert set(mask.flat) <= {*labels, 255}


def fraction_of_crops_with(label, mask, focus):
    augmentation, rng = fx.Augmentation(scale=(1, 1), focus=focus), np.random.default_rng(0)
    image = np.zeros((*mask.shape, 3), np.uint8)
    crops = [
        augmentation.apply(image, mask, rng, shape=(10, 10), ignore_index=255)[1]
        for _ in range(1000)
    ]
    assert 255 not in np.unique(crops)  # none leaves the image
    return np.mean([label in crop for crop in crops])


def test_crops_reach_the_borders_and_find_small_classes():
    mask = np.zeros((40, 40), np.uint8)
    mask[:, 0] = 1
    assert fraction_of_crops_with(1, mask, focus=0) == pytest.approx(5.5 / 40, abs=0.03)
    mask[:, 0], mask[20, 20] = 0, 1
    assert fraction_of_crops_with(1, mask, focus=0) == pytest.approx(1 / 16, abs=0.03)
    assert fraction_of_crops_with(1, mask, focus=1) == pytest.approx(1 / 2 + 1 / 32, abs=0.05)


def test_colour_jitter_stays_within_its_range():
    augmentation = fx.Augmentation(scale=(1, 1), brightness=0.2, contrast=0, saturation=0)
    image, mask = np.full((8, 8, 3), 100, np.uint8), np.zeros((8, 8), np.uint8)
    rng = np.random.default_rng(0)
    levels = [
        augmentation.apply(image, mask, rng, shape=(8, 8), ignore_index=255)[0].mean()
        for _ in range(300)
    ]
    assert (min(levels), max(levels)) == (80, 120)


@pytest.mark.parametrize("option", [{"flip": 2}, {"scale": (2, 1)}, {"crop": 0}])
def test_a_wrong_option_is_named(option):
    with pytest.raises(fx.InputError, match=next(iter(option))):
        fx.Augmentation(**option)
