"""A large save is written while training goes on."""

import errno
import threading

import pytest
from fastai.callback import Callback

import fastai_ext as fx
from fastai_ext.checkpoints.store import RunFiles
from fastai_ext.loop import saver
from tests.learners import assert_same_run, read_rows, saved_weights, tiny_learner


def fit(path, *callbacks):
    return fx.fit_and_log(tiny_learner(path), "valid_loss", "run", 3, seed=0, callbacks=callbacks)


def test_training_goes_on_and_the_csv_waits_for_the_checkpoint(tmp_path, monkeypatch):
    fit(tmp_path / "plain")
    write, has_trained_on, tables = RunFiles.write, threading.Event(), []

    def slow(files, *arguments):
        assert has_trained_on.wait(60)
        write(files, *arguments)

    class Watch(Callback):
        def on_batch_end(self, epoch, num_batch, train, **kwargs):
            if (epoch, num_batch, train) == (1, 2, True):
                tables.append((tmp_path / "run.csv").exists())
                has_trained_on.set()

    monkeypatch.setattr(saver, "_LARGE", 0)
    monkeypatch.setattr(RunFiles, "write", slow)
    monkeypatch.setattr(RunFiles, "prune", lambda *_: None)
    fit(tmp_path, Watch())
    assert tables == [False]
    assert_same_run(tmp_path, tmp_path / "plain")
    # The first checkpoint has the state of its own epoch, though it was written later.
    learn = tiny_learner(tmp_path)
    fx.fit_and_log(learn, "valid_loss", "run", 3, start_epoch=1, seed=0)
    assert_same_run(tmp_path, tmp_path / "plain")


@pytest.mark.parametrize("epoch", [1, 2])
def test_a_write_that_fails_ends_the_fit_and_is_not_logged(tmp_path, monkeypatch, epoch):
    add = RunFiles.add_checkpoint

    def on_a_full_disk(files, number, content):
        if number == epoch:
            raise OSError(errno.ENOSPC, "No space left")
        add(files, number, content)

    monkeypatch.setattr(saver, "_LARGE", 0)
    monkeypatch.setattr(RunFiles, "add_checkpoint", on_a_full_disk)
    with pytest.raises(OSError, match="No space left"):
        fit(tmp_path)
    assert len(read_rows(tmp_path / "run.csv")) == epoch
    assert saved_weights(tmp_path / "models" / f"run_{epoch - 1}.pth")


def test_an_epoch_without_validation_has_empty_cells(tmp_path, capsys):
    learn = tiny_learner(tmp_path)
    scores = fx.SegmentationMetrics(learn, 3, ignore_index=255)
    fx.fit_and_log(learn, "miou", "run", 2, validate_every=2, callbacks=[scores])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [len(line) for line in lines if line[:1] in (["0"], ["1"])] == [3, 7]
    assert [row["miou"] == "" for row in read_rows(tmp_path / "run.csv")] == [True, False]
