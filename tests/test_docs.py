"""Run the manual's examples, in a folder with `data`, `photo.png` and a Learner at hand."""

import doctest
import re
import shutil

import pytest
from fastai.basic_train import Learner
from fastai.layers import CrossEntropyFlat
from torch import nn

import fastai_ext as fx
from tests.learners import stock_lists
from tests.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def names(tmp_path, scenes, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes, "data")
    shutil.copy("data/images/val/scene_008.png", "photo.png")
    data = stock_lists(scenes).databunch(tmp_path, bs=4, num_workers=0)
    loss = CrossEntropyFlat(axis=1, ignore_index=255)
    return {"learn": Learner(data, nn.Conv2d(3, data.c, 1), loss_func=loss)}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page, names):
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), names)
    assert names["fx"] is fx


def test_the_recipes_give_what_they_show(names):
    page = ROOT / "tests" / "recipes.txt"
    failed, attempted = doctest.testfile(page, module_relative=False, globs=names)
    assert (failed, attempted > 20) == (0, True)


def test_links_lead_to_files():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]+)", page.read_text("utf-8"))
    ]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_links_lead_to_headings():
    def anchors(page):
        text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        headings = re.findall(r"^#+ (.+)", text.lower(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}

    known = {page.resolve(): anchors(page) for page in PAGES}
    broken = [
        (page.name, file, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text("utf-8"))
        if anchor not in known.get((page.parent / (file or page.name)).resolve(), ())
    ]
    assert broken == []
