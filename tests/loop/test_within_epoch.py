import os
import signal
import time
from collections import defaultdict

import pytest
import torch
from fastai.basic_train import LearnerCallback
from fastai.callback import Callback, SmoothenValue
from fastai.callbacks import SaveModelCallback
from fastai.torch_core import add_metrics, get_model

import fastai_ext as fx
from fastai_ext.checkpoints.format import read_checkpoint
from fastai_ext.checkpoints.policy import checkpoint_interval
from fastai_ext.loop import interruption, saver
from tests.learners import (
    FailAt,
    Pixels,
    Preempted,
    assert_same_run,
    assert_same_weights,
    contents,
    tiny_learner,
)
from tests.processes import run_ranks


class TrainingScores(fx.LearnerMetrics):
    """Counts the training batches, in the ways that users do."""

    def __init__(self, learn):
        super().__init__(learn, ["total", "mean", "smooth", "accuracy"])

    def _reset(self):
        self.total, self.smooth, self.means = 0, SmoothenValue(0.5), defaultdict(fx.RunningAverage)
        self.cm = fx.ConfusionMatrix(3, ignore_index=255)

    def on_backward_begin(self, last_loss, last_output, last_target, **kwargs):
        self.total = self.total + last_loss
        self.smooth.add_value(last_loss.item())
        self.means["loss"].update(last_loss)
        self.cm.update(last_output.argmax(1), last_target)

    def on_epoch_end(self, last_metrics, **kwargs):
        means = [self.total.item(), self.means["loss"].value, self.smooth.smooth]
        return add_metrics(last_metrics, [*means, self.cm.pixel_accuracy])


class Curriculum(LearnerCallback):
    """Changes itself, the model and the weights as each epoch begins."""

    stage = 0

    def on_epoch_begin(self, **kwargs):
        self.stage += 1
        model = get_model(self.learn.model)
        model[3].p = 0.1 * self.stage + 0.1 * float(torch.rand(()))
        model[0].bias.data += 0.01


class Trained(Callback):
    def __init__(self):
        self.positions = []

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    def on_backward_begin(self, epoch, num_batch, **kwargs):
        self.positions.append((epoch, num_batch))


def run(path, *callbacks, epochs=2, n_train=28, **options):
    """Train epochs of 7 batches and 4 steps, with all that has state."""
    loss = fx.WeightedSum((1, fx.CrossEntropyLoss()), (1, fx.DiceLoss()))
    learn, trained = tiny_learner(path, n_train=n_train, n_val=4, loss_func=loss), Trained()
    confusion = fx.ConfusionMatrixClbk(3, ignore_index=255, include_train=True)
    own = [TrainingScores(learn), Curriculum(learn), confusion, trained, *callbacks]
    options = {"accumulate": 2, "clip": 0.1, "ema": 0.9, "resume": True, "seed": 0, **options}
    learn.result = fx.fit_and_log(learn, "valid_loss", "run", epochs, callbacks=own, **options)
    learn.positions, learn.counts = trained.positions, confusion.matrix
    return learn


def interrupt(path, *position, **options):
    with pytest.raises(Preempted):
        run(path, FailAt(*position), **{"checkpoint_every": 1, **options})


def names(path):
    return sorted(file.name for file in contents(path / "models"))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize(
    ("failure", "every", "first"),
    [((0, 5), 1, 4), ((1, 5), 3, 7 + 4), ((1, 3), 3, 7), ((1, "validation"), 2, 14)],
)
def test_only_what_was_left_is_fetched_and_trained(
    tmp_path, whole, monkeypatch, failure, every, first
):
    interrupt(tmp_path, *failure, checkpoint_every=every)
    fetched, fetch = [], Pixels.__getitem__
    monkeypatch.setattr(Pixels, "__getitem__", lambda *args: fetched.append(args) or fetch(*args))
    learn = run(tmp_path)
    assert learn.positions == whole.positions[first:]
    n_fetched = sum(dataset is learn.data.train_ds for dataset, _ in fetched)
    assert n_fetched == 4 * len(learn.positions) + 2 * 16  # those tell that the data is the same
    assert_same_run(whole.path, tmp_path)
    assert_same_weights(learn.model, whole.model)
    assert learn.result.rate_factors == whole.result.rate_factors
    assert (learn.counts == whole.counts).all()
    for name in ("losses", "lrs", "moms"):
        assert vars(learn.recorder)[name][-7:] == vars(whole.recorder)[name][-7:]
    assert names(tmp_path) == names(whole.path)


def test_times_and_fastais_trackers_go_on_when_only_validation_is_left(tmp_path):
    def fit(*callbacks):
        learn = tiny_learner(tmp_path)
        own = [fx.DataTime(learn, unit="s"), fx.ImagesPerSecond(learn), SaveModelCallback(learn)]
        options = {"resume": True, "checkpoint_every": 4, "callbacks": [*own, *callbacks]}
        return fx.fit_and_log(learn, "valid_loss", "run", 1, **options).history[0]

    with pytest.raises(Preempted):
        fit(FailAt(0, "validation"))
    saved = read_checkpoint(tmp_path / "models" / "run.within_epoch.pth").run
    before, row = saved.ranks[0], fit()
    assert row["time"] > before["progress"]["seconds"] > 0
    assert row["data_time_s"] > before["fastai_ext DataTime 1"]["seconds"] > 0
    assert row["images_per_s"] == 16 / before["fastai_ext ImagesPerSecond 1"]["seconds"]


def test_there_is_one_such_save_and_it_displaces_no_epoch(tmp_path):
    interrupt(tmp_path, 1, 6, keep=1)
    assert names(tmp_path) == ["run.pth", "run.within_epoch.pth", "run_0.pth"]
    tiny_learner(tmp_path).load("run.within_epoch")
    run(tmp_path, resume=False)
    assert (tmp_path / "run.previous" / "1" / "run.within_epoch.pth").exists()


