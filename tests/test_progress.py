import pytest
from fastai import basic_train
from fastprogress import fastprogress

import fastai_ext as fx
from tests.learners import tiny_learner


@pytest.mark.parametrize("show", [True, False])
def test_progress_bars_are_hidden_and_restored(tmp_path, capsys, monkeypatch, show):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    before = fastprogress.NO_BAR, basic_train.master_bar, basic_train.progress_bar
    with fx.ProgressBarCtx(show=show):
        tiny_learner(tmp_path).fit(1)
    output = capsys.readouterr().out
    assert ("█" in output, "train_loss" in output) == (show, True)
    assert (fastprogress.NO_BAR, basic_train.master_bar, basic_train.progress_bar) == before
