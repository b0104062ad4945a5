"""A batch that doesn't fit is split, and the run is the one that it would have been."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback import Callback
from torch import nn

import fastai_ext as fx
from tests.learners import (
    Cramped,
    FailAt,
    Preempted,
    assert_same_run,
    assert_same_weights,
    first_logit,
    saved_weights,
    tiny_learner,
)
from tests.loop import ranks
from tests.processes import run_ranks

pytestmark = pytest.mark.usefixtures("quick_collection")


class Witness(Callback):
    """Counts each hook's calls, by the number of samples that it saw."""

    def __init__(self):
        self.calls = Counter()
        for hook in ("loss_begin", "backward_begin", "backward_end", "batch_end"):
            setattr(self, f"on_{hook}", lambda hook=hook, **state: self.count(hook, **state))

    def count(self, hook, last_output, last_target, **state):
        self.calls[hook, len(last_output), len(last_target)] += 1


class Penalty(Callback):
    """Adds to the loss what it took from the output."""

    def on_loss_begin(self, last_output, **kwargs):
        self.size = last_output.square().mean()

    def on_backward_begin(self, last_loss, **kwargs):
        return {"last_loss": last_loss + self.size}


def own_loss(logits, target):
    return F.cross_entropy(logits, target[:, 0], ignore_index=255)


def fit(learn, *callbacks, epochs=2, **options):
    options = {"lr": 0.05, "seed": 0, "resume": True, **options}
    return fx.fit_and_log(learn, "valid_loss", "run", epochs, callbacks=callbacks, **options)


def plain_learner(path, **options):
    options |= {"opt_func": torch.optim.SGD, "metrics": [first_logit]}  # Adam would hide a factor
    return tiny_learner(path, bs=7, n_train=21, n_val=9, plain=True, **options)


def assert_alike(learners, results, tolerance=1e-6):
    assert_same_weights(*(learn.model for learn in learners), tolerance)
    torch.testing.assert_close(
        *(learn.recorder.losses for learn in learners), atol=tolerance, rtol=0
    )
    for one, other in zip(*(result.history for result in results), strict=True):
        assert one | {"time": 0} == pytest.approx(other | {"time": 0}, abs=tolerance)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (own_loss, {}),
        (fx.WeightedSum((1, fx.CrossEntropyLoss()), (1, fx.DiceLoss())), {"accumulate": 2}),
        (fx.CrossEntropyLoss(), {"precision": "fp16", "clip": 0.1}),
    ],
    ids=["own loss", "accumulated sum", "fp16"],
)
@pytest.mark.filterwarnings("ignore:precision is fp16")
def test_a_split_run_equals_an_unsplit_one(tmp_path, capsys, where, loss, options):
    learners = [plain_learner(tmp_path / name, loss_func=loss) for name in "ab"]
    learners[1].model[1] = cramped = Cramped(2, where, from_call=2)
    witnesses = [Witness(), Witness()]
    results = [
        fit(learn, witness, Penalty(), **options)
        for learn, witness in zip(learners, witnesses, strict=True)
    ]
    assert_alike(learners, results, 1e-3 if "precision" in options else 1e-6)
    assert witnesses[0].calls == witnesses[1].calls
    assert cramped.failures == (4 if where == "forward" else 2)  # 7 and 4, also in validation
    assert capsys.readouterr().out.count("Ran out of memory in training") == 1
    assert "forward" not in vars(learners[1].model)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]), ignore_index=255),
        fx.WeightedSum((1, fx.CrossEntropyLoss(weight=[1.0, 5.0, 0.2])), (2, fx.FocalLoss())),
    ],
    ids=["torch's", "a sum"],
)
def test_a_loss_that_doesnt_fit_is_split_too(tmp_path, loss):
    def run(name):
        learn = plain_learner(tmp_path / name, loss_func=loss)
        for dataset in (learn.data.train_ds, learn.data.valid_ds):
            dataset.masks = dataset.masks[:, 0]
            dataset.masks[3] = 255
        return learn, fit(learn, accumulate=2)

    whole, cramped = run("whole"), Cramped(1, "forward")
    for layer in loss.modules():
        layer.register_forward_pre_hook(lambda layer, inputs: [cramped(inputs[0]), None][1])
    assert_alike(*zip(whole, run("split"), strict=True))
    assert cramped.failures


@dataclass
class Output:
    logits: torch.Tensor
    penalty: torch.Tensor


