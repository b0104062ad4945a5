"""Validation in bands of rows: the same scores, and no tensor of classes times pixels."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

import fastai_ext as fx
from fastai_ext.imaging import row_chunks as bands
from tests.learners import tiny_learner
from tests.losses.test_pixels import ORACLES

SIZES = st.tuples(st.integers(1, 90), st.integers(1, 90))


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.values = max([self.values, *sizes])
        return result


@pytest.fixture(autouse=True, scope="module")
def _narrow_bands():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bands, "SCORES_AT_ONCE", 300)
        yield


@given(SIZES, SIZES)
def test_the_bands_are_torchs_resized_scores(source, size):
    scores = torch.randn(2, 4, *source)
    joined = torch.cat([band for _, band in bands.resized_chunks(scores, size)], 2)
    wanted = F.interpolate(scores, size, mode="bilinear")
    torch.testing.assert_close(joined, wanted, atol=1e-4, rtol=0)  # its kernels round differently


@given(SIZES, SIZES, st.integers(1, 30))
def test_strips_are_resized_as_their_whole_is(source, size, strip_rows):
    scores = torch.randn(1, 2, *source)
    chunks = bands.resized_strips(scores.split(strip_rows, 2), source[0], size)
    wanted = F.interpolate(scores, size, mode="bilinear")
    torch.testing.assert_close(torch.cat([it for _, it in chunks], 2), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("source", [(5, 6), (10, 12), (23, 17)])
@pytest.mark.parametrize("name", ORACLES)
def test_a_loss_in_bands_matches_its_oracle(name, source):
    ours, oracle = ORACLES[name]
    logits, target = torch.randn(2, 5, *source), torch.randint(4, (2, 10, 12))
    target[:, :2] = 255
    assert len(bands.row_chunks(logits, (10, 12))) == 5
    wanted = oracle(F.interpolate(logits, (10, 12), mode="bilinear"), target)
    torch.testing.assert_close(ours(logits, target), wanted)


def test_validation_counts_the_same_and_never_holds_every_score(tmp_path):
    images, masks = torch.randn(4, 3, 8, 8), torch.randint(19, (4, 1, 150, 100))
    learn = tiny_learner(tmp_path)
    learn.model = torch.nn.Conv2d(3, 19, 1)
    terms = [fx.CrossEntropyLoss(label_smoothing=0.1, hardest=0.5), fx.DiceLoss(), fx.FocalLoss()]
    terms += [fx.LovaszLoss(), fx.LovaszLoss(bins=64)]
    learn.loss_func = fx.WeightedSum(*enumerate(terms, 1))
    counters = [fx.SegmentationMetrics(learn), fx.ConfusionMatrixClbk(19)]
    with LargestTensor() as largest:
        loss = learn.validate(DataLoader(TensorDataset(images, masks), 4), callbacks=counters)[0]
    assert largest.values < 2 * masks.numel()

    logits = F.interpolate(learn.model(images), (150, 100), mode="bilinear")
    assert loss == pytest.approx(learn.loss_func(logits, masks).item(), rel=1e-5)
    wanted = confusion_matrix(masks.flatten(), logits.argmax(1).flatten())
    for counter in counters:
        np.testing.assert_array_equal(counter.cm.matrix, wanted)


def test_objects_and_parts_score_the_same_in_bands(tmp_path):
    table = fx.PartTable({1: [0, 2], 2: [0, 1, 2]}, n_objects=3)
    logits = {"object": torch.randn(2, 3, 5, 6), "part": torch.randn(2, 5, 5, 6)}
    objects, parts = torch.randint(3, (2, 2, 60, 40))
    parts[0, 2:] = 0  # one band alone shows that this image has its parts labelled

    def scores():
        metrics = fx.ObjectPartMetrics(tiny_learner(tmp_path), table)
        with LargestTensor() as largest:
            metrics.on_batch_end(last_output=logits, last_target=[objects, parts], train=False)
            loss = fx.MultiTaskLoss(table)(logits, objects, parts)
        return largest.values, (loss.detach(), metrics.objects.matrix, metrics.parts.matrix)

    held, in_bands = scores()
    for head in logits.values():
        head.requires_grad_()
    held_whole, whole = scores()
    torch.testing.assert_close(in_bands, whole)
    assert held <= objects.numel() < held_whole


@pytest.mark.parametrize("size", [None, 20])
@pytest.mark.parametrize("upernet", [False, True])
def test_a_prediction_never_holds_every_score(upernet, size):
    model = fx.UPerNet(19, "test_resnet", width=8) if upernet else torch.nn.Conv2d(3, 19, 8, 8)
    image = torch.rand(3, 160, 160)
    predictor = fx.Predictor(model, map(str, range(19)), preprocessing=fx.Preprocessing(size=size))
    with LargestTensor() as largest:
        mask = predictor.predict(image)
    assert largest.values < 19 * 160 * 160 / 2
    assert mask.shape == (160, 160)
