"""Damaged files of a run, files that aren't ours, and awkward text."""

import random
import shutil

import pytest
import torch

import fastai_ext as fx
from tests.learners import (
    FailAt,
    Preempted,
    Scripted,
    assert_same_run,
    contents,
    read_rows,
    tiny_learner,
)


def run(path, *callbacks, name="score", **options):
    learn = tiny_learner(path, n_train=8, n_val=4)
    callbacks = [Scripted(learn, [2, 1, 0], name), *callbacks]
    options = {"resume": True, "seed": 0, "checkpoint_every": 1, "mode": "max", **options}
    return fx.fit_and_log(learn, name, "run", 3, callbacks=callbacks, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    run((path := tmp_path_factory.mktemp("runs")) / "whole")
    with pytest.raises(Preempted):
        run(path / "unfinished", FailAt(2))
    return path


@pytest.fixture
def folder(runs, tmp_path):
    return shutil.copytree(runs / "unfinished", tmp_path / "run")


def cut(path):
    path.write_bytes(path.read_bytes()[:-9][: path.stat().st_size * 2 // 3])


def noise(path):
    path.write_bytes(random.Random(0).randbytes(500))


def other_content(path):
    torch.save({"model": {}, "opt": {"fastai_ext": {"format": 2, "epoch": "x"}}}, path)


@pytest.mark.parametrize("damage", [cut, noise, other_content])
@pytest.mark.parametrize("name", ["run.csv", "models/run.pth", "models/run.within_epoch.pth"])
def test_a_damaged_file_is_named_kept_and_rebuilt(runs, folder, name, damage):
    damage(path := folder / name)
    content = path.read_bytes()
    with pytest.warns(UserWarning, match=f"{path.name} is damaged"):
        run(folder)
    assert_same_run(runs / "whole", folder)
    assert content in contents(folder / "run.previous").values()


def test_a_users_model_under_the_runs_name_is_kept(runs, folder):
    content = tiny_learner(folder).save("run", return_path=True).read_bytes()
    with pytest.warns(UserWarning, match="run.pth isn't this run's"):
        run(folder)
    assert_same_run(runs / "whole", folder)
    assert list(contents(folder / "run.previous").values()) == [content]


def test_the_remedies_for_a_damaged_start_and_an_unwritable_log_work(runs, folder):
    noise(folder / "models" / "run_1.pth")
    with pytest.raises(fx.CheckpointError, match="run_1.pth is damaged.*resume=True"):
        run(folder, resume=False, start_epoch=2)
    (log := folder / "run.log").unlink()
    log.mkdir()
    with pytest.raises(fx.CheckpointError, match="run.log .* move that file away"):
        run(folder)
    log.rmdir()
    run(folder)
    assert_same_run(runs / "whole", folder)


def test_damaged_files_beside_fastais_own_checkpoint(folder):
    tiny_learner(folder).save("run_1")
    noise(best := folder / "models" / "run.pth")
    with pytest.raises(fx.CheckpointError, match="run.pth.*move it away"):
        run(folder, resume=False, start_epoch=2)
    best.unlink()
    noise(folder / "run.csv")
    with pytest.warns(UserWarning, match="run.csv is damaged"):
        assert [row["epoch"] for row in run(folder, resume=False, start_epoch=2).history] == [2]


@pytest.mark.filterwarnings("error::UserWarning")
def test_awkward_text_is_inert_in_the_csv_and_the_log(tmp_path):
    class Fails(FailAt):
        def on_epoch_begin(self, epoch, **kwargs):
            if epoch == self.epoch:
                raise Preempted(name)

    name = "=a\x1b[0m\ncaf\udce9\0"
    with pytest.raises(Preempted):
        run(tmp_path, Fails(1, None), name=name, trackers=["tensorboard"])
    result = run(tmp_path, name=name)
    assert list(read_rows(result.csv_path)[2])[3] == "'=a\\x1b[0m\ncaf\\xe9\\x00"
    lines = result.log_path.read_text("utf-8").splitlines()
    assert (len(lines), all(line.isprintable() for line in lines)) == (7, True)
