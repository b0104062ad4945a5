import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import fastai_ext as fx
from fastai_ext.base.counting import histogram


@given(st.integers(1, 20), st.integers(1, 3000))
def test_counts_and_sums_are_numpys(n_slots, n_values):
    slots, amounts = torch.randint(n_slots, (3, n_values)), torch.rand(3, n_values)
    for weights in (None, amounts, amounts > 0.5):
        flat = None if weights is None else weights.flatten()
        wanted = np.bincount(slots.flatten(), flat, minlength=n_slots)
        np.testing.assert_allclose(histogram(slots, n_slots, weights), wanted, rtol=1e-12)


def test_dice_does_not_drift_over_many_pixels():
    logits = torch.tensor([2.2, 0.0]).view(1, 2, 1, 1).expand(1, 2, 2048, 2048).requires_grad_()
    right = torch.sigmoid(torch.tensor(2.2)).item()
    loss = fx.DiceLoss()(logits, torch.zeros(1, 2048, 2048, dtype=torch.long))
    assert loss.item() == pytest.approx((1 - 2 * right / (1 + right)) / 2, rel=1e-4)


class Crowding(TorchDispatchMode):
    """Find the most of 32 neighbouring adds, a GPU's warp, that go to one address."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.rstrip("_") in ("index_add", "scatter_add"):
            warps = args[2].reshape(-1, 32)
            self.most = max(self.most, int((warps[:, :, None] == warps[:, None]).sum(2).max()))
        return func(*args, **(kwargs or {}))


def test_neighbouring_pixels_never_add_to_one_address():
    target = torch.ones(2, 128, 128, dtype=torch.long)
    confident = torch.tensor([0.0, 20.0, 0.0]).view(1, 3, 1, 1).expand(2, 3, 128, 128)
    table = fx.PartTable({1: [0, 1, 2]}, n_objects=3)
    with Crowding() as crowding:
        fx.WeightedSum((1, fx.DiceLoss()), (1, fx.LovaszLoss(bins=16)))(confident, target)
        fx.MultiTaskLoss(table)({"object": confident, "part": confident}, target, target)
        fx.ConfusionMatrix(3)._count_on_device(target.flatten(), target.flatten())
    assert crowding.most == 1
