import numpy as np
import pytest
import torch
from fastai.vision import Image

import fastai_ext as fx
from fastai_ext.data.dataset import checked_split


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize(
    "wrap", [lambda image: image, lambda image: (image, 0), lambda image: (Image(image), 0)]
)
def test_mean_and_std_pool_all_pixels(channels, wrap):
    images = [torch.rand(channels, side, 2 * side) + 1000 + side for side in (1, 4, 9)]
    pixels = np.concatenate([image.flatten(1).double() for image in images], 1)
    mean, std = fx.dataset_mean_and_std([wrap(image) for image in images])
    np.testing.assert_allclose([mean, std], [pixels.mean(1), pixels.std(1)], rtol=1e-6)


@pytest.mark.parametrize(
    ("images", "message"),
    [([], "empty"), ([torch.ones(3, 2, 2), torch.ones(1, 2, 2)], "Image 1 has 1 channels")],
)
def test_a_set_without_one_mean_is_refused(images, message):
    with pytest.raises(fx.InputError, match=message):
        fx.dataset_mean_and_std(images)


def test_class_pixels_of_any_data_set():
    masks = [torch.tensor([[0, 2, 255]]), torch.tensor([[2, 2]])]
    assert fx.class_pixels([(None, mask) for mask in masks], 4).tolist() == [1, 0, 3, 0]


def test_a_users_data_set_may_count_its_own_pixels():
    class Counted(list):
        def class_pixels(self):
            return np.array([70, 3])

    pairs = Counted([(torch.zeros(3, 2, 2, dtype=torch.uint8), torch.zeros(2, 2).long())])
    split = checked_split(fx.SegmentationData({"train": pairs}, ["a", "b"]), "train")
    assert fx.class_pixels(pairs, 2).tolist() == split.class_pixels().tolist() == [70, 3]
