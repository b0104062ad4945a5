import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import fastai_ext as fx
from tests.learners import assert_same_weights, tiny_learner


def torch_rates(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize("pct_start", [0.3, 0.0, 1.0])
def test_one_cycle_is_fastais(tmp_path, pct_start):
    stock, ours = (tiny_learner(tmp_path, plain=True, n_train=4) for _ in range(2))
    stock.fit_one_cycle(9, slice(1e-3, 1e-2), pct_start=pct_start)
    fx.fit_and_log(ours, "valid_loss", epochs=9, lr=slice(1e-3, 1e-2), pct_start=pct_start)
    np.testing.assert_allclose(ours.recorder.lrs, stock.recorder.lrs)
    np.testing.assert_allclose(ours.recorder.moms, stock.recorder.moms)
    assert_same_weights(ours.model, stock.model, 1e-6)


def test_polynomial_and_cosine_are_torchs_after_their_warm_up():
    polynomial = [fx.Polynomial(warmup=0.2)(step, 20) for step in range(20)]
    decay = torch_rates(lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 16, 0.9), 16)
    np.testing.assert_allclose(polynomial, [0.25, 0.5, 0.75, 1, *decay])
    cosine = [fx.FlatCosine(hold=0.5, floor=0.1)(step, 20) for step in range(20)]
    fall = torch_rates(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10, 0.1), 10)
    np.testing.assert_allclose(cosine, [1] * 10 + fall)


@pytest.mark.parametrize("schedule", [fx.Polynomial(), fx.FlatCosine(floor=0.1), fx.Flat(warmup=1)])
def test_schedules_keep_the_ratio_of_the_layer_groups(tmp_path, schedule):
    learn = tiny_learner(tmp_path)
    learn.fit(2, slice(1e-4, 1e-2), callbacks=[fx.ScheduleLR(learn, schedule)])
    rates = [group["lr"] for group in learn.opt.param_groups[::2]]
    assert rates == pytest.approx([1e-4 * schedule(7, 8), 1e-2 * schedule(7, 8)])


def test_a_fraction_out_of_range_is_refused():
    fractions = {
        fx.OneCycle: ["pct_start"],
        fx.Flat: ["warmup"],
        fx.FlatCosine: ["warmup", "hold", "floor"],
        fx.Polynomial: ["warmup", "floor"],
    }
    for schedule, names in fractions.items():
        for name in names:
            with pytest.raises(fx.InputError, match=f"{name}.*1.5"):
                schedule(**{name: 1.5})
