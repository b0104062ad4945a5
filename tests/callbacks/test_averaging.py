import copy
import math

import pytest
import torch
from fastai.basic_train import Learner, LearnerCallback, load_learner
from fastai.callback import Callback
from fastai.callbacks import SaveModelCallback
from torch import nn

import fastai_ext as fx
from fastai_ext.checkpoints.format import read_checkpoint
from fastai_ext.loop.average import WeightAverage
from tests.learners import (
    Scripted,
    assert_same_run,
    assert_same_weights,
    saved_weights,
    stock_lists,
    tiny_learner,
)


class Steps(LearnerCallback):
    """Copies the model whenever Adam's own counter says that it has stepped."""

    def __init__(self, learn):
        super().__init__(learn)
        self.models = {}

    def on_step_end(self, **kwargs):
        if state := self.learn.opt.opt.state.get(self.learn.model[-1].weight):
            self.models.setdefault(int(state["step"]), copy.deepcopy(self.learn.model))

    def average(self, decay):
        """Return torch's own average of them, under the documented decay."""

        def mix(average, new, count):
            kept = min(decay, count / (count + 9))
            return kept * average + (1 - kept) * new

        averaged = torch.optim.swa_utils.AveragedModel(self.models[1], avg_fn=mix, use_buffers=True)
        for model in self.models.values():
            averaged.update_parameters(model)
        return floats(averaged.module.state_dict())


def floats(state):
    return {name: value for name, value in state.items() if value.is_floating_point()}


class Overflow(Callback):
    def on_backward_begin(self, iteration, last_loss, **kwargs):
        if iteration in (0, 5):
            last_loss.register_hook(lambda gradient: gradient * math.inf)


@pytest.mark.parametrize(
    ("decay", "more", "n_steps"),
    [
        (0.999, lambda learn: [], 12),
        (0.3, lambda learn: [fx.GradientAccumulation(learn, 3)], 6),
        (0.4, lambda learn: [fx.Autocast(learn, "fp16"), Overflow()], 10),
    ],
)
def test_a_plain_fit_ends_with_the_average_of_its_real_steps(tmp_path, decay, more, n_steps):
    learn = tiny_learner(tmp_path)
    steps = Steps(learn)
    learn.fit(3, 0.05, callbacks=[fx.AveragedWeights(learn, decay), steps, *more(learn)])
    assert len(steps.models) == n_steps
    assert_same_weights(floats(learn.model.state_dict()), steps.average(decay), 1e-6)


def test_the_average_is_scored_and_shipped_and_training_is_untouched(tmp_path):
    def run(name, **options):
        learn = tiny_learner(tmp_path / name)
        column = Scripted(learn, [1, 3, 2])
        options |= {"callbacks": [column], "seed": 0, "channels_last": True, "resume": True}
        return learn, fx.fit_and_log(learn, "score", "run", 3, **options)

    (_, plain), (learn, result) = run("plain"), run("averaged", ema=0.999)
    assert_same_weights(*(saved_weights(each.checkpoint_paths[-1]) for each in (plain, result)))
    losses = [row["valid_loss"] for row in result.history]
    assert losses[2] != plain.history[2]["valid_loss"]
    assert learn.validate()[0] == pytest.approx(losses[2], rel=1e-6)
    assert learn.load("run").validate()[0] == pytest.approx(losses[1], rel=1e-6)

    learn, again = run("again", ema=0.999)
    again.best_path.unlink()
    run("again", ema=0.999)  # rebuilds the best model
    assert_same_run(tmp_path / "averaged", tmp_path / "again")


def test_fastais_saver_keeps_the_average_that_was_scored(tmp_path):
    learn = tiny_learner(tmp_path)
    learn.fit(2, 0.05, callbacks=[fx.AveragedWeights(learn), SaveModelCallback(learn)])
    assert learn.validate()[0] == min(learn.recorder.val_losses)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_validation_that_fails_gives_the_raw_weights_back(tmp_path, error):
    class Fails(Callback):
        def on_batch_end(self, train, **kwargs):
            if not train:
                raise error

    learn = tiny_learner(tmp_path)
    steps = Steps(learn)
    with pytest.raises(error):
        learn.fit(1, callbacks=[fx.AveragedWeights(learn), steps, Fails()])
    assert_same_weights(learn.model, steps.models[4])


def test_frozen_weights_and_other_buffers_are_not_copied(tmp_path):
    learn = tiny_learner(tmp_path)
    learn.model.register_buffer("mask", torch.tensor(-math.inf))
    learn.freeze()
    result = fx.fit_and_log(learn, "valid_loss", epochs=1, ema=0.9)
    averages = read_checkpoint(result.checkpoint_paths[0]).run.shared["average"]["averages"]
    norm = {"1.weight", "1.bias", "1.running_mean", "1.running_var"}
    assert averages.keys() == {*norm, "4.weight", "4.bias"}


@pytest.mark.parametrize("may_overflow", [False, True])
def test_an_update_reads_nothing_on_the_host(may_overflow):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)).to("meta", torch.bfloat16)
    average = WeightAverage(model, 0.9)  # a meta tensor has no value to read
    average.track()
    average.update(torch.tensor(True, device="meta") if may_overflow else None)
    assert [value.dtype for value in average.statistics] == [torch.float32] * 2


def test_it_stays_on_a_learner_through_a_search_and_an_export(tmp_path, scenes):
    data = stock_lists(scenes).databunch(tmp_path, bs=4, num_workers=0)
    learn = Learner(data, nn.Conv2d(3, 6, 1), loss_func=fx.CrossEntropyLoss())
    learn.callbacks.append(fx.AveragedWeights(learn, 0.9))
    before = copy.deepcopy(learn.model)
    learn.lr_find(num_it=3)
    assert_same_weights(learn.model, before)
    learn.fit(1)
    learn.export()
    assert load_learner(tmp_path).callbacks[0].decay == 0.9
    with pytest.raises(fx.InputError, match="twice"):
        fx.fit_and_log(learn, "valid_loss", ema=0.9)


@pytest.mark.parametrize("decay", [0, 1, True, math.nan, "0.9"])
def test_a_wrong_decay_is_refused(tmp_path, decay):
    with pytest.raises(fx.InputError, match="ema.*below 1"):
        fx.fit_and_log(tiny_learner(tmp_path), "valid_loss", ema=decay)
