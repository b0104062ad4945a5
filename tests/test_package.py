import ast
import re
from pathlib import Path

import pytest
from fastai import basic_train
from fastprogress import fastprogress

import fastai_ext as fx
from fastai_ext.files import atomic_write, write_csv
from tests.learners import tiny_learner
from tests.processes import ROOT, output_of, python


def test_import_and_help_load_no_heavy_library():
    code = """if 1:
        import sys, fastai_ext.cli
        try: fastai_ext.cli.main(["train", "--help"])
        except SystemExit: print({"torch", "numpy", "fastai", "pydantic"} & set(sys.modules))"""
    assert output_of(python("-c", code)).endswith("set()\n")


def test_every_public_name_loads_is_seen_by_type_checkers_and_is_documented():
    tree = ast.parse(Path(fx.__file__).read_text())
    imports = [it for it in ast.walk(tree) if isinstance(it, ast.ImportFrom)]
    typed = {name.name for it in imports if it.module.startswith("fastai_ext") for name in it.names}
    assert typed == set(fx.__all__)
    assert all(getattr(fx, name).__doc__ for name in fx.__all__)
    manual = " ".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert set(fx.__all__) - set(re.findall(r"\w+", manual)) == set()


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(TypeError), atomic_write(path) as file:
        file.writelines([b"new", None])
    assert [it.read_bytes() for it in tmp_path.iterdir()] == [b"old"]


def test_csv_cells_stay_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "a.csv", [["=1+1", "@x", "a,b", -0.1]])
    assert (tmp_path / "a.csv").read_text() == "'=1+1,'@x,\"a,b\",-0.1\n"


@pytest.mark.parametrize("show", [True, False])
def test_progress_bars_are_hidden_and_restored(tmp_path, capsys, monkeypatch, show):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    before = fastprogress.NO_BAR, basic_train.master_bar, basic_train.progress_bar
    with fx.ProgressBarCtx(show=show):
        tiny_learner(tmp_path).fit(1)
    output = capsys.readouterr().out
    assert ("█" in output, "train_loss" in output) == (show, True)
    assert (fastprogress.NO_BAR, basic_train.master_bar, basic_train.progress_bar) == before
