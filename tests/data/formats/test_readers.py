from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.classes import ClassTable
from fastai_ext.data.discover import arrangement
from fastai_ext.data.formats.layout import Layout, Pairing
from fastai_ext.data.manifest import Source
from fastai_ext.data.pair import Pair
from fastai_ext.imaging.decoding import RawMask
from tests.data.cases import full_palette, with_palette


def write(root, files):
    """Write texts, masks of one row, and for None a photo of that row's size."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content, "utf-8")
        elif isinstance(content, list):
            Image.fromarray(np.array([content], np.uint8)).save(path)
        else:
            (content or Image.new("RGB", (3, 1))).save(path)
    return root


def named_labels(dataset):
    names = dict(enumerate(dataset.classes)) | {dataset.ignore_index: None}
    return {
        split: [names[label] for label in dataset[split][0][1][0].tolist()] for split in dataset
    }


PUBLIC = {
    "Pascal VOC": (
        {
            **{f"VOC2012/JPEGImages/{stem}.jpg": None for stem in "abc"},
            "VOC2012/SegmentationClass/a.png": with_palette(
                np.array([[0, 15, 255]], np.uint8), full_palette()
            ),
            "VOC2012/SegmentationClass/b.png": [20, 1, 0],
            "VOC2012/SegmentationObject/a.png": [1, 2, 3],
            "VOC2012/ImageSets/Segmentation/train.txt": "a\n",
            "VOC2012/ImageSets/Segmentation/val.txt": "b\r\n",
        },
        {"train": ["background", "person", None], "val": ["tvmonitor", "aeroplane", "background"]},
    ),
    "ADE20K": (
        {
            "images/training/ADE_train_1.jpg": None,
            "images/validation/ADE_val_1.jpg": None,
            "annotations/training/ADE_train_1.png": [0, 1, 150],
            "annotations/validation/ADE_val_1.png": [2, 2, 0],
            "objectInfo150.txt": "Idx\tRatio\tTrain\tVal\tName\n"
            + "".join(f"{number}\t0.1\t9\t9\tn{number}, alias\n" for number in range(1, 151)),
        },
        {"train": [None, "n1, alias", "n150, alias"], "val": ["n2, alias", "n2, alias", None]},
    ),
    "Cityscapes": (
        {
            "leftImg8bit/train/ulm/ulm_1_leftImg8bit.png": None,
            "leftImg8bit/val/bonn/bonn_1_leftImg8bit.png": None,
            "gtFine/train/ulm/ulm_1_gtFine_labelIds.png": [7, 0, 33],
            "gtFine/train/ulm/ulm_1_gtFine_instanceIds.png": [99, 99, 99],
            "gtFine/val/bonn/bonn_1_gtFine_labelIds.png": [26, 9, 24],
        },
        {"train": ["road", None, "bicycle"], "val": ["car", None, "person"]},
    ),
    "CamVid": (
        {
            "train/a.png": None,
            "trainannot/a.png": [0, 11, 10],
            "val/b.png": None,
            "valannot/b.png": [3, 3, 8],
        },
        {"train": ["sky", None, "bicyclist"], "val": ["road", "road", "car"]},
    ),
    "Oxford Pets": (
        {
            "images/pug_1.jpg": None,
            "annotations/trimaps/pug_1.png": [1, 2, 3],
            "images/pug_2.jpg": None,
            "annotations/trimaps/pug_2.png": [2, 2, 1],
            "annotations/trainval.txt": "pug_1 1 2 3",
            "annotations/test.txt": "pug_2 1 2 3",
        },
        {"train": ["pet", "background", "border"], "test": ["background", "background", "pet"]},
    ),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_set_is_read_by_its_own_convention(tmp_path, name):
    files, expected = PUBLIC[name]
    dataset = fx.open_dataset(write(tmp_path, files), val_share=0)
    assert (dataset.layout, named_labels(dataset)) == (name, expected)


def test_camvid_in_colour(tmp_path):
    colours = np.array([[(128, 128, 128), (0, 0, 0), (64, 0, 128)]], np.uint8)
    files = {
        "701_StillsRaw_full/a.png": None,
        "LabeledApproved_full/a_L.png": Image.fromarray(colours),
        "label_colors.txt": "64 0 128\tCar\n128 128 128\t\tSky\n0 0 0\t\tVoid\n",
    }
    dataset = fx.open_dataset(write(tmp_path, files), val_share=0)
    assert named_labels(dataset) == {"train": ["Sky", None, "Car"]}
    assert dataset.palette == [(64, 0, 128), (128, 128, 128)]


TRUTH = {"train": ["a", "b", "c"], "val": ["c", "c", "a"]}


def two_pairs(image, mask):
    files = {"classes.txt": "a\nb\nc"}
    for split, labels in {"train": [0, 1, 2], "valid": [2, 2, 0]}.items():
        files |= {image.format(split): None, mask.format(split): labels}
    return files


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/images/x.jpg", "{}/labels/x.png"),
        ("Images/{}/x.jpg", "Annotations/{}/x.png"),
        ("img_dir/{}/x.jpg", "ann_dir/{}/x.png"),
        ("{}/x.jpg", "{}_labels/x_L.png"),
        ("{}_images/x.jpg", "{}_masks/x.png"),
        ("{}/x.jpg", "{}/x_mask.png"),
    ],
)
def test_usual_arrangements_of_folders(tmp_path, image, mask):
    assert named_labels(fx.open_dataset(write(tmp_path, two_pairs(image, mask)))) == TRUTH


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": '"p/train 1.jpg" q/train.png', "val.txt": "p/valid 1.jpg\tq/valid.png"},
        {
            "train.csv": "\ufeffMask;Image\r\nq\\train.png;p\\train 1.jpg\r\n\r\n",
            "validation.csv": "Our pairs\nimage,mask\np/valid 1.jpg, q/valid.png",
        },
        {
            "pairs.csv": "image,mask,split\np/train 1.jpg,q/train.png,train\n"
            "p/valid 1.jpg,q/valid.png,Val"
        },
    ],
)
def test_lists_of_pairs(tmp_path, lists):
    root = write(tmp_path, two_pairs("p/{} 1.jpg", "q/{}.png") | lists)
    assert named_labels(fx.open_dataset(root)) == TRUTH


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("p/train.jpg q/gone.png", "line 2 names .*gone.png"),
        ("p/train.jpg", "line 2 is"),
        ('"p/train.jpg q/train.png', "line 2 names"),
    ],
)
def test_a_wrong_line_of_a_list_is_named(tmp_path, line, message):
    lists = {"train.txt": f"p/valid.jpg q/valid.png\n{line}"}
    with pytest.raises(fx.DataError, match=message):
        fx.open_dataset(write(tmp_path, two_pairs("p/{}.jpg", "q/{}.png") | lists))


@pytest.mark.parametrize("names", [("train2017", "val2017"), ("train_set", "eval")])
def test_other_names_of_splits_are_kept_apart(tmp_path, names):
    write(tmp_path, two_pairs("images/{}/a.jpg", "masks/{}/a.png"))
    for kind in ("images", "masks"):
        for old, new in zip(("train", "valid"), names, strict=True):
            (tmp_path / kind / old).rename(tmp_path / kind / new)
    assert named_labels(fx.open_dataset(tmp_path)) == TRUTH


def test_lists_of_names_split_one_folder(tmp_path):
    lists = {"train.txt": "train 1", "val.txt": "images/valid 1.jpg"}
    write(tmp_path, two_pairs("images/{} 1.jpg", "masks/{} 1.png") | lists)
    assert named_labels(fx.open_dataset(tmp_path)) == TRUTH


def test_a_folder_that_is_in_no_split_is_named(tmp_path):
    others = {"images/holdout/a.jpg": None}
    write(tmp_path, two_pairs("images/train/{}.jpg", "masks/train/{}.png") | others)
    with pytest.warns(UserWarning, match="holdout.* in no split"):
        fx.open_dataset(tmp_path)


def test_borrowed_folders_keep_the_users_own_labels(tmp_path):
    files = {"train/a.jpg": None, "trainannot/a.png": [0, 255, 0]}
    with pytest.warns(UserWarning, match="2 classes were inferred"):
        assert fx.open_dataset(write(tmp_path, files), val_share=0)["train"][0][1].sum() == 1
    table = "id,name\n" + "".join(f"{number},n{number}\n" for number in range(1, 12))
    write(tmp_path, {"trainannot/a.png": [1, 2, 11], "classes.csv": table})
    assert named_labels(fx.open_dataset(tmp_path, val_share=0)) == {"train": ["n1", "n2", "n11"]}


def test_a_lists_header_says_which_column_is_the_mask(tmp_path):
    lists = {
        "pairs.csv": "gt,image,split\nq/train.png,p/train.jpg,train\nq/valid.png,p/valid.jpg,val"
    }
    write(tmp_path, two_pairs("p/{}.jpg", "q/{}.png") | lists)
    assert named_labels(fx.open_dataset(tmp_path)) == TRUTH


def test_an_unknown_split_is_not_trained_on(tmp_path):
    lists = {"pairs.csv": "p/train.jpg,q/train.png,train\np/valid.jpg,q/valid.png,holdout"}
    with pytest.raises(fx.DataError, match=r"line 2 names no split.*holdout"):
        fx.open_dataset(write(tmp_path, two_pairs("p/{}.jpg", "q/{}.png") | lists))


@pytest.mark.parametrize(("stored", "listed"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")])
def test_a_list_finds_accents_in_either_form(tmp_path, stored, listed):
    lists = {
        "pairs.txt": "".join(
            f"{listed}/{split}.jpg q/{split}.png {split}\n" for split in ("train", "valid")
        )
    }
    root = write(tmp_path, two_pairs(stored + "/{}.jpg", "q/{}.png") | lists)
    assert named_labels(fx.open_dataset(root)) == TRUTH


def test_a_folder_without_data_says_what_is_expected(tmp_path):
    with pytest.raises(fx.DataError, match="images/train"):
        fx.open_dataset(write(tmp_path, {"notes/readme.txt": "Hello"}))


@dataclass(frozen=True)
class Drawn:
    """A mask that is no file."""

    name: str
    row: tuple[int, ...]

    def read(self):
        return RawMask(np.array([self.row], np.uint8), "grey")

    def cache_key(self):
        return self.row


def test_a_new_reader_brings_its_own_masks_and_ids(tmp_path, monkeypatch):
    def guess(root, options):
        pair = Pair("a", root / "a.png", Drawn("the shapes of a", row))
        table = ClassTable.from_names(["paper", "ink"], "the shapes' classes")
        return Layout(
            Source(reader="shapes", name="shapes"),
            root,
            {"train": Pairing([pair])},
            table,
            ids_are_known=True,
        )

    monkeypatch.setattr(arrangement, "GUESSES", [guess, *arrangement.GUESSES])
    write(tmp_path, {"a.png": None, "labels.txt": "not\nthese\nnames"})
    row = (0, 1, 1)
    dataset = fx.open_dataset(tmp_path, val_share=0)
    assert named_labels(dataset) == {"train": ["paper", "ink", "ink"]}
    row = (0, 0, 255)  # inference would take this for black and white
    with pytest.raises(fx.DataError, match="the shapes of a: has the value 255"):
        fx.open_dataset(tmp_path, val_share=0)
