import pytest
import torch
import torch.nn.functional as F
from segmentation_models_pytorch import losses as smp

import fastai_ext as fx

WEIGHT = torch.tensor([1.0, 2.0, 0.5, 3.0, 1.5])
SMP = {"mode": "multiclass", "ignore_index": 255}
TORCH = {"ignore_index": 255, "weight": WEIGHT}
ORACLES = {
    "plain": (fx.CrossEntropyLoss(), torch.nn.CrossEntropyLoss(ignore_index=255)),
    "weighted and smoothed": (
        fx.CrossEntropyLoss(weight=WEIGHT, label_smoothing=0.1),
        torch.nn.CrossEntropyLoss(**TORCH, label_smoothing=0.1),
    ),
    "mined": (
        fx.CrossEntropyLoss(hardest=0.25),
        lambda x, y: (
            F.cross_entropy(x, y, ignore_index=255, reduction="none")[y != 255].topk(48)[0].mean()
        ),
    ),
    "dice": (fx.DiceLoss(), smp.DiceLoss(**SMP)),
    "smoothed dice": (fx.DiceLoss(smooth=1), smp.DiceLoss(**SMP, smooth=1)),
    "focal": (fx.FocalLoss(), smp.FocalLoss(**SMP)),
    "balanced focal": (
        fx.FocalLoss(gamma=0.5, alpha=0.25),
        smp.FocalLoss(**SMP, gamma=0.5, alpha=0.25),
    ),
    "lovasz": (fx.LovaszLoss(), smp.LovaszLoss(**SMP)),
    "counted lovasz": (fx.LovaszLoss(bins=2**19), smp.LovaszLoss(**SMP)),
    "sum": (
        fx.WeightedSum((2, fx.DiceLoss()), (0.5, fx.LovaszLoss())),
        lambda x, y: 2 * smp.DiceLoss(**SMP)(x, y) + 0.5 * smp.LovaszLoss(**SMP)(x, y),
    ),
}


@pytest.mark.parametrize("name", ORACLES)
def test_values_and_gradients_match_the_oracle_on_coarser_logits(name):
    ours, oracle = ORACLES[name]
    logits, target = torch.randn(2, 5, 5, 6, requires_grad=True), torch.randint(4, (2, 10, 12))
    target[:, :2] = 255
    value = ours(logits, target[:, None].to(torch.uint8))
    expected = oracle(F.interpolate(logits, (10, 12), mode="bilinear"), target)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (value, expected)))


@pytest.mark.parametrize("name", ORACLES)
def test_a_batch_with_every_pixel_ignored_gives_a_zero_with_a_gradient(name):
    logits = torch.randn(2, 5, 4, 4, requires_grad=True)
    loss = ORACLES[name][0](logits, torch.full((2, 4, 4), 255))
    loss.backward()
    assert loss == 0
    assert torch.equal(logits.grad, torch.zeros_like(logits))


@pytest.mark.parametrize("bins", [4, 32, 1024])
@pytest.mark.parametrize("sharpness", [0.1, 3, 100])
def test_the_counted_lovasz_loss_is_within_a_bin_of_the_exact_one(bins, sharpness):
    logits, target = sharpness * torch.randn(2, 5, 30, 30), torch.randint(4, (2, 30, 30))
    logits += sharpness * F.one_hot(target, 5).permute(0, 3, 1, 2)
    target[:, :4] = 255
    shortfall = smp.LovaszLoss(**SMP)(logits, target) - fx.LovaszLoss(bins=bins)(logits, target)
    assert -1e-5 < shortfall < 1 / bins
    assert fx.LovaszLoss(bins=bins)(logits * torch.nan, target).isnan()


def test_mistakes_are_named():
    logits = torch.zeros(1, 3, 2, 2)
    with pytest.raises(fx.InputError, match="label 7.*ignore_index=7"):
        fx.DiceLoss()(logits, torch.full((1, 2, 2), 7))
    with pytest.raises(fx.InputError, match="5 class weights.*3 classes"):
        fx.CrossEntropyLoss(weight=WEIGHT)(logits, torch.zeros(1, 2, 2))
    with pytest.raises(fx.InputError, match="one ignore_index"):
        fx.WeightedSum((1, fx.DiceLoss(ignore_index=9)), (1, fx.DiceLoss(ignore_index=0)))


def test_dice_does_not_drift_over_many_pixels():
    logits = torch.tensor([2.2, 0.0]).view(1, 2, 1, 1).expand(1, 2, 2048, 2048).requires_grad_()
    right = torch.sigmoid(torch.tensor(2.2)).item()
    loss = fx.DiceLoss()(logits, torch.zeros(1, 2048, 2048, dtype=torch.long))
    assert loss.item() == pytest.approx((1 - 2 * right / (1 + right)) / 2, rel=1e-4)


def test_without_an_ignore_label_torchs_is_refused_too():
    with pytest.raises(fx.InputError, match="label -100"):
        fx.CrossEntropyLoss(ignore_index=None)(torch.zeros(1, 3, 1, 2), torch.tensor([[[0, -100]]]))
