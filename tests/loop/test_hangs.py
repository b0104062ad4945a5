"""Faults of the machine: each ends the run with its cause, and the run resumes afterwards."""

import errno
import fcntl
import os
import resource
import signal
import stat
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from fastai.callback import Callback
from torch.utils.data import get_worker_info

import fastai_ext as fx
from tests.learners import Pixels, assert_same_run, read_rows, tiny_learner
from tests.loop import ranks
from tests.processes import Child, run_ranks, start_ranks


def train(path, *callbacks, learn=None, **options):
    learn = learn or tiny_learner(path, workers=1, n_train=8, **options)
    fx.fit_and_log(learn, "valid_loss", "run", 3, resume=True, seed=0, callbacks=callbacks)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    train(path := tmp_path_factory.mktemp("whole"))
    return path


def fail_in_workers(path, fault, message, options):
    fetch = Pixels.__getitem__

    def faulty(self, index):
        if get_worker_info() and (path / "run.csv").exists():
            fault()
        return fetch(self, index)

    Pixels.__getitem__ = faulty
    with pytest.raises(fx.ResourceError, match=message) as caught:
        train(path, **options)
    assert "Traceback" not in str(caught.value)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lose_shared_memory():
    """Shared memory is a file, so a limit on their size refuses it as a full /dev/shm does."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))


def stack(samples):
    return [torch.stack(part) for part in zip(*samples, strict=True)]


def allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("fault", "message", "options"),
    [
        (die, "worker .* lack of memory.*fewer workers", {}),
        (lose_shared_memory, "shared memory.*--shm-size", {}),
        (lose_shared_memory, "shared memory.*--shm-size", {"loader": {"collate_fn": stack}}),
        (allocate_too_much, "out of memory in .* batch size 4", {}),
    ],
)
def test_a_workers_fault_ends_the_run_and_it_resumes(tmp_path, whole, fault, message, options):
    Child(tmp_path / "out.txt", fail_in_workers, tmp_path, fault, message, options).succeeds()
    assert len(read_rows(tmp_path / "run.csv")) == 1
    train(tmp_path)
    assert_same_run(whole, tmp_path)


def train_until_terminated(path):
    class Terminates(Callback):
        def on_batch_begin(self, epoch, num_batch, **kwargs):
            if (epoch, num_batch) == (1, 0):
                # As a scheduler does: to this child's own group, while it is busy outside Python.
                os.system(f"trap '' TERM; kill -s TERM -- -{os.getpid()}; sleep 0.5")

    learn = tiny_learner(path, workers=1, n_train=16, loader={"prefetch_factor": 1})
    fx.fit_and_log(learn, "valid_loss", "run", 3, accumulate=3, callbacks=[Terminates()])


def test_sigterm_to_the_workers_too_is_no_fault_of_theirs(tmp_path):
    child = Child(tmp_path / "out.txt", train_until_terminated, tmp_path)
    assert child.wait() == 128 + signal.SIGTERM, child.output
    assert "1 epoch(s) of 'run' are saved, and 3 batch(es)" in child.output
    assert "DataLoader worker" not in child.output


def fill_the_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize("fault", [allocate_too_much, fill_the_gpu])
@pytest.mark.parametrize(
    ("phase", "message"),
    [(True, "training, with the batch size 4 and a crop of 8x8"), (False, "validation.* of 8x8")],
)
def test_out_of_memory_names_the_batch_size_and_the_crop(tmp_path, fault, phase, message):
    class Greedy(Callback):
        def on_loss_begin(self, train, **kwargs):
            if train == phase:
                fault()

    with pytest.raises(fx.ResourceError, match=message) as caught:
        train(tmp_path, Greedy())
    assert isinstance(caught.value, torch.OutOfMemoryError)  # what old programs catch


def test_a_prediction_that_runs_out_of_memory_names_the_size():
    model = torch.nn.Upsample(scale_factor=10**7)
    with pytest.raises(fx.ResourceError, match="at 20x30. Set a window"):
        fx.Predictor(model, list("abc")).predict(torch.rand(3, 20, 30))


def stall_on_rank_one(path, event):
    def stall(**state):
        (path / "stalled").touch()
        time.sleep(600)

    learn = tiny_learner(path, n_train=48)
    train(path, ranks.OnRankOne(stall, event), learn=learn)


def wait_for(path, children):
    while not path.exists():
        assert all(child.process.is_alive() for child in children), [
            child.output for child in children
        ]
        time.sleep(0.05)


def with_short_waits(function, *args):
    from fastai_ext.base import distributed
    from fastai_ext.loop import interruption

    interruption._GRACE_SECONDS = distributed._ANNOUNCE_SECONDS = 1
    function(*args)


@pytest.mark.parametrize(
    ("event", "sent"), [("on_batch_end", signal.SIGTERM), ("on_backward_begin", signal.SIGINT)]
)
@pytest.mark.slow
def test_a_signal_ends_a_rank_whose_peer_is_stuck(tmp_path, event, sent):
    waiting, stuck = start_ranks(tmp_path, 2, with_short_waits, stall_on_rank_one, tmp_path, event)
    try:
        wait_for(tmp_path / "stalled", [waiting, stuck])
        time.sleep(1)  # until the other has reached its collective
        os.kill(waiting.process.pid, sent)
        assert waiting.wait() != 0
    finally:
        stuck.process.kill()
    assert "1 epoch(s) of 'run' are saved. To resume" in waiting.output
    run_ranks(tmp_path, 2, ranks.resumable, tmp_path)
    assert len(read_rows(tmp_path / "run.csv")) == 3


def fail_while_the_other_is_in_a_collective(path):
    def refuse_to_destroy():
        raise AssertionError("NCCL would wait here for the other rank")

    dist.destroy_process_group = refuse_to_destroy
    failure = ranks.OnRankOne(lambda **state: 1 / 0, "on_backward_begin")
    train(path, failure, learn=tiny_learner(path, n_train=48))


def test_a_failed_rank_shows_its_error_and_the_other_that_it_lost_it(tmp_path):
    work = partial(with_short_waits, fail_while_the_other_is_in_a_collective)
    other, failed = start_ranks(tmp_path, 2, work, tmp_path)
    assert (other.wait(), failed.wait()) == (1, 1)
    assert "ZeroDivisionError" in failed.output.splitlines()[-1]
    assert "lost its connection to another rank" in other.output.splitlines()[-1]


def fail_together():
    with pytest.raises((ZeroDivisionError, fx.RankError)), fx.process_group("cpu"):
        1 / int(os.environ["RANK"])
    assert not dist.is_initialized()


def test_ranks_that_all_hear_of_a_failure_leave_the_group(tmp_path):
    run_ranks(tmp_path, 2, fail_together)


def join_through_a_missing_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0"
    with pytest.raises(fx.RankError, match="set GLOO_SOCKET_IFNAME"), fx.process_group("cpu"):
        pass


def test_ranks_that_cannot_connect_name_the_setting(tmp_path):
    run_ranks(tmp_path, 2, join_through_a_missing_interface)


def sum_beside_a_group_without_a_cpu_backend():
    dist.init_process_group("cuda:gloo")
    assert fx.all_reduce_sum(torch.tensor([1, fx.get_rank()])).tolist() == [2, 1]
    assert fx.reduce_dict({"rank": fx.get_rank()}) == {"rank": 0.5}


def test_sums_need_no_cpu_backend_in_the_users_group(tmp_path):
    run_ranks(tmp_path, 2, sum_beside_a_group_without_a_cpu_backend)


def test_a_network_file_system_without_folder_syncs_or_locks(tmp_path, whole, monkeypatch):
    sync = os.fsync

    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        sync(descriptor)

    def no_locks(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(os, "fsync", sync_files_only)
    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.warns(UserWarning, match="has no locks"):
        train(tmp_path)
    assert_same_run(whole, tmp_path)
