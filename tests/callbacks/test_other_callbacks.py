"""The driver beside fastai's own callbacks, and beside those that users write."""

import copy
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from fastai.basic_train import LearnerCallback
from fastai.callback import Callback
from fastai.callbacks import CSVLogger
from fastai.torch_core import add_metrics
from fastai.vision import Learner

import fastai_ext as fx
from tests.learners import (
    FailAt,
    Preempted,
    assert_same_run,
    assert_same_weights,
    contents,
    first_logit,
    saved_weights,
    tiny_learner,
)


def run(learn, *callbacks, monitor="valid_loss", **options):
    options = {"epochs": 3, "resume": True, "seed": np.int64(0)} | options
    return fx.fit_and_log(learn, monitor, "run", callbacks=callbacks, **options)


def test_to_fp16_trains_and_resumes_as_autocast_does(tmp_path):
    rounded_alike = tiny_learner(tmp_path / "autocast").to_fp16().to_fp32()
    run(rounded_alike, precision="fp16", clip=0.1, accumulate=2)
    with pytest.raises(Preempted):
        run(tiny_learner(tmp_path / "stock").to_fp16(clip=0.1), FailAt(2), accumulate=2)
    run(learn := tiny_learner(tmp_path / "stock").to_fp16(clip=0.1), accumulate=2)
    assert_same_run(tmp_path / "autocast", tmp_path / "stock")
    assert learn.model[0].weight.dtype == next(iter(learn.data.train_dl))[0].dtype == torch.half


@pytest.mark.parametrize("name", ["Checkpointer", "GradientAccumulation", "GradientNormClipping"])
def test_to_fp16_is_refused_without_the_driver(tmp_path, name):
    learn = tiny_learner(tmp_path).to_fp16()
    callback = getattr(fx, name)(learn, "valid_loss" if name == "Checkpointer" else 2)
    with pytest.raises(fx.InputError, match=f"{name} doesn't work with learn.to_fp16"):
        learn.fit(1, callbacks=[callback])


class Seven(LearnerCallback):
    """A column as fastai's documentation has users write it."""

    _order = -20

    def on_train_begin(self, **kwargs):
        self.learn.recorder.add_metric_names(["seven"])

    def on_epoch_end(self, last_metrics, **kwargs):
        return add_metrics(last_metrics, 7.0)


def test_a_stock_column_keeps_its_place_in_an_epoch_without_validation(tmp_path):
    learn = tiny_learner(tmp_path, metrics=[first_logit])
    result = run(learn, Seven(learn), monitor="first_logit", epochs=2, validate_every=2)
    assert (result.history[0]["first_logit"], result.history[0]["seven"]) == (None, 7)
    assert result.best_epoch == 1


class Teacher(LearnerCallback):
    """Holds a copy of the model, the model's own tensors, an optimizer and counters."""

    def on_train_begin(self, **kwargs):
        self.first = copy.deepcopy(self.learn.model)
        live = self.learn.model[0].state_dict().values()
        self.pairs = [(tensor, tensor.clone()) for tensor in live]
        self.extra = torch.nn.Linear(1, 1)
        self.adam = torch.optim.Adam(self.extra.parameters())
        self.counts = [Counter(), defaultdict(int)]
        self.custom = defaultdict(lambda: 5)

    def on_step_end(self, epoch, **kwargs):
        for live, average in self.pairs:
            average.lerp_(live, 0.1)
        self.extra(torch.ones(1)).square().backward()
        self.adam.step()
        self.adam.zero_grad()
        for counts in (*self.counts, self.custom):
            counts[epoch] += 1


def test_callbacks_start_with_the_loaded_weights(tmp_path):
    best = run(tiny_learner(tmp_path / "a")).best_path
    run(learn := tiny_learner(tmp_path / "b"), teacher := Teacher(learn), load=best)
    assert_same_weights(teacher.first, saved_weights(best))


def test_references_optimizers_and_counters_of_a_callback_resume(tmp_path):
    run(learn := tiny_learner(tmp_path / "whole"), whole := Teacher(learn))
    with pytest.raises(Preempted):
        run(learn := tiny_learner(tmp_path / "broken"), Teacher(learn), FailAt(2))
    run(learn := tiny_learner(tmp_path / "broken"), resumed := Teacher(learn))
    assert_same_weights(resumed.pairs, whole.pairs)
    assert_same_weights(resumed.extra, whole.extra)
    assert resumed.counts == [{0: 4, 1: 4, 2: 4}] * 2
    assert resumed.custom == {0: 9, 1: 9, 2: 9}


