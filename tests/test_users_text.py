"""File names that aren't UTF-8, and class names that look like anything but text."""

import base64
import json
import os
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext import evaluate
from fastai_ext.data.convert import write_dataset
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.report.dataset import describe, summarise
from fastai_ext.report.page import render_report
from fastai_ext.report.pictures import Example

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")

CAFE = os.fsdecode(b"caf\xe9")
NAMES = ["_\x1b[32msky\0", "<b>$\\frac$", "=1+\uffff1"]
SHOWN = [r"_\x1b[32msky\x00", "<b>$\\frac$", r"=1+\uffff1"]


def write_pairs(root, images="images", masks="masks"):
    labels = np.arange(48, dtype=np.uint8).reshape(6, 8) % 3
    for folder, pixels in ((images, 255 * np.eye(3, dtype=np.uint8)[labels]), (masks, labels)):
        (root / folder).mkdir(parents=True)
        for number in range(3):
            Image.fromarray(pixels).save(root / folder / f"{CAFE}{number}.png")
    return root


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = write_pairs(tmp_path_factory.mktemp("text") / CAFE)
    (root / "classes.json").write_text(json.dumps(NAMES))
    return fx.open_dataset(root)


def test_the_summaries_spell_out_what_a_terminal_would_obey(dataset):
    summary = describe(summarise(dataset))
    assert all(name in summary for name in (*SHOWN, r"caf\xe9"))
    for text in (summary, repr(dataset), dataset._repr_html_()):
        assert text.replace("\n", "").isprintable()


def test_what_is_stored_reads_back_the_same(dataset, tmp_path):
    reader = dataset["train"].reader
    assert LabelScheme.from_json(json.loads(json.dumps(reader.to_json()))) == reader
    write_dataset(dataset, tmp_path / CAFE)
    again = fx.open_dataset(tmp_path / CAFE)
    assert (again.classes, again["val"].pair_name(0)) == (NAMES, dataset["val"].pair_name(0))
    model, names = torch.nn.Conv2d(3, 4, 1), [*NAMES, CAFE]
    path = fx.Predictor(model, names).save(tmp_path / f"{CAFE}.safetensors")
    assert fx.Predictor.load(path, model=model).classes == names


def test_the_report_and_its_charts_show_each_name(dataset):
    image, mask = dataset["val"][0]
    example = Example(CAFE, image, mask, mask)
    page = render_report(
        CAFE,
        history=[{"epoch": 0, "train_loss": 1.0, "time": 1.0}],
        rates=[0.1],
        best_epoch=0,
        evaluation=evaluate(fx.Predictor(torch.nn.Identity(), NAMES), dataset["val"]),
        examples={"Best": [example]},
    )
    assert page.replace("\n", "").isprintable()
    assert "<b>$" not in page
    for chart in re.findall(r'svg\+xml;base64,([^"]+)', page)[1:]:
        assert set(SHOWN) <= set(ElementTree.fromstring(base64.b64decode(chart)).itertext())
    [legend] = fx.plot_predictions([example], NAMES).legends
    assert [text.get_text().replace(r"\$", "$") for text in legend.get_texts()] == SHOWN


def test_lists_in_latin_1_find_their_files(tmp_path):
    write_pairs(tmp_path, "JPEGImages", "SegmentationClass")
    (tmp_path / "own.csv").write_bytes(b"JPEGImages/caf\xe91.png,SegmentationClass/caf\xe91.png")
    (lists := tmp_path / "ImageSets" / "Segmentation").mkdir(parents=True)
    (lists / "train.txt").write_bytes(b"caf\xe91\n")
    for source in (tmp_path, tmp_path / "own.csv"):
        split = fx.open_dataset(source, classes=NAMES, val_share=0)["train"]
        assert [path.stem for path in split.image_paths] == [f"{CAFE}1"]
