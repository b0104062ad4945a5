"""Every file is used, or counted with its reason."""

import os

import pytest

import fastai_ext as fx
from fastai_ext.data.discover.arrangement import discover
from fastai_ext.data.listing import list_images
from fastai_ext.data.manifest import DataOptions
from tests.data import annotated
from tests.data.discover.test_own_layouts import CLASSES, LABELS, PHOTOS, each
from tests.data.formats.test_annotations import CAT, IMAGES, SETS
from tests.data.formats.test_readers import PUBLIC, write

PAIRS = each("images/{split}/{n}.png", PHOTOS) | each("masks/{split}/{n}.png", LABELS) | CLASSES


def unused_notes(root):
    return [note for note in discover(root, DataOptions()).notes if "not used" in note]


def test_each_file_is_counted_once(tmp_path):
    others = {".git/a/b": "", "run/run.json": "", "run/config.yaml": "", "README.md": ""}
    others |= {"old.json": "{}", "logo.png": None, "mean.npy": "", "std.npy": ""}
    notes = fx.open_dataset(write(tmp_path, PAIRS | others)).notes
    counts = {
        note.partition("since they are ")[2].split()[0].strip(","): int(note.split()[0])
        for note in notes
        if "not used" in note
    }
    assert counts == {"hidden": 3, "neither": 1, "annotations": 1, "images": 1, "arrays": 2}


@pytest.mark.parametrize("name", [name for name in SETS if name != "kaggle"])
def test_a_format_accounts_for_its_files(tmp_path, name):
    assert unused_notes(annotated.write(tmp_path, IMAGES | SETS[name])) == []


@pytest.mark.parametrize("name", ["ADE20K", "Oxford Pets"])
def test_a_public_set_accounts_for_its_files(tmp_path, name):
    assert unused_notes(write(tmp_path, PUBLIC[name][0])) == []


@pytest.mark.parametrize("form", ["{}/train2/{{n}}.png", "more/{}/{{n}}.png"])
def test_labelled_images_in_no_split_are_refused(tmp_path, form):
    more = each(form.format("images"), PHOTOS) | each(form.format("masks"), LABELS)
    with pytest.raises(fx.DataError, match=r"4 labelled image.*\n.*skip_unpaired"):
        fx.open_dataset(write(tmp_path, PAIRS | more))
    assert discover(tmp_path, DataOptions(skip_unpaired=True)).faults == []
    assert discover(tmp_path, DataOptions(), is_early=True).faults == []


def test_a_backup_is_only_counted(tmp_path):
    more = each("backup/images/{n}.png", PHOTOS) | each("backup/masks/{n}.png", LABELS)
    assert discover(write(tmp_path, PAIRS | more), DataOptions()).faults == []


def test_a_folder_that_the_yaml_file_forgets_is_refused(tmp_path):
    more = {"more/images/c.jpg": None, "more/labels/c.txt": annotated.yolo_line(0, *CAT)}
    with pytest.raises(fx.DataError, match="more.images: has 1 labelled"):
        fx.open_dataset(annotated.write(tmp_path, IMAGES | SETS["yolo"] | more))


def test_a_misnamed_mask_of_one_class_makes_no_background(tmp_path):
    files = {f"images/{name}.png": None for name in "abc"}
    files |= {f"masks/{name}.png": [0, 255, 0] for name in ("a_road", "b_car", "cc_car")}
    with (
        pytest.warns(UserWarning, match="no image"),
        pytest.raises(fx.DataError, match="cc_car.png: .* c.png"),
    ):
        fx.open_dataset(write(tmp_path, files | {"classes.txt": "background\nroad\ncar"}))


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    def scandir(path, scan=os.scandir):  # permissions don't hold for root
        if os.fspath(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", os.fspath(path))
        return scan(path)

    (write(tmp_path, PAIRS) / "images/train/locked").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    monkeypatch.setattr(os, "access", lambda path, _: not os.fspath(path).endswith("locked"))
    with pytest.warns(UserWarning, match="locked can't be listed"):
        assert len(list_images(tmp_path / "images")) == 4
    with pytest.warns(UserWarning, match="locked can't be listed"):
        discover(tmp_path, DataOptions())


def test_arrays_beside_a_picture_are_named(tmp_path):
    with pytest.warns(UserWarning, match=r"1 array.*a\.npy"):
        assert list_images(write(tmp_path, {"a.npy": "", "b.png": None})) == [tmp_path / "b.png"]
