"""What the collates do with padding, and with targets that aren't one mask."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from fastai.basic_data import DataBunch
from fastai.basic_train import Learner, load_learner
from fastai.callback import Callback
from fastai.layers import CrossEntropyFlat
from fastai.vision import FlowField, Image, ImagePoints, ImageSegment
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import fastai_ext as fx
from tests.learners import stock_lists

COLLATES = [fx.ScaleJitter([12]), fx.UperNetValResize(4, short_size=12)]


def test_without_a_label_a_sample_is_mirrored_into_its_padding():
    mask = torch.randint(1, 9, (4, 12))
    images, (masks, depths) = fx.ScaleJitter(12)([(mask.expand(3, -1, -1) / 8, (mask, mask / 8))])
    mirrored = torch.cat([mask.flip(0), mask, mask.flip(0)])
    assert torch.equal(masks[0, 0], mirrored)
    assert torch.equal(depths[0, 0], mirrored / 8)
    torch.testing.assert_close(images[0, 0], mirrored / 8)


@given(st.integers(4, 60), st.integers(4, 60), st.integers(30, 60))
def test_resize_sample_invents_no_label_for_any_shape(height, width, size):
    pair = Image(torch.ones(3, height, width)), ImageSegment(torch.full((1, height, width), 3.0))
    image, mask = fx.resize_sample(pair, size)
    assert (image.size, mask.data.unique().tolist()) == ((size, size), [3])
    image, mask = fx.resize_sample(pair, size, pad_label=255)
    assert torch.equal(mask.data[0], torch.where(image.data[0] > 0.5, 3, 255))


class Labels(Callback):
    def __init__(self):
        self.seen = set()

    def on_batch_begin(self, last_target, train, **kwargs):
        self.seen |= set(last_target.unique().tolist() if train else ())


@pytest.mark.parametrize(
    ("loss", "of_data", "padding"),
    [
        (CrossEntropyFlat(axis=1, ignore_index=7), None, {7}),
        (fx.DiceLoss(ignore_index=0), 255, {0}),
        (fx.CrossEntropyLoss(), -1, {-1}),
        (CrossEntropyFlat(axis=1), 255, set()),  # which would refuse the data's label
        (lambda logits, target: logits.mean(), 255, set()),
    ],
)
def test_the_padding_has_the_label_that_the_loss_leaves_out(tmp_path, loss, of_data, padding):
    pairs = TensorDataset(torch.rand(4, 3, 4, 12), torch.ones(4, 1, 4, 12).long())
    pairs.ignore_index = of_data
    data = DataBunch.create(pairs, pairs, bs=2, num_workers=0, path=tmp_path)
    learn = Learner(data, nn.Conv2d(3, 2, 1), loss_func=nn.MSELoss())
    data.train_dl.dl.collate_fn, learn.loss_func = fx.ScaleJitter(12), loss
    learn.fit(1, callbacks=[labels := Labels()])
    assert labels.seen == {1} | padding


@pytest.mark.parametrize("collate", COLLATES)
def test_named_targets_keep_their_names_types_and_values(collate):
    depth = torch.full((12, 12), 0.75, dtype=torch.float16)
    target = {"mask": np.ones((12, 12), np.uint8), "more": {"depth": depth, "scene": 3}}
    _, found = collate([(torch.rand(3, 12, 12), target)] * 2)
    expected = {"depth": depth.expand(2, 1, 12, 12), "scene": torch.tensor([3, 3])}
    torch.testing.assert_close(found, {"mask": torch.ones(2, 1, 12, 12).long(), "more": expected})


def test_a_label_that_was_given_is_not_written_into_a_depth_map():
    target = torch.ones(4, 12).long(), torch.full((4, 12), 0.75)
    _, (mask, depth) = fx.ScaleJitter(12, pad_label=255)([(torch.rand(3, 4, 12), target)])
    assert torch.equal(depth, torch.where(mask == 255, 0, 0.75))


@pytest.mark.parametrize(
    "points",
    [torch.rand(5, 2), torch.ones(4, 4).long(), ImagePoints(FlowField((12, 12), torch.ones(2, 2)))],
)
def test_points_and_boxes_are_refused_where_the_image_moves(points):
    sample = torch.rand(3, 12, 12), {"points": points}
    with pytest.raises(fx.InputError, match="ScaleJitter can move only maps"):
        COLLATES[0]([sample])
    assert torch.equal(COLLATES[1]([sample])[1]["points"][0], points.data)


@pytest.mark.parametrize("collate", COLLATES)
def test_a_target_that_fastai_cannot_move_is_named(collate):
    @dataclass
    class Truth:
        mask: torch.Tensor

    with pytest.raises(fx.InputError, match="A target is a Truth"):
        collate([(torch.rand(3, 12, 12), Truth(torch.ones(12, 12)))])


@pytest.mark.parametrize(
    ("val_bs", "collate", "shape"),
    [(1, None, (480, 608)), (4, None, (48, 64)), (1, fx.UperNetValResize(short_size=32), (32, 64))],
)
def test_the_adapter_resizes_only_a_validation_of_single_images(
    tmp_path, scenes, val_bs, collate, shape
):
    options = {"bs": 1, "val_bs": val_bs, "num_workers": 0, "dl_tfms": fx.UperNetAdapter()}
    data = fx.set_collates(stock_lists(scenes).databunch(tmp_path, **options), valid=collate)
    for loader in (data.train_dl, data.train_dl.new(shuffle=False)):
        assert {images.shape[2:] for images, _ in loader} == {(48, 64)}
    assert {images.shape[2:] for images, _ in data.valid_dl} == {shape}
    learn = Learner(data, nn.Conv2d(3, 6, 1))
    learn.export()
    for each in (learn, load_learner(tmp_path)):
        assert each.predict(data.valid_ds.x[0])[2].shape[1:] == shape
