import json
import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest
import torch

import fastai_ext as fx
from fastai_ext.inference.evaluation import evaluate
from fastai_ext.report.page import render_report
from fastai_ext.report.pictures import Example, panels

MARKUP = "<script>document.title='run'</script> $\\frac$ & 道路"
HISTORY = [
    {"epoch": 0, "train_loss": 2.0, "miou": None, "data_time_s": 1.0, "time": 4.0},
    {"epoch": 1, "train_loss": 1.0, "miou": 0.5, "data_time_s": 1.0, "time": 4.0},
]


def report(n_classes):
    classes = [MARKUP, *(f"class {index}" for index in range(1, n_classes))]
    predictor = fx.Predictor(torch.nn.Conv2d(3, n_classes, 1), classes)
    image, mask = torch.rand(3, 30, 40), torch.arange(1200).view(30, 40) % n_classes
    return render_report(
        MARKUP,
        history=HISTORY,
        rates=[1e-3, 1e-4],
        best_epoch=1,
        evaluation=evaluate(predictor, [(image, mask)], 255),
        examples={"Worst images": [Example(MARKUP, image, mask.numpy(), predictor.predict(image))]},
        palette=predictor.palette,
    )


def test_the_page_is_one_offline_file_in_which_names_stay_text():
    page = report(3)
    assert "<script" not in page
    assert unescape(page).count(MARKUP) >= 5
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert "<b>25%</b>of the time spent waiting" in page


INSPECT = """<script>onload = () => document.body.textContent = JSON.stringify({
    title: document.title,
    pictures: [...document.images].map(it => it.naturalWidth > 0),
    overflows: document.documentElement.scrollWidth > innerWidth,
    matrix: document.querySelector('[alt="confusion matrix"]').width,
    rows: document.querySelector("tbody").rows.length,
})</script>"""


def test_a_browser_shows_150_classes(tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if browser is None:
        pytest.skip("needs Chromium")
    (tmp_path / "report.html").write_text(report(150) + INSPECT, "utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--window-size=1280,900", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = [browser, *flags, (tmp_path / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(unescape(re.search("<body>(.*)</body>", page)[1]))
    assert seen.pop("matrix") > 150 * 10  # a legible row for each class
    assert seen == {"title": MARKUP, "pictures": [True] * 7, "overflows": False, "rows": 150}


def test_only_wrong_labelled_pixels_are_marked():
    truth, prediction = np.array([[0, 1, 255]]), np.array([[0, 0, 0]])
    example = Example("", torch.zeros(3, 1, 3), truth, prediction)
    _, painted, _, errors = panels(example, [(1, 1, 1), (2, 2, 2)], longest=3)
    assert (painted[0, :, 0].tolist(), errors[0, :, 0].tolist()) == ([1, 2, 0], [0, 255, 0])


def test_the_plots_show_their_numbers():
    [loss, miou, _] = fx.plot_history(HISTORY).axes
    assert [it.lines[0].get_xydata().tolist() for it in (loss, miou)] == [
        [[0, 2], [1, 1]],
        [[1, 0.5]],
    ]
    [bars] = fx.plot_class_iou(np.array([0.25, np.nan, 0.5]), "abc").axes
    assert [it.get_width() for it in bars.patches] == [50, 25]
    assert [it.get_text() for it in bars.get_yticklabels()] == ["c", "a"]
    [matrix] = fx.plot_confusion(np.array([[1, 3], [0, 2]]), "ab").axes
    assert matrix.images[0].get_array().tolist() == [[25, 75], [0, 100]]
