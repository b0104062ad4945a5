"""Fits on classes that overlap, and on joined sets."""

import numpy as np
import pytest
import torch
from fastai.basic_data import DataBunch
from fastai.basic_train import Learner, load_learner
from fastai.layers import CrossEntropyFlat
from matplotlib import pyplot
from torch import nn

import fastai_ext as fx
from tests.data.overlapping import CLASSES, overlapping_pair, write_overlapping
from tests.data.test_joining import by_hand, drafts, joined


def reads_channels():
    """A model that is right about `overlapping_pair`s, once they are normalised."""
    model = nn.Conv2d(3, 3, 1)
    model.weight.data, model.bias.data = 20 * torch.eye(3)[..., None, None], torch.zeros(3)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"cache_mb": 1},
        {"tiles": True, "preprocessing": fx.Preprocessing(window=12)},
        {"transform": lambda image, mask: (image.flip(-1), mask.flip(-1))},
    ],
)
def test_planes_stay_on_their_pixels(tmp_path, options):
    still = {"scale": (1, 1), "brightness": 0, "contrast": 0, "saturation": 0}
    augmentation = fx.Augmentation(crop=12, flip_vertical=0.5, **still)
    dataset = fx.open_dataset(write_overlapping(tmp_path, 2, 1))
    data = fx.segmentation_bunch(dataset, bs=2, augmentation=augmentation, num_workers=0, **options)
    for loader in (data.train_dl, data.valid_dl):
        images, masks = (torch.cat(parts) for parts in zip(*loader, strict=True))
        known, is_lit = masks != 255, data.preprocessing.inverse(images) > 0.5
        assert torch.equal(is_lit[known], masks[known] == 1)
    assert known.sum() == 3 * 32 * 32


def test_a_learner_scores_shows_and_exports_planes(tmp_path):
    dataset = fx.open_dataset(write_overlapping(tmp_path / "data", 2, 1))
    data = fx.segmentation_bunch(dataset, bs=2, num_workers=0, path=tmp_path)
    learn = Learner(data, reads_channels())
    learn.callbacks.append(fx.SegmentationMetrics(learn, extra="mean_boundary_f1"))
    learn.fit(1, 1e-6)
    assert learn.recorder.metrics[-1] == [1, 1, 1, 1]

    data.show_batch(1)
    assert {text.get_text() for text in pyplot.gcf().legends[0].get_texts()} >= set(CLASSES)
    pyplot.close("all")
    learn.export()
    _, mask, _ = load_learner(tmp_path).predict(tmp_path / "data/images/val/02.png")
    assert torch.equal(mask, overlapping_pair(2)[1].long())


def test_the_metrics_take_planes_on_a_users_own_learner_and_resume(tmp_path):
    pairs = [(image / 255 - 0.5, mask.float()) for image, mask in map(overlapping_pair, range(2))]
    pairs[0][1][2] = 0  # so half of the third class is invented

    def fitted():
        data = DataBunch.create(pairs, pairs, bs=2, num_workers=0, path=tmp_path)
        learn = Learner(data, reads_channels(), loss_func=nn.BCEWithLogitsLoss())
        learn.callbacks.append(metrics := fx.SegmentationMetrics(learn))
        fx.fit_and_log(
            learn, epochs=1, lr=1e-6, save="run", monitor="miou", resume=True, precision="fp32"
        )
        return metrics.iou

    np.testing.assert_array_equal([fitted(), fitted()], [[1, 1, 0.5]] * 2)


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_our_losses_get_partial_labels_and_a_lacking_class_is_never_wrong(tmp_path, is_ours):
    dataset = joined(by_hand(tmp_path / "a"), drafts(tmp_path / "b"))
    data = fx.segmentation_bunch(dataset, bs=2, cache_mb=1, num_workers=0)
    all_cats = nn.Conv2d(3, 4, 1)
    all_cats.weight.data.zero_(), all_cats.bias.data.copy_(torch.eye(4)[1])
    foreign = CrossEntropyFlat(axis=1, ignore_index=255)
    learn = Learner(data, all_cats, loss_func=None if is_ours else foreign)
    learn.callbacks.append(metrics := fx.SegmentationMetrics(learn))
    learn.fit(1, 1e-6)
    # Of the two backgrounds, only that of the set with cats can show that there is none.
    assert metrics.cm.matrix[:, 1].tolist() == [495 * is_ours, 49, 112, 64]
