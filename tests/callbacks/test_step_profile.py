"""The profile charges each delay to its own part. Its clock here moves only by those delays."""

import json
from types import SimpleNamespace

import pytest
import torch
from fastai.basic_train import load_learner
from fastai.callback import Callback
from fastai.vision import Learner

import fastai_ext as fx
from fastai_ext.callbacks import step_profile
from fastai_ext.callbacks.step_profile import StepProfile
from fastai_ext.loop import stopwatch
from fastai_ext.loop.average import WeightAverage
from tests.learners import FailAt, Preempted, assert_same_weights, stock_lists, tiny_learner


@pytest.fixture
def delayed(monkeypatch):
    """Return a decorator that makes a function take so many seconds."""
    clock = [0.0]
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: clock[0])

    def delayed(seconds, function=lambda *args, **kwargs: None):
        def slow(*args, **kwargs):
            clock[0] += seconds
            return function(*args, **kwargs)

        return slow

    return delayed


@pytest.mark.parametrize("driver", [False, True])
def test_each_delay_is_charged_to_its_part(tmp_path, monkeypatch, delayed, driver):
    class Slow(Callback):
        on_batch_begin, on_step_end, on_epoch_end = delayed(2), delayed(3), delayed(8)

    class SlowSGD(torch.optim.SGD):
        step = delayed(7)

    learn = tiny_learner(tmp_path, n_val=4, opt_func=SlowSGD)
    loader = learn.data.train_dl
    loader.dl.collate_fn = delayed(30, loader.dl.collate_fn)
    loader.tfms = [delayed(1, lambda batch: batch)]
    monkeypatch.setattr(step_profile, "to_device", delayed(0.5, step_profile.to_device))
    monkeypatch.setattr(WeightAverage, "update", delayed(9))
    learn.model.register_forward_hook(delayed(11))
    learn.model[0].weight.register_hook(delayed(13))
    learn.loss_func = delayed(4, learn.loss_func)
    profile = StepProfile(learn)
    callbacks = [profile, Slow(), fx.AveragedWeights(learn)]
    if driver:
        fx.fit_and_log(learn, "valid_loss", epochs=2, callbacks=callbacks)
    else:
        learn.fit(2, callbacks=callbacks)

    a_step = {"waiting for data": 30, "copy to device": 0.5, "batch transforms": 1, "forward": 11}
    a_step |= {"loss": 4, "backward": 13, "optimizer": 7, "Slow": 5 + 8 / 4, "AveragedWeights": 9}
    expected = {part: 8 * seconds for part, seconds in a_step.items()}
    expected["validation"] = 2 * (2 + 11 + 4)
    assert {part: seconds for part, seconds in profile.table.items() if seconds} == expected
    assert "The largest part is waiting for data, with 35%" in str(profile)
    assert "num_workers" in str(profile)
    assert (profile.steps, profile.peak_memory > 50 << 20) == (8, True)
    assert "proc_batch" not in vars(loader)


def test_a_failed_fit_has_a_profile_and_a_validation_leaves_it(tmp_path):
    learn = tiny_learner(tmp_path)
    learn.callbacks.append(profile := StepProfile(learn))
    assert "no step" in str(profile)
    with pytest.raises(Preempted):
        learn.fit(1, callbacks=[FailAt(0, 2)])
    table = dict(profile.table)
    learn.validate()
    assert (profile.steps, profile.table) == (2, table)
    assert "proc_batch" not in vars(learn.data.train_dl)


@pytest.mark.parametrize(("n_train", "traced"), [(4, 2), (16, 3)])
def test_a_trace_holds_a_few_steps_and_changes_nothing(tmp_path, n_train, traced):
    learners = [tiny_learner(tmp_path / name, n_train=n_train, n_val=0) for name in "ab"]
    path = tmp_path / "new" / "trace.json"
    for learn, callbacks in zip(
        learners, ([], [StepProfile(learners[1], trace=path)]), strict=True
    ):
        fx.fit_and_log(learn, "train_loss", epochs=2, seed=0, callbacks=callbacks)
    names = [event.get("name", "") for event in json.loads(path.read_text())["traceEvents"]]
    assert sum(name.startswith("Optimizer.step") for name in names) == traced
    assert_same_weights(*(learn.model for learn in learners))


def test_a_learner_is_exported_with_its_profile(tmp_path, scenes):
    data = stock_lists(scenes).databunch(tmp_path, bs=4, num_workers=0)
    learn = Learner(data, torch.nn.Conv2d(3, data.c, 1), loss_func=fx.CrossEntropyLoss())
    learn.callbacks.append(profile := StepProfile(learn))
    learn.fit(1)
    learn.export()
    assert load_learner(tmp_path).callbacks[0].table == profile.table


def test_events_are_read_only_once_the_gpu_has_passed_them(monkeypatch):
    gpu = SimpleNamespace(now=0, times=iter([0, 1000, 3000, 7000]))

    class Event:
        def __init__(self, enable_timing):
            self.time = next(gpu.times)

        def query(self):
            return self.time <= gpu.now

        def elapsed_time(self, end):
            assert end.query()
            return end.time - self.time

    stream = SimpleNamespace(
        record_event=lambda it: it, synchronize=lambda: vars(gpu).update(now=9999)
    )
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    watch, gpu.now = stopwatch.Stopwatch(torch.device("cuda")), 2000
    for part in "aba":
        watch.switch(part)
    watch.add_up()
    assert watch.seconds == {"a": 1}
    watch.stop()
    assert watch.seconds == {"a": 5, "b": 2}


@pytest.mark.cuda
def test_on_cuda_the_time_goes_to_the_part_that_kept_the_gpu_busy(tmp_path):
    learn = tiny_learner(tmp_path, n_train=64, n_val=0, device="cuda")
    learn.fit(1)
    learn.model.register_forward_hook(lambda *_: torch.cuda._sleep(10**8))
    learn.fit(1, callbacks=[profile := StepProfile(learn)])
    assert profile.table["forward"] > 10 * profile.table["loss"]  # where the host waits for it
    assert profile.peak_memory == torch.cuda.max_memory_allocated()
