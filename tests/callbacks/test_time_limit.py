"""`fit_and_log(time=...)`, on a clock that only the batches move."""

import pytest
from fastai.callback import Callback

import fastai_ext as fx
from fastai_ext.base.distributed import get_rank
from fastai_ext.base.durations import seconds_in
from fastai_ext.callbacks import time_limit
from fastai_ext.callbacks.time_limit import Deadline
from tests.learners import FailAt, Preempted, assert_same_run, read_rows, tiny_learner
from tests.processes import run_ranks


class Clock(Callback):
    def __init__(self, pace):
        self.pace, self.now, self.samples = pace, [0.0], []
        self.patch = pytest.MonkeyPatch()

    def on_train_begin(self, **kwargs):
        self.patch.setattr(time_limit, "perf_counter", lambda: self.now[0])

    def on_batch_begin(self, train, last_target, **kwargs):
        self.now[0] += self.pace * train
        self.samples += [mask.numpy().tobytes() for mask in last_target] * train

    def on_train_end(self, **kwargs):
        self.patch.undo()

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def fit(path, clock, *more, seconds=90, epochs=3, workers=0, **options):
    learn = tiny_learner(path, workers=workers)
    options |= {"time": Deadline(seconds, 0), "callbacks": [clock, *more], "resume": True}
    return fx.fit_and_log(learn, "valid_loss", "run", epochs, seed=0, **options)


@pytest.mark.parametrize(("accumulate", "workers"), [(1, 0), (2, 1)])
def test_the_whole_schedule_fills_the_time(tmp_path, accumulate, workers):
    options = {"schedule": fx.Polynomial(), "accumulate": accumulate, "workers": workers}
    result = fit(tmp_path, clock := Clock(1), **options)
    steps = 90 // accumulate
    assert clock.now == [90]
    expected = [fx.Polynomial()(step, steps) for step in range(steps)]
    assert result.rate_factors[4:] == pytest.approx(expected[4:])
    # Passes go on across the epochs' ends, so every sample is seen as often.
    assert {clock.samples[:352].count(sample) for sample in clock.samples} == {22}


@pytest.mark.parametrize("failure", [FailAt(1, 7), FailAt(0, 9)])
def test_a_resumed_run_follows_the_plan_and_not_the_clock(tmp_path, failure):
    options = {"seconds": 900, "checkpoint_every": 4}
    fit(tmp_path / "whole", Clock(20), **options)
    with pytest.raises(Preempted):
        fit(tmp_path / "broken", Clock(20), failure, **options)
    fit(tmp_path / "broken", Clock(1), **options)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_too_short_a_time_is_refused_with_one_that_does(tmp_path):
    with pytest.raises(fx.InputError, match="20 s is too short .* at least 44 s"):
        fit(tmp_path, Clock(10), seconds=20, epochs=1)
    assert len(fit(tmp_path, Clock(10), seconds=44, epochs=1).rate_factors) == 4


def on_a_rank(path):
    assert len(fit(path, Clock(3 + get_rank())).rate_factors) == 30


def test_ranks_agree(tmp_path):
    run_ranks(tmp_path, 2, on_a_rank, tmp_path)
    assert len(read_rows(tmp_path / "run.csv")) == 3


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10m", 600), ("1h30min", 5400), (" 1.5 H", 5400), ("2 minutes", 120), ("90", 90), (0.5, 0.5)],
)
def test_times_as_people_write_them(text, seconds):
    assert seconds_in(text) == seconds


@pytest.mark.parametrize("text", ["", "0s", "-1m", "10x", "1:30", "nan", True])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(fx.InputError, match="no length of time"):
        seconds_in(text)