class Phases(Callback):
    """Holds a secret, text that comes back to its first value, and a weight that it trains."""

    def __init__(self, token):
        self.headers, self.phase, self.seen = {"Authorization": token, "tries": 3}, "idle", []
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.sgd = torch.optim.SGD([self.weight], 1)

    def on_train_begin(self, **kwargs):
        self.phase = "starting"

    def on_epoch_end(self, **kwargs):
        self.seen.append(self.phase)
        self.phase, self.weight.grad = "idle", torch.ones(())
        self.sgd.step()


def test_a_callback_resumes_without_its_secret_in_any_file(tmp_path):
    run(tiny_learner(tmp_path), Phases("not-a-real-token"), epochs=2)
    assert not any(b"not-a-real-token" in content for content in contents(tmp_path).values())
    run(tiny_learner(tmp_path), resumed := Phases("a-newer-one"))
    assert (resumed.seen, resumed.weight) == (["starting", "idle", "idle"], -3)
    assert resumed.headers["Authorization"] == "a-newer-one"


def test_text_that_has_changed_stays_saved_when_the_same_object_resumes(tmp_path):
    class Thaws(Callback):
        def __init__(self):
            self.phase = "frozen"

        def on_epoch_end(self, epoch, **kwargs):
            self.phase = "thawed" if epoch == 0 else self.phase

    same, fresh = Thaws(), Thaws()
    for epochs, callback in enumerate([same, same, fresh], 1):
        run(tiny_learner(tmp_path), callback, epochs=epochs)
    assert fresh.phase == "thawed"


def test_a_run_that_loads_its_own_name_survives_a_kill_in_its_first_epoch(tmp_path):
    for name in ("whole", "broken"):
        (learn := tiny_learner(tmp_path / name)).model[0].bias.data += 1
        learn.save("run")
    run(tiny_learner(tmp_path / "whole"), load="run")
    with pytest.raises(Preempted):
        run(tiny_learner(tmp_path / "broken"), FailAt(0), load="run")
    run(tiny_learner(tmp_path / "broken"), load="run")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert_same_weights(saved_weights(tmp_path / "whole/run.previous/1/run.pth"), learn.model)


def test_another_function_or_stock_one_cycle_is_refused(tmp_path):
    run(tiny_learner(tmp_path), schedule=lambda step, total: 1.0)
    with pytest.raises(fx.CheckpointError, match=r"the schedule's shape was \[1.0, 1.0, 1.0"):
        run(tiny_learner(tmp_path), schedule=lambda step, total: 1 - step / total)

    def one_cycle(pct_start):
        learn = tiny_learner(tmp_path)
        learn.fit_one_cycle(2, pct_start=pct_start, callbacks=[fx.Checkpointer(learn, resume=True)])

    one_cycle(0.3)
    with pytest.raises(fx.CheckpointError, match=r"pct_start=0\.3.*pct_start=0\.6"):
        one_cycle(0.6)


def test_a_misspelt_monitor_leaves_the_learner_and_its_files_alone(tmp_path):
    (tmp_path / "history.csv").write_text("earlier")
    learn = Learner.mixup(tiny_learner(tmp_path))
    loss_func = learn.loss_func
    with pytest.raises(fx.InputError, match="valid_los"):
        run(learn, CSVLogger(learn), monitor="valid_los")
    assert ((tmp_path / "history.csv").read_text(), learn.loss_func) == ("earlier", loss_func)


class ValidatesEarly(LearnerCallback):
    def on_batch_end(self, train, num_batch, **kwargs):
        if train and num_batch == 1:
            self.learn.validate()


def test_a_callbacks_own_validation_stays_out_of_the_epochs_counts(tmp_path):
    learn = tiny_learner(tmp_path)
    counters = [fx.SegmentationMetrics(learn), fx.ConfusionMatrixClbk(3, ignore_index=255)]
    learn.callbacks += counters
    run(learn, ValidatesEarly(learn), epochs=1)
    labelled = int((learn.data.valid_ds.masks != 255).sum())
    assert [counter.cm.matrix.sum() for counter in counters] == [labelled, labelled]
