from pathlib import Path

from bs4 import BeautifulSoup

import fastai_ext as fx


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
