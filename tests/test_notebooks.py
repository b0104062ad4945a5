import re
from pathlib import Path

import nbformat
from bs4 import BeautifulSoup
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

import fastai_ext as fx
from tests.processes import ROOT


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", ())]


def test_the_walkthrough_runs_in_a_kernel_and_is_stored_without_outputs(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples" / "walkthrough.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    [fit] = [cell for cell in cells if "fit_and_log" in cell.source]
    notebook.cells.append(again := nbformat.v4.new_code_cell(fit.source))
    monkeypatch.delenv("MPLBACKEND")  # the kernel then draws inline
    monkeypatch.chdir(tmp_path)
    kernel = AsyncKernelManager(transport="ipc")
    NotebookClient(notebook, kernel).execute(cleanup_kc=True)

    assert sum(len(shown(cell, "image/png")) for cell in cells) == 7
    table = BeautifulSoup(shown(fit, "text/html")[-1], "html.parser")
    assert "miou" in [column.text for column in table("th")]
    assert len(table("tr")) == 1 + 6
    assert any("<progress" in page for cell in cells for page in shown(cell, "text/html"))
    [summary] = shown(cells[cells.index(fit) + 1], "text/html")
    assert float(re.search(r"highest miou is ([\d.]+),", summary)[1]) > 0.7
    assert float(re.search(r"([\d.]+)%", cells[-1].outputs[-1].text)[1]) > 99
    assert any("is finished" in output.get("text", "") for output in again.outputs)


def test_a_result_shows_its_best_epoch_and_its_last():
    history = [{"epoch": epoch, "<b>": 0.5} for epoch in range(30)]
    result = fx.FitResult(
        history, 3, 0.5, Path("a.pth"), Path(), Path(), [], monitor="<b>", mode="min"
    )
    page = BeautifulSoup(result._repr_html_(), "html.parser")
    assert [row.td.text for row in page("tr")[1:]] == ["3", *map(str, range(20, 30))]
    assert [row.td.text for row in page("tr", style=True)] == ["3"]
    assert (page.b, page.p.text) == (None, "30 epoch(s); the lowest <b> is 0.5000, in epoch 3.")
    assert "a.pth" in repr(result)


def test_a_data_set_shows_its_splits_and_its_names_as_text():
    names = ["<script>x</script>", "$1 or $2"]
    dataset = fx.SegmentationData({"train": [0] * 7, "val": [0]}, names, notes=["<i>"])
    page = BeautifulSoup(dataset._repr_html_(), "html.parser")
    assert [cell.text for cell in page(["th", "td"])] == ["train", "val", "7", "1"]
    assert all(text in page.text for text in [*names, "<i>"])
    assert page(["script", "i"]) == []
