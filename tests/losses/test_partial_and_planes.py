"""The losses on classes that overlap, and on the background of a set that lacks some classes."""

import pytest
import torch
import torch.nn.functional as F

import fastai_ext as fx
from fastai_ext.base.targets import PartialLabel


def logits_and_target(high, *shape):
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 4, 5, 6, generator=rng, requires_grad=True)
    return logits, torch.randint(high, (2, *shape, 5, 6), generator=rng)


def test_cross_entropy_of_planes_is_torchs_binary_one():
    logits, target = logits_and_target(2, 4)
    weights, loss = [1.0, 2.0, 3.0, 0.5], 0
    target[0, 1] = 255
    for label, weight in enumerate(weights):
        known = target[:, label] != 255
        truth = target[:, label][known].float()
        each = F.binary_cross_entropy_with_logits(logits[:, label][known], truth, reduction="none")
        loss += (each * (own := 1 + (weight - 1) * truth)).sum() / own.sum() / 4
    ours = fx.CrossEntropyLoss(weight=weights)
    torch.testing.assert_close(ours(logits, target), loss)
    torch.testing.assert_close(ours.probabilities(logits), logits.sigmoid())


def test_a_partial_label_costs_the_probability_of_all_that_it_allows():
    logits, target = logits_and_target(5)
    loss = fx.CrossEntropyLoss()
    loss.partial_labels = {4: PartialLabel([1, 3], 0)}
    probs = logits.softmax(1)
    probs = torch.cat([probs, probs[:, [0, 1, 3]].sum(1, keepdim=True)], 1)
    torch.testing.assert_close(loss(logits, target), F.nll_loss(probs.log(), target))


@pytest.mark.parametrize(
    "loss",
    [fx.CrossEntropyLoss(label_smoothing=0.1), fx.DiceLoss(), fx.FocalLoss(), fx.LovaszLoss()],
)
def test_no_loss_prefers_the_background_to_a_lacking_class(loss):
    logits, target = logits_and_target(1)
    loss.partial_labels = {4: PartialLabel([1], 0)}
    value = loss(logits, target + 4)
    torch.testing.assert_close(value, loss(logits[:, [1, 0, 2, 3]], target + 4))
    assert value < 3
    assert torch.autograd.grad(value, logits)[0][:, 2].sum() > 0
