"""Folders by region or by kind of defect, and other tools' class files."""

import json

import numpy as np
import pytest
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.dataset import open_manifest
from tests.data.cases import full_palette, with_palette
from tests.data.discover.test_own_layouts import CLASSES, LABELS, OTHERS, PHOTOS, each, labels_of
from tests.data.formats.test_readers import named_labels, write

ROWS, BLANK = list(LABELS.values()), [0] * 40


def rows_in(root, **options):
    """Return the labels, once they are the same by the manifest."""
    dataset = fx.open_dataset(root, val_share=0, **options)
    assert labels_of(open_manifest(dataset.manifest, root)) == labels_of(dataset)
    return labels_of(dataset)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/area{n}/images_png/0.png", "{split}/area{n}/masks_png/0.png"),
        ("all/area{n}/{split}/img/0.jpg", "all/area{n}/{split}/gt/0_mask.png"),
        ("area{n}/{split}_images/0.png", "area{n}/{split}_labels/0.png"),
    ],
)
def test_folders_by_region(tmp_path, image, mask):
    write(tmp_path, each(image, PHOTOS) | each(mask, LABELS) | CLASSES)
    assert rows_in(tmp_path) == {"train": ROWS[:2], "val": ROWS[2:]}


def test_lists_of_names_split_the_regions(tmp_path):
    files = each("{split}ton/img/x{n}.png", PHOTOS) | each("{split}ton/gt/x{n}.png", LABELS)
    write(tmp_path, files | CLASSES | {"train.txt": "x1.png\nx10.png", "val.txt": "x11\nx12"})
    assert rows_in(tmp_path) == {"train": ROWS[:2], "val": ROWS[2:]}


def test_normal_maps_are_no_sound_parts(tmp_path):
    files = each("a/images/{n}.png", PHOTOS) | each("a/masks/{n}.png", LABELS) | CLASSES
    assert rows_in(write(tmp_path, files | each("normal/{n}.png", PHOTOS))) == {"train": ROWS}


def test_an_archives_folders_keep_the_splits_of_masks_beside_images(tmp_path):
    files = each("{split}/{n}.png", PHOTOS) | each("{split}/{n}_mask.png", LABELS)
    write(tmp_path / "zip" / "set", files)
    assert rows_in(tmp_path, classes=["paper", "ink"]) == {"train": ROWS[:2], "val": ROWS[2:]}


def test_rival_masks_in_a_region(tmp_path):
    files = each("{split}/a/images/{n}.png", PHOTOS) | each("{split}/a/gt/{n}.png", LABELS)
    write(tmp_path, files | each("{split}/a/masks/{n}.png", OTHERS) | CLASSES)
    with pytest.raises(fx.DataError, match="gt, masks\n.*masks="):
        fx.open_dataset(tmp_path)
    assert rows_in(tmp_path, masks="gt")["val"] == ROWS[2:]


@pytest.mark.parametrize(
    ("image", "mask", "sound"),
    [
        ("test/dent/{n}.png", "ground_truth/dent/{n}_mask.png", "train/good/1.png"),
        ("cap/test/ko/{n}.png", "cap/ground_truth/ko/{n}.png", "cap/test/ok/1.png"),
        ("Images/Anomaly/{n}.png", "Masks/Anomaly/{n}.png", "Images/Normal/1.png"),
        ("crack/images/{n}.png", "crack/masks/{n}.png", "good/1.png"),
        ("crack/{n}.png", "masks/crack/{n}.png", "good/1.png"),
        ("Crack/Imgs/{n}.jpg", "Crack/Imgs/{n}.png", "no_defect/Imgs/1.jpg"),
    ],
)
def test_sound_parts_need_no_mask(tmp_path, image, mask, sound):
    write(tmp_path, each(image, PHOTOS) | each(mask, LABELS) | each(sound, PHOTOS) | CLASSES)
    with pytest.warns(UserWarning, match="1 image.* sound"):
        assert rows_in(tmp_path) == {"train": [*ROWS, BLANK]}
    assert rows_in(tmp_path, skip_unpaired=True) == {"train": ROWS}
    (tmp_path / mask.format(n=10)).unlink()
    with pytest.raises(fx.DataError, match=r"10\.\w+: has no mask"):
        fx.open_dataset(tmp_path)


def test_datumaros_class_file(tmp_path):
    colours = [[0, 0, 0], [9, 200, 9], [200, 9, 9]]
    meta = {"label_map": {0: "background", 1: "leaf", 2: "rust"}, "segmentation_colors": colours}
    mask = Image.fromarray(np.array([colours[::-1]], np.uint8))
    files = {"images/a.png": None, "masks/a.png": mask, "dataset_meta.json": json.dumps(meta)}
    dataset = fx.open_dataset(write(tmp_path, files), val_share=0)
    assert named_labels(dataset) == {"train": ["rust", "leaf", "background"]}


def test_mapillarys_newest_version_unless_another_is_named(tmp_path):
    files = {"training/images/a.jpg": None}
    for version, names in (("v1.2", ["bird", "curb"]), ("v2.0", ["owl", "kerb"])):
        labels = [{"name": it, "color": [1, 1, 1], "evaluate": it != "x"} for it in [*names, "x"]]
        files[f"config_{version}.json"] = json.dumps({"labels": labels, "version": 1.1})
        mask = with_palette(np.array([[1, 2, 0]], np.uint8), full_palette())
        files[f"training/{version}/labels/a.png"] = mask
    write(tmp_path, files)
    assert named_labels(fx.open_dataset(tmp_path, val_share=0)) == {"train": ["kerb", None, "owl"]}
    dataset = fx.open_dataset(tmp_path, val_share=0, masks="v1.2/labels")
    assert named_labels(dataset) == {"train": ["curb", None, "bird"]}
