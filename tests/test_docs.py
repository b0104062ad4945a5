"""Run the manual's examples as they are written, among the files that they name.

A page's `python` blocks get a Learner. Its `sh` blocks run in order with its `py` blocks, which use
what the commands wrote. `make docs` checks the links.
"""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
from fastai.basic_train import Learner
from fastai.layers import CrossEntropyFlat
from PIL import Image
from torch import nn

import fastai_ext as fx
from fastai_ext.cli import main
from fastai_ext.commands.arguments import parse_arguments
from fastai_ext.commands.flags import file_and_overrides
from fastai_ext.data.synthetic import draw_scene
from tests.learners import stock_lists
from tests.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Its commands are measurements, on data that we don't ship.
PAGES.remove(ROOT / "docs" / "performance.md")
SMALL = ["model.backbone=test_resnet", "model.pretrained=false", "model.width=8", "precision=fp32"]
SHORT = ["epochs=2", "data.min_batches=0", "time=null"]
QUICK_TO_EXPORT = "model.architecture=unet"
# Running the `py` blocks without these shows that a shipped file doesn't need them.
UNAVAILABLE = "import sys; sys.modules.update(fastai_ext=None, torch=None, onnx=None)\n"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.splitlines())
    return [words[1:] for words in lines if words[:1] == ["fastai-ext"]]


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pytest.fixture
def _files(tmp_path, scenes, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes, "data")
    shutil.copy("data/images/val/scene_008.png", "photo.png")


@pytest.fixture
def names(_files, tmp_path, scenes):
    data = stock_lists(scenes).databunch(tmp_path, bs=4, num_workers=0)
    loss = CrossEntropyFlat(axis=1, ignore_index=255)
    return {"learn": Learner(data, nn.Conv2d(3, data.c, 1), loss_func=loss)}


@pages_with("python")
def test_the_python_of_a_page_runs(page, names):
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), names)


def test_the_recipes_give_what_they_show(names):
    page = ROOT / "tests" / "recipes.txt"
    failed, attempted = doctest.testfile(page, module_relative=False, globs=names)
    assert (failed, attempted > 20) == (0, True)


def test_every_command_has_real_flags_and_keys():
    found = [words for page in PAGES for block in blocks(page, "sh") for words in commands(block)]
    assert len(found) > 30
    for args in map(parse_arguments, found):
        if args.command == "train":
            fx.load_config(None, file_and_overrides(args)[1])


def test_no_command_is_in_a_block_that_is_not_run():
    for page in PAGES:
        fences = re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        assert {language for language, code in fences if "fastai-ext " in code} <= {"sh"}, page


def write_photos(folder):
    folder.mkdir()
    for seed in range(100, 124):
        Image.fromarray(draw_scene(seed, 48, 64).photo).save(folder / f"{seed}.png")


def write_tiles(root, seed):
    """Write grey tiles in the public set's layout. The faulty ones have a dark patch."""
    rng = np.random.default_rng(seed)
    for kind in ("MT_Crack", "MT_Free"):
        (folder := root / kind / "Imgs").mkdir(parents=True)
        for number in range(12):
            mask = np.zeros((32, 32), np.uint8)
            if kind == "MT_Crack":
                top, left = rng.integers(16, size=2)
                mask[top : top + 16, left : left + 16] = 255
            photo = np.where(mask, 20, 160) + rng.integers(60, size=mask.shape)
            Image.fromarray(np.uint8(photo)).save(folder / f"exp1_num_{number}.jpg")
            Image.fromarray(mask).save(folder / f"exp1_num_{number}.png")


def write_aerial(root):
    """Write one scene of five 16-bit bands."""
    photo, mask, _ = draw_scene(0, 260, 600)
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    bands = np.dstack([photo, photo[..., :2]]).astype(np.uint16) * 16
    tifffile.imwrite(root / "images/a.tif", bands, photometric="minisblack", planarconfig="contig")
    Image.fromarray(mask).save(root / "masks/a.png")


def made_small(words):
    """Add the settings that keep a command short and offline."""
    if words[0] == "find-lr":
        return [*words, *SMALL, "--steps=20"]
    if words[0] != "train":
        return words
    if "--data" not in words:  # a run has its settings
        return words + ["epochs=3"] * ("--epochs" in words)
    if "tiles" in words:  # int8 is kept only for a model that has learnt
        return [*words, *SMALL, QUICK_TO_EXPORT, "epochs=2", "data.min_batches=20"]
    return [*words, *SMALL, *SHORT]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, scenes):
    run = tmp_path_factory.mktemp("trained") / "a"
    assert (
        main(made_small(["train", "--data", str(scenes), "--out", str(run), QUICK_TO_EXPORT])) == 0
    )
    return run


@pytest.mark.slow
@pages_with("sh")
@pytest.mark.usefixtures("_files")
def test_the_commands_of_a_page_run(page, trained, cli, monkeypatch):
    def create_model(name, create=timm.create_model, **options):  # for `suggest`
        return create(name, **options | {"pretrained": False})

    monkeypatch.setattr(timm, "create_model", create_model)
    text = page.read_text("utf-8")
    if "--data data --out runs/a" not in text:
        shutil.copytree(trained, "runs/a")
    write_photos(Path("photos"))
    write_tiles(Path("tiles"), 0)
    write_tiles(Path("new_tiles"), 1)
    write_aerial(Path("aerial"))
    for language, code in re.findall(r"```(sh|py)\n(.*?)```", text, re.DOTALL):
        if language == "py":
            subprocess.run([sys.executable, "-c", UNAVAILABLE + code], check=True)
        else:
            for words in commands(code):
                cli(*made_small(words))
