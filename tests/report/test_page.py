import json
import os
import re
import shutil
import subprocess
from html import unescape

import pytest
import torch

import fastai_ext as fx
from fastai_ext import evaluate
from fastai_ext.report.page import render_report
from fastai_ext.report.pictures import Example
from tests.report.test_plots import HISTORY

MARKUP = "<script>document.title='run'</script> $\\frac$ & 道路"


def report(n_classes):
    classes = [MARKUP, *(f"class {index}" for index in range(1, n_classes))]
    predictor = fx.Predictor(torch.nn.Conv2d(3, n_classes, 1), classes)
    image, mask = torch.rand(3, 30, 40), torch.arange(1200).view(30, 40) % n_classes
    return render_report(
        MARKUP,
        history=HISTORY,
        rates=[1e-3, 1e-4],
        best_epoch=1,
        evaluation=evaluate(predictor, [(image, mask)]),
        examples={"Worst images": [Example(MARKUP, image, mask.numpy(), predictor.predict(image))]},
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
    seen = json.loads(unescape(re.search("<body>(.*)</body>", page, re.DOTALL)[1]))
    assert seen.pop("matrix") > 150 * 10  # a legible row for each class
    assert seen == {"title": MARKUP, "pictures": [True] * 7, "overflows": False, "rows": 150}
