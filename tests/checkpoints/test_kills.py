"""Real child processes, really killed."""

import itertools
import os
import random
import resource
import signal
import time

import pytest
from fastai.callback import Callback

import fastai_ext as fx
from fastai_ext.loop import interruption
from tests.learners import assert_same_run, contents, tiny_learner
from tests.processes import Child


def train(path, *callbacks, **options):
    learn = tiny_learner(path, workers=1, n_train=8)
    fx.fit_and_log(
        learn, "valid_loss", "run", 4, resume=True, seed=0, callbacks=callbacks, **options
    )


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    train(path := tmp_path_factory.mktemp("whole"))
    return path


def train_until_killed(path, countdown):
    """Die just before or after one of the calls that put a file on the disk, or at a batch."""
    calls = itertools.count()

    def tick():
        if next(calls) == countdown:
            os.kill(os.getpid(), signal.SIGKILL)

    def deadly(function):
        return lambda *args, **kwargs: (tick(), function(*args, **kwargs), tick())[1]

    class Batches(Callback):
        def on_batch_begin(self, **kwargs):
            tick()

    os.fsync, os.replace = deadly(os.fsync), deadly(os.replace)
    train(path, Batches(), checkpoint_every=1)


def test_kills_in_batches_and_inside_saves_lose_nothing(tmp_path, whole):
    rng, codes, torn = random.Random(0), [], 0
    while not codes or codes[-1]:
        child = Child(tmp_path / "out.txt", train_until_killed, tmp_path / "run", rng.randrange(36))
        codes.append(child.wait())
        assert codes[-1] in (0, -signal.SIGKILL), child.output
        torn += any((tmp_path / "run").rglob("*.partial"))
    assert len(codes) > 4
    assert torn
    assert_same_run(whole, tmp_path / "run")
    assert {path.name for path in contents(tmp_path / "run")} == {
        path.name for path in contents(whole)
    }


class AtEpochTwo(Callback):
    def __init__(self, action):
        self.action = action

    def on_batch_begin(self, epoch, **kwargs):
        if epoch == 2:
            self.action()


def train_until_the_disk_is_full(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limit = (9000, resource.RLIM_INFINITY)  # the kernel refuses a write, as on a full disk
    train(path, AtEpochTwo(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)))


def test_a_full_disk_leaves_the_earlier_files_whole(tmp_path, whole):
    child = Child(tmp_path / "out.txt", train_until_the_disk_is_full, tmp_path)
    assert child.wait() == 1
    assert "Can't write" in child.output
    assert sorted(path.name for path in contents(tmp_path / "models")) == [
        "run.pth",
        "run_0.pth",
        "run_1.pth",
    ]
    train(tmp_path)
    assert_same_run(whole, tmp_path)


def train_and_stall(path):
    interruption._GRACE_SECONDS = 0.1
    train(path, AtEpochTwo(lambda: ((path / "stalled").touch(), time.sleep(600))))


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_second_writer_is_refused_until_the_first_is_gone(tmp_path, whole, sent):
    child = Child(tmp_path / "out.txt", train_and_stall, tmp_path)
    while not (tmp_path / "stalled").exists():
        assert child.process.is_alive(), child.output
        time.sleep(0.05)
    with pytest.raises(fx.CheckpointError, match="Another process is running 'run'"):
        train(tmp_path)
    os.kill(child.process.pid, sent)
    assert child.wait() != 0
    assert ("2 epoch(s) of 'run' are saved. To resume" in child.output) == (sent != signal.SIGKILL)
    train(tmp_path)  # while a killed parent's worker is still alive
    assert_same_run(whole, tmp_path)
