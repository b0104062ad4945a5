import math

import pytest
import torch
from fastai.callback import Callback
from fastai.layers import CrossEntropyFlat

import fastai_ext as fx
from tests.learners import Scripted, assert_same_weights, tiny_learner

LOSSES = {
    "ignored pixels": CrossEntropyFlat(axis=1, ignore_index=255),
    "class weights": fx.CrossEntropyLoss(weight=[1.0, 5.0, 0.2]),
    "focal": fx.FocalLoss(),
    "a sum of losses": fx.WeightedSum(
        (1, fx.CrossEntropyLoss(weight=[1.0, 5.0, 0.2])), (3, fx.WeightedSum((2, fx.FocalLoss())))
    ),
    "summed": CrossEntropyFlat(axis=1, ignore_index=255, reduction="sum"),
    "a plain mean": lambda logits, target: logits.square().mean(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_accumulation_equals_the_larger_batch(tmp_path, loss):
    options = {"plain": True, "n_train": 14, "loss_func": LOSSES[loss], "opt_func": torch.optim.SGD}
    large, small = (tiny_learner(tmp_path / str(bs), bs=bs, **options) for bs in (6, 2))
    for learn, accumulate in ((large, 1), (small, 3)):
        learn.data.train_dl = learn.data.train_dl.new(drop_last=False)  # the last step is short
        fx.fit_and_log(
            learn,
            "valid_loss",
            epochs=2,
            lr=1e-3 if loss == "summed" else 0.5,
            seed=1,
            accumulate=accumulate,
        )
    assert_same_weights(large.model, small.model, 1e-6)


def test_accumulation_moves_by_the_sum_of_what_each_term_alone_gives(tmp_path):
    def step(loss):
        learn = tiny_learner(tmp_path, bs=2, n_train=6, plain=True, opt_func=torch.optim.SGD)
        learn.loss_func, loader, start = loss, learn.data.train_dl, learn.model[0].weight.clone()
        torch.manual_seed(0)
        learn.fit(1, 1.0, wd=0, callbacks=[fx.GradientAccumulation(learn, 3)])
        assert learn.data.train_dl is loader
        return learn.model[0].weight - start, torch.stack(learn.recorder.losses)

    terms = [fx.CrossEntropyLoss(weight=[1.0, 5.0, 0.2]), fx.DiceLoss()]
    together = step(fx.WeightedSum((1, terms[0]), (2, terms[1])))
    for both, first, second in zip(together, *map(step, terms), strict=True):
        torch.testing.assert_close(both, first + 2 * second)
    assert [term.gradient_scale for term in terms] == [None, None]


class Norms(Callback):
    def __init__(self, learn, order):
        self.model, self._order, self.seen = learn.model, order, []

    def on_backward_end(self, **kwargs):
        self.named = {
            name: float(weight.grad.norm()) for name, weight in self.model.named_parameters()
        }
        self.seen.append(math.hypot(*self.named.values()))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_clipping_logs_the_true_norm_and_names_the_largest(tmp_path, precision):
    learn = tiny_learner(tmp_path)
    before, clipping, after = (
        Norms(learn, -16),
        fx.GradientNormClipping(learn, 0.01),
        Norms(learn, 0),
    )
    result = fx.fit_and_log(
        learn, "valid_loss", epochs=1, precision=precision, callbacks=[before, clipping, after]
    )
    assert result.history[0]["grad_norm"] == pytest.approx(sum(before.seen) / 4)
    assert 0.1 < before.seen[0] < 10  # unscaled
    assert after.seen == pytest.approx([0.01] * 4, rel=1e-3)
    assert [name for name, _ in clipping.largest(2)] == sorted(before.named, key=before.named.get)[
        :-3:-1
    ]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32_and_loads_in_a_plain_learner(tmp_path, precision):
    exact, mixed, dtypes = tiny_learner(tmp_path / "a"), tiny_learner(tmp_path), set()
    mixed.model[0].register_forward_hook(lambda layer, inputs, output: dtypes.add(output.dtype))
    results = [
        fx.fit_and_log(learn, "valid_loss", epochs=3, seed=0, accumulate=2, **options)
        for learn, options in (
            (exact, {}),
            (mixed, {"precision": precision, "channels_last": True}),
        )
    ]
    assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert results[1].best_score == pytest.approx(results[0].best_score, abs=0.03)
    assert "forward" not in vars(mixed.model)
    assert mixed.model[0].weight.is_contiguous()
    plain = tiny_learner(tmp_path).load("bestmodel_2")
    assert_same_weights(plain.model, mixed.model)
    plain.fit(1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_weight_decay_applies_to_trainable_weights_only(tmp_path, precision):
    learn = tiny_learner(tmp_path, plain=True, loss_func=lambda logits, target: 0 * logits.sum())
    learn.freeze()
    before = {key: value.clone() for key, value in learn.model.state_dict().items()}
    fx.fit_and_log(
        learn, "valid_loss", epochs=1, lr=0.1, wd=1, no_one_cycle=True, precision=precision
    )
    expected = {
        key: value * (1 if key.startswith("0.") else 0.9**4) for key, value in before.items()
    }
    assert_same_weights(learn.model, expected, 1e-7)


def test_early_stopping_waits_for_its_patience_and_stays_stopped(tmp_path):
    def run():
        learn = tiny_learner(tmp_path)
        scores = Scripted(learn, [1, 0, 2, 2, math.nan, 1, 9, 9])
        return fx.fit_and_log(learn, "score", epochs=8, patience=2, resume=True, callbacks=[scores])

    for result in (run(), run()):
        assert (len(result.history), result.best_epoch) == (6, 2)