class Moody(nn.Sequential):
    """Draws on Python's generator, and notes whether each backward pass met its own forward."""

    def forward(self, x):
        logits = super().forward(x)
        drawn = torch.tensor(random.random())
        logits = logits + 0 * (logits.mean() * drawn)
        self.draws.append(float(drawn))
        return Output(logits, logits.square().mean())


def test_outputs_are_joined_by_their_fields_and_random_numbers_repeat(tmp_path):
    def loss(output, target):
        return own_loss(output.logits, target) + output.penalty

    learners = [plain_learner(tmp_path / name, loss_func=loss) for name in "ab"]
    for learn, limit in zip(learners, (7, 4), strict=True):
        learn.model = Moody(learn.model[0], Cramped(limit, "forward"), learn.model[2])
        learn.model.draws, learn.metrics = [], []
    assert_alike(learners, [fit(learn, epochs=1) for learn in learners])
    assert set(Counter(learners[1].model.draws[:12]).values()) == {2}


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_batch_norm_gets_two_samples_or_more_and_counts_each_once(tmp_path, where):
    learn = tiny_learner(tmp_path, bs=7, n_train=14)
    learn.model[2] = cramped = Cramped(3, where)
    fit(learn, epochs=1)
    assert min(cramped.sizes) == 2
    assert learn.model[1].num_batches_tracked == 2 * 3  # each batch as 3, 2 and 2


@pytest.mark.slow
def test_a_compiled_model_is_split_into_uneven_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    learners = [plain_learner(tmp_path / name) for name in "ab"]
    learners[1].model[1] = Cramped(4, "forward")
    results = [fit(learn, epochs=1, compile=learn is learners[1]) for learn in learners]
    assert_alike(learners, results)


@pytest.mark.parametrize(("plain", "least"), [(True, 1), (False, 2)])
def test_where_the_least_piece_doesnt_fit_the_error_says_what_to_lower(tmp_path, plain, least):
    learn = tiny_learner(tmp_path, plain=plain)
    learn.model[1 if plain else 2] = Cramped(least - 1, "backward")
    with pytest.raises(fx.ResourceError, match=f"8x8, even with {least} sample.*Lower the crop"):
        fit(learn)
    assert all(parameter.requires_grad for parameter in learn.model.parameters())


def test_validation_is_split_by_itself(tmp_path, capsys):
    learners = [plain_learner(tmp_path / name) for name in "ab"]
    cramped = Cramped(1, "forward")
    learners[1].model[1].register_forward_hook(
        lambda layer, inputs, output: None if layer.training else cramped(output)
    )
    assert_alike(learners, [fit(learn) for learn in learners], 1e-6)
    assert (
        capsys.readouterr().out.count("in validation, so batches are split into pieces of 1") == 1
    )


def test_a_recurrent_model_is_not_split(tmp_path):
    learn = tiny_learner(tmp_path, plain=True)
    learn.model[1], learn.model.reset = Cramped(2, "forward"), lambda: None
    with pytest.raises(fx.ResourceError, match="Lower the batch size"):
        fit(learn)


def test_a_resumed_run_keeps_its_split(tmp_path):
    for name, failures in [("whole", []), ("broken", [FailAt(1, 2)]), ("broken", [])]:
        learn = tiny_learner(tmp_path / name)
        learn.model[2] = cramped = Cramped(2, "forward")
        with suppress(Preempted):
            fit(learn, *failures, checkpoint_every=1)
    assert cramped.failures == 0
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_ranks_stay_in_step_when_one_runs_out(tmp_path):
    outputs = [rank.output for rank in run_ranks(tmp_path, 2, ranks.short_of_memory, tmp_path)]
    assert [output.count("Ran out of memory") for output in outputs] == [len(ranks.SHORTAGES), 0]
    learn = tiny_learner(tmp_path, bs=8, plain=True)
    learn.data.train_ds.masks[learn.data.train_ds.masks == 255] = 0
    fx.fit_and_log(learn, "valid_loss", "run", 2, seed=0)
    for where, accumulate in ranks.SHORTAGES:
        split = saved_weights(tmp_path / f"{where}{accumulate}" / "models" / "run_1.pth")
        assert_same_weights(learn.model, split, 1e-6)


@pytest.mark.cuda
def test_a_real_shortage_on_cuda_is_survived(tmp_path):
    class Hungry(nn.Module):
        def forward(self, x):
            torch.empty(
                len(x) * int(0.3 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda"
            )
            return x.relu()

    learners = [plain_learner(tmp_path / name, device="cuda") for name in "ab"]
    learners[1].model[1] = Hungry()
    assert_alike(learners, [fit(learn) for learn in learners], 1e-3)
