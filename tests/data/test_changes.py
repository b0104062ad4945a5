import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import fastai_ext as fx
from fastai_ext.data import changes
from fastai_ext.data.loading.cache import CachedPairs
from fastai_ext.data.loading.decoded import DecodedPairs
from fastai_ext.data.synthetic import write_scenes

SOURCES = {
    "files": lambda split: split,
    "cache": lambda split: CachedPairs(split, 1 << 20),
    "tiles": lambda split: DecodedPairs(split, range(len(split))),
}
EDITS = {
    "resized": lambda path: Image.open(path).resize((20, 12), 0).save(path),
    "mirrored": lambda path: Image.open(path).transpose(0).save(path),  # each value's count stays
    "deleted": Path.unlink,
}


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(changes, "_PAUSE", 0)


@pytest.fixture
def split(tmp_path):
    return fx.open_dataset(write_scenes(tmp_path, train=2, val=1, height=24, width=32))["train"]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("part", ["image", "mask"])
def test_a_changed_file_is_named(split, source, edit, part):
    pairs, path = SOURCES[source](split), getattr(split.pairs[1], part)
    pairs[1]
    before = path.stat()
    EDITS[edit](path)
    if path.exists():
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    pairs[0]
    for _ in range(2):
        with pytest.raises(fx.DataError, match="changed after it was checked") as caught:
            pairs[1]
        assert [fault.file for fault in caught.value.faults] == [str(path)]


@pytest.mark.parametrize("source", SOURCES)
def test_a_touch_or_a_copy_costs_one_comparison(split, source, tmp_path, monkeypatch):
    pairs, pair = SOURCES[source](split), split.pairs[0]
    expected = [part.clone() for part in pairs[0]]
    os.utime(pair.image, (1, 1))
    os.replace(shutil.copy(pair.mask, tmp_path / "copy"), pair.mask)
    assert all(map(torch.equal, pairs[0], expected))
    monkeypatch.delattr(changes, "image_digest" if source == "files" else "_read")
    assert all(map(torch.equal, pairs[0], expected))


def test_a_copy_that_is_under_way_is_waited_for(split, monkeypatch):
    path, expected = split.pairs[0].image, split[0][0]
    whole = path.read_bytes()
    path.write_bytes(whole[:50])
    monkeypatch.setattr(changes.time, "sleep", lambda _: path.write_bytes(whole))
    assert torch.equal(split[0][0], expected)


@pytest.mark.usefixtures("start_method")
def test_a_worker_names_the_file_without_its_traceback(split):
    loader = DataLoader(CachedPairs(split, 1 << 20), num_workers=1, persistent_workers=True)
    list(loader)
    EDITS["mirrored"](split.pairs[1].mask)
    with pytest.raises(fx.DataError, match=r"^1 fault in the data:\n.*scene_001.png: changed"):
        list(loader)
    loader._iterator._shutdown_workers()


@pytest.mark.parametrize("source", SOURCES)
def test_an_edited_annotation_file_is_named_once_and_its_shapes_hold(tmp_path, source):
    shape = {"label": "leaf", "points": [[1, 1], [9, 1], [9, 9]]}
    Image.new("RGB", (16, 12)).save(tmp_path / "a.png")
    (file := tmp_path / "a.json").write_text(json.dumps({"shapes": [shape], "imagePath": "a.png"}))
    pairs = SOURCES[source](fx.open_dataset(tmp_path, val_share=0)["train"])
    expected = pairs[0][1].clone()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        os.utime(file, (1, 1))
        pairs[0]
        assert not caught
        file.write_text(json.dumps({"shapes": [], "imagePath": "a.png"}))
        assert all(torch.equal(pairs[0][1], expected) for _ in range(2))
    assert [str(own.message).split(" changed")[0] for own in caught] == [str(file)]


def test_of_several_masks_the_changed_one_is_named(tmp_path):
    for name in ("a", "b"):
        for kind in ("images", "masks"):
            (tmp_path / name / kind).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name / "images" / f"{name}.png")
        for row in range(3):
            pixels = np.zeros((8, 8), np.uint8)
            pixels[row, :3] = 255
            Image.fromarray(pixels).save(tmp_path / name / "masks" / f"cell_{row}.png")
    split = fx.open_dataset(tmp_path, classes=["background", "cell"], val_share=0)["train"]
    EDITS["mirrored"](tmp_path / "a" / "masks" / "cell_1.png")
    with pytest.raises(fx.DataError, match=r"cell_1\.png: changed"):
        split[0]