def test_a_save_that_its_epoch_has_overtaken_is_cleared(tmp_path, whole):
    interrupt(tmp_path, 0, 3)
    stale = (path := tmp_path / "models" / "run.within_epoch.pth").read_bytes()
    interrupt(tmp_path, 1, 0)
    path.write_bytes(stale)
    path.with_name(f".{path.name}.7.partial").touch()
    assert run(tmp_path).positions == whole.positions[7:]
    assert sorted(file.name for file in contents(tmp_path)) == sorted(
        file.name for file in contents(whole.path)
    )


def test_it_is_lengthened_or_loses_samples_within_an_epoch(tmp_path):
    interrupt(tmp_path, 1, 5)
    with pytest.warns(UserWarning, match="now has 4"):
        learn = run(tmp_path, epochs=3, n_train=16)
    assert learn.positions[:3] == [(1, 2), (1, 3), (2, 0)]
    assert len(learn.result.rate_factors) == 4 + 2 + 1 + 2


class Clock(Callback):
    """A minute passes in each training batch."""

    now = 0

    def on_backward_begin(self, **kwargs):
        Clock.now += 60

    @staticmethod
    def monotonic():
        return Clock.now


def test_the_clock_counts_from_the_last_save(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "time", Clock)
    with pytest.raises(Preempted):
        run(tmp_path, Clock(), FailAt(1, 6), accumulate=1, checkpoint_every="4min")
    assert run(tmp_path, accumulate=1).positions[0] == (1, 4)


class Signal(Callback):
    def __init__(self, position, hook="on_loss_begin", times=1, stalls=False):
        def send(epoch, num_batch, train, **kwargs):
            if (epoch, num_batch if train else "validation") == position:
                for _ in range(times):
                    os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(600 * stalls)

        setattr(self, hook, send)
        self.stalls = stalls


@pytest.mark.parametrize(
    ("sender", "every", "first"),
    [
        (Signal((0, 2)), None, 4),
        (Signal((1, 6)), None, 14),
        (Signal((0, "validation")), None, 7),
        (Signal((1, "validation")), "1h", 14),
        (Signal((2, "validation"), "on_train_end"), None, 14),
        (Signal((1, 2), times=2), None, 7),
        (Signal((1, 2), stalls=True), None, 7),
    ],
)
def test_sigterm_saves_the_step_unless_it_is_repeated_or_time_runs_out(
    tmp_path, whole, monkeypatch, capsys, sender, every, first
):
    if sender.stalls:
        monkeypatch.setattr(interruption, "_GRACE_SECONDS", 0.01)
    before = signal.getsignal(signal.SIGCHLD)
    try:
        with pytest.raises(SystemExit, match="143"):
            run(tmp_path, sender, checkpoint_every=every)
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert "To resume" in capsys.readouterr().err
    assert run(tmp_path).positions == whole.positions[first:]
    assert_same_run(whole.path, tmp_path)


def on_two_ranks(path):
    """Rank 1 alone gets the signals and has a clock that moves. It has no batch to validate."""
    torch.distributed.init_process_group("gloo")
    is_second, saver.time = fx.get_rank() == 1, Clock
    expected = run(path / "whole", n_train=56, epochs=3)

    def attempt(error, *callbacks):
        with pytest.raises(error):
            run(path / "broken", *callbacks, n_train=56, epochs=3, checkpoint_every="3min")
        saved = read_checkpoint(path / "broken" / "models" / "run.within_epoch.pth").run
        return saved.epoch, saved.within_epoch.batch

    assert attempt(SystemExit, *[Signal((0, 1), times=2)] * is_second) == (0, 2)
    assert attempt(Preempted, FailAt(1, 5), *[Clock()] * is_second) == (1, 4)
    assert attempt(SystemExit, Signal((1, "validation"))) == (1, 7)
    learn = run(path / "broken", n_train=56, epochs=3)
    assert learn.positions == expected.positions[14:]
    assert_same_weights(learn.model, expected.model)


def test_ranks_agree_on_when_to_save(tmp_path):
    run_ranks(tmp_path, 2, on_two_ranks, tmp_path)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_loader_that_cannot_skip_says_so(tmp_path):
    class OwnLoader(torch.utils.data.DataLoader):
        def __iter__(self):
            return super().__iter__()

    def fit(**options):
        learn = tiny_learner(tmp_path, n_train=28, n_val=4)
        learn.data.train_dl.dl.__class__ = OwnLoader
        fx.fit_and_log(learn, "valid_loss", "own", 1, resume=True, **options)

    learn = tiny_learner(tmp_path, n_train=28)
    with pytest.raises(Preempted):
        fx.fit_and_log(learn, "valid_loss", "own", 1, checkpoint_every=1, callbacks=[FailAt(0)])
    with pytest.raises(fx.CheckpointError, match="own.within_epoch.pth .* Delete that file"):
        fit()
    (tmp_path / "models" / "own.within_epoch.pth").unlink()
    with pytest.warns(UserWarning, match="only whole epochs"):
        fit(checkpoint_every=1)


def test_the_forms_of_an_interval():
    read = [checkpoint_interval(every) for every in (None, 5, "30s", "10m", "1.5h")]
    assert read == [None, (5, None), (None, 30), (None, 600), (None, 5400)]
    for every in (0, -1, True, 2.5, "", "0s", "10", "-1h", "1e999s", [1]):
        with pytest.raises(fx.InputError, match="checkpoint_every must be"):
            checkpoint_interval(every)
