"""Runs on several data sets."""

import shutil
from contextlib import chdir

import pytest

import fastai_ext as fx
from fastai_ext.commands.flags import data_override
from fastai_ext.runs.run import Run
from tests.data.test_joining import by_hand, drafts
from tests.learners import assert_same_weights, saved_weights
from tests.runs.test_resume import STOPPER, _quick_results  # noqa: F401

TINY = [
    *("--epochs=2", "model.backbone=test_resnet", "model.pretrained=false", "model.width=4"),
    *("data.batch_size=2", "callbacks=[{target: 'stopper.py:Stopper'}]", "--trust"),
]


def test_a_list_of_paths_keeps_odd_names_and_starts_at_its_file(tmp_path):
    paths = [tmp_path / name for name in ('a "b", [c]\\n', "é😀\udcff")]
    assert fx.load_config(None, [data_override(*paths)]).data.path == paths
    (tmp_path / "config.yaml").write_text("data: {path: [one, two]}")
    assert fx.load_config(tmp_path / "config.yaml").data.path == [
        tmp_path / "one",
        tmp_path / "two",
    ]


@pytest.mark.slow
def test_a_run_on_two_sets_resumes_exactly_after_one_has_moved(tmp_path, cli, monkeypatch):
    by_hand(tmp_path / "a"), drafts(tmp_path / "b")
    (tmp_path / "stopper.py").write_text(STOPPER)
    with chdir(tmp_path):
        cli("train", "--out=whole", "--data=a", "--data=b", *TINY)
        monkeypatch.setenv("STOP_AT", "1")
        cli("train", "--out=run", "--data=a", "--data=b", *TINY, status=130)
        monkeypatch.delenv("STOP_AT")
        shutil.move("b", "moved")
        assert "2 data set(s)" in cli("train", "--out=run", "--data=a", "--trust", status=2)
        cli("train", "--out=run", "--data=a", "--data=moved", "--trust")
    whole, run = (Run.open(tmp_path / name) for name in ("whole", "run"))
    last = (
        max(it.folder.checkpoints(), key=lambda path: path.stem.endswith("1"))
        for it in (whole, run)
    )
    assert_same_weights(*map(saved_weights, last))
    alone = run.open_data(run.config, only=tmp_path / "moved")["val"]
    assert [alone.pair_name(0), len(alone)] == ["moved/12", 1]
