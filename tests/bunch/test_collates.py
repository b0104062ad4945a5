import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.basic_data import DatasetType
from fastai.basic_train import Learner, load_learner
from fastai.core import ItemBase
from fastai.vision import Image, ImageSegment, ResizeMethod
from hypothesis import given
from hypothesis import strategies as st

import fastai_ext as fx
from tests.learners import stock_lists


class TwoMasks(ItemBase):
    def __init__(self, *masks):
        self.masks = masks

    @property
    def data(self):
        return tuple(mask.data for mask in self.masks)

    def apply_tfms(self, *args, **kwargs):
        return TwoMasks(*(mask.apply_tfms(*args, **kwargs) for mask in self.masks))


def test_the_sample_sits_where_fastai_put_it(reference):
    for h, w, size, *box in reference["jitter_boxes"].tolist():
        images, masks = fx.ScaleJitter([size], pad_label=255)(
            [(torch.ones(3, h, w), torch.ones(h, w))]
        )
        rows, columns = torch.where(masks[0, 0] == 1)
        assert [rows.min(), rows.max() + 1, columns.min(), columns.max() + 1] == box
        assert torch.equal(images[0, 0] > 0.99, masks[0, 0] != 255)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_kind_of_sample_matches_the_reference(reference, layout):
    image = reference["jitter_image_in"][None].contiguous(memory_format=layout)[0]
    mask = reference["jitter_mask_in"]
    item, collate = (
        ImageSegment(mask.float()),
        pickle.loads(pickle.dumps(fx.ScaleJitterCollate([64], pad_label=0))),
    )
    for target in (item, mask, mask[0].short(), (item, mask), TwoMasks(item, item)):
        for source in (image, Image(image), (image * 255).round().byte()):
            images, masks = collate([(source, target)])
            torch.testing.assert_close(images, reference["jitter_image_64"], atol=0.01, rtol=0)
            for each in masks if isinstance(masks, list) else [masks]:
                torch.testing.assert_close(each, reference["jitter_mask_64"])


def test_resize_sample_returns_items(reference):
    sample = (
        Image(reference["jitter_image_in"]),
        TwoMasks(ImageSegment(reference["jitter_mask_in"].float())),
    )
    image, target = fx.resize_sample(sample, 64, pad_label=0)
    torch.testing.assert_close(image.data, reference["jitter_image_64"][0], atol=1e-5, rtol=0)
    assert torch.equal(target.data[0], reference["jitter_mask_64"][0])
    cropped = fx.resize_sample(
        (sample[0], ImageSegment(reference["jitter_mask_in"])), 20, ResizeMethod.CROP
    )
    assert [item.size for item in cropped] == [(20, 20)] * 2


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 90))
def test_uint8_masks_gain_no_label(h, w, size):
    mask = (torch.randint(2, (h, w)) * 200 + 3).byte()
    images, masks = fx.ScaleJitter([size], pad_label=9)([(torch.rand(3, h, w), mask)])
    assert set(masks.unique().tolist()) <= {3, 203, 9}
    assert (images.shape, masks.shape, masks.dtype) == (
        (1, 3, size, size),
        (1, 1, size, size),
        torch.long,
    )


def test_validation_sizes_and_values_match_the_reference(reference):
    resizer = fx.UperNetValResize()
    for h, w, *expected in reference["val_resize_shapes"].tolist():
        assert list(resizer.resize(torch.empty(1, 1, h, w, device="meta")).shape[2:]) == expected
    images, masks = resizer(
        [(reference["val_resize_in"][0], torch.zeros(9, 13, dtype=torch.uint8))]
    )
    torch.testing.assert_close(images[..., ::16, ::16], reference["val_resize_out_every_16th"])
    assert (masks.shape, masks.dtype) == ((1, 1, 9, 13), torch.long)
    with pytest.raises(fx.InputError, match="val_bs=1"):
        resizer([(torch.zeros(3, 9, side), 0) for side in (9, 10)])


def test_collates_survive_a_new_loader_and_a_new_batch_size(scenes):
    data = stock_lists(scenes).databunch(bs=2, num_workers=0)
    fx.set_collates(
        data, train=fx.ScaleJitter([16, 24]), valid=fx.UperNetValResize(8, short_size=24)
    )
    data.batch_size = 1
    assert {x.shape[1:] for _ in range(3) for x, _ in data.train_dl.new()} == {
        (3, 16, 16),
        (3, 24, 24),
    }
    assert [part.shape[2:] for part in next(iter(data.valid_dl.new()))] == [(24, 32), (48, 64)]


def test_the_adapter_matches_the_reference_and_leaves_its_input(reference):
    images, adapter = reference["adapter_in"].clone(), fx.UperNetAdapter()
    adapted, target = adapter((images, "target"))
    torch.testing.assert_close(adapted, reference["adapter_out"], atol=1e-4, rtol=0)
    torch.testing.assert_close(adapter.inverse(adapted), reference["adapter_in"])
    assert torch.equal(images, reference["adapter_in"])
    assert target == "target"
    torch.testing.assert_close(
        adapter((images.requires_grad_(), None))[0], adapted, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("resize", "heights"), [("single", [480, 10]), ("never", [10, 10]), ("always", [480, 480])]
)
def test_which_batches_the_adapter_resizes(resize, heights):
    adapter = fx.UperNetAdapter(resize=resize)
    assert [adapter((torch.rand(n, 3, 10, 14), None))[0].shape[2] for n in (1, 2)] == heights


def test_fastai_shows_predicts_and_exports_through_the_adapter_and_collates(tmp_path, scenes):
    lists = stock_lists(scenes)
    data = lists.databunch(
        tmp_path,
        2,
        num_workers=0,
        collate_fn=fx.ScaleJitter([32]),
        dl_tfms=[fx.UperNetAdapter(resize="never")],
    )
    learn, image = Learner(data, torch.nn.Conv2d(3, 6, 1)), lists.valid.x[0]
    assert learn.predict(image)[1].shape == (1, 32, 32)
    fx.set_collates(data, valid=fx.UperNetValResize(16, short_size=48))
    for show in (data.show_batch, learn.show_results):
        show(ds_type=DatasetType.Valid, rows=1)
        shown = plt.gcf().axes[0].images[0].get_array()
        np.testing.assert_allclose(shown, image.data.permute(1, 2, 0), atol=1e-5)
    fx.set_collates(data, valid=fx.UperNetValResize(16, short_size=96))
    learn.export()
    load_learner(tmp_path).export()  # a second generation
    for options in ({}, {"dl_tfms": [fx.UperNetAdapter(resize="never")]}):
        assert torch.equal(
            load_learner(tmp_path, **options).predict(image)[2], learn.predict(image)[2]
        )
