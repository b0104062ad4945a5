"""Folders, lists and files under their owners' names, and what lies among them."""

import json

import numpy as np
import pytest
from PIL import Image

import fastai_ext as fx
from fastai_ext.base.files import atomic_write
from fastai_ext.data.dataset import open_for_model, open_manifest
from fastai_ext.data.discover.pairing import guess_pairs
from fastai_ext.data.listing import list_images
from fastai_ext.data.manifest import DataOptions
from fastai_ext.data.migrations import open_early_run
from fastai_ext.inference.outputs import _encode_mask
from tests.data.formats.test_readers import write

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
PHOTO = Image.fromarray(RNG.integers(0, 256, (1, 40, 3), np.uint8))
LABELS = {
    number: RNG.integers(0, 2, 40).tolist() for number in (1, 10, 11, 12)
}  # 1 must not get the mask of 10
OTHERS = {number: RNG.integers(0, 2, 40).tolist() for number in LABELS}
VIEW = dict.fromkeys(LABELS, [0] * 5 + [1] * 30 + [0] * 5)
PHOTOS = dict.fromkeys(LABELS, PHOTO)
CLASSES = {"classes.txt": "paper\nink"}


def each(pattern, contents):
    """Name a file for each number. The last two are for validation."""
    return {
        pattern.format(n=number, split="train" if number < 11 else "val"): content
        for number, content in contents.items()
    }


def labels_of(dataset):
    return {split: [mask[0].tolist() for _, mask in dataset[split]] for split in dataset}


def assert_reads(root, truth=LABELS, *, has_splits=False, **options):
    rows = list(truth.values())
    expected = {"train": rows[:2], "val": rows[2:]} if has_splits else {"train": rows}
    assert labels_of(fx.open_dataset(root, val_share=0, **options)) == expected


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("PNGImages/p{n}.png", "PedMasks/p{n}_mask.png"),
        ("bilder/{split}/{n}.png", "zeichnung/{split}/{n}.png"),
        ("{split}/frames/{n}.png", "{split}/drawn/{n}.png"),
        ("x_{split}/{n}.png", "y_{split}/{n}.png"),
        ("{split}/{n}.png", "{split}_cleaned/{n}.png"),
        ("{split}/{n}.png", "{split}/masks/{n}.png"),
        ("{n}.png", "masks/{n}.png"),
        ("images/{n}.png", "masks/mask_{n}.png"),
        ("images/{split}/image{n}.png", "masks/{split}/gt{n}.png"),
        ("images/um_{n}.png", "gt/um_road_{n}.png"),
        ("image_{n}.png", "label_{n}.png"),
        ("{split}/{n:02}_sat.jpg", "{split}/{n:02}_mask.png"),
        ("all/{n}.jpg", "all/{n}.png"),
        ("{n}.tif", "{n}.png"),
        ("patient{n}/a.png", "patient{n}/a_mask.png"),
        ("{n}/image.png", "{n}/mask.png"),
    ],
)
def test_own_names_need_no_option(tmp_path, image, mask):
    write(tmp_path, each(image, PHOTOS) | each(mask, LABELS) | CLASSES)
    assert_reads(tmp_path, has_splits="split" in image)


def test_numbers_that_differ_are_not_paired(tmp_path):
    write(tmp_path, each("images/img_{n}.png", PHOTOS) | each("masks/gt_{n}00.png", LABELS))
    with pytest.warns(UserWarning, match="no image"), pytest.raises(fx.DataError, match="no mask"):
        fx.open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "contents"),
    [
        ("mask", "1st_manual", VIEW),
        ("mask", "vessels", VIEW),
        ("masks", "labels", OTHERS),
        ("anna", "ben", OTHERS),
        ("masks/expert1", "masks/expert2", OTHERS),
    ],
)
@pytest.mark.parametrize("form", ["{{split}}/{}/{{n}}.png", "{}/{{split}}/{{n}}.png"])
def test_rival_folders_are_named_and_the_option_chooses(tmp_path, form, first, second, contents):
    files = each(form.format(first), contents) | each(form.format(second), LABELS)
    write(tmp_path, files | each(form.format("images"), PHOTOS) | CLASSES)
    names = ", ".join(name.rpartition("/")[2] for name in (first, second))
    with pytest.raises(fx.DataError, match=f"{names}\n.*masks="):
        fx.open_dataset(tmp_path)
    assert_reads(tmp_path, has_splits=True, masks=second)
    assert_reads(tmp_path, contents, has_splits=True, masks=first, images="images")


def test_rival_images_and_a_wrong_name(tmp_path):
    files = each("left/{n}.png", PHOTOS) | each("right/{n}.png", PHOTOS)
    write(tmp_path, files | each("masks/{n}.png", LABELS) | CLASSES)
    with pytest.raises(fx.DataError, match=r"left, right\n.*images="):
        fx.open_dataset(tmp_path)
    assert fx.open_dataset(tmp_path, images="right")["val"].image_paths[0].parent.name == "right"
    with pytest.raises(fx.DataError, match=r"no folder 'rihgt'\n.*left, masks, right"):
        fx.open_dataset(tmp_path, images="rihgt")


def test_a_run_that_has_begun_keeps_its_folder(tmp_path):
    files = each("mask/{n}.png", VIEW) | each("1st_manual/{n}.png", LABELS)
    write(tmp_path, files | each("images/{n}.png", PHOTOS) | CLASSES)
    classes = ["paper", "ink"]
    with pytest.warns(UserWarning, match="(?s)goes on with one mask.*mask, 1st_manual"):
        dataset = open_early_run(tmp_path, DataOptions(), classes=classes, labels=None)
    assert labels_of(open_manifest(dataset.manifest, tmp_path))["val"][0] == VIEW[1]
    with pytest.raises(fx.DataError, match="1st_manual"):
        open_for_model(tmp_path, DataOptions(), classes=classes)


@pytest.mark.parametrize(
    ("pattern", "contents"),
    [
        ("labels/{n}.png", {n: [255 * label for label in row] for n, row in LABELS.items()}),
        ("masks_small/{n}.png", {n: row[::2] for n, row in LABELS.items()}),
        ("masks_old/{n}.png", OTHERS),
        ("depth/{n}.png", OTHERS),
        ("annotated/{n}.png", PHOTOS),
        ("labels/{n}.txt", dict.fromkeys(LABELS, "0 0.5 0.5 1 1")),
        ("masks/{n}_mask_edges.png", {1: OTHERS[1]}),
        ("masks/{n}_mask.npy", dict.fromkeys(LABELS, "no array")),
        ("masks/{n}_distance.npy", dict.fromkeys(LABELS, "no array")),
        ("images/mean.npy", {1: "no array"}),
    ],
)
def test_what_is_no_rival_raises_no_question(tmp_path, pattern, contents):
    files = each("images/{n}.png", PHOTOS) | each("masks/{n}_mask.png", LABELS)
    assert_reads(write(tmp_path, files | each(pattern, contents) | CLASSES))


@pytest.mark.parametrize("mask", ["{n}_mask.png", "drawn/{n}.png"])
def test_runs_and_predictions_are_no_data(tmp_path, mask):
    run = {"run.json": "{}", "config.yaml": "", "predictions.png": PHOTO}
    files = each("{n}.jpg", PHOTOS) | each(mask, LABELS) | CLASSES
    write(tmp_path, files | {f"runs/first/{name}": content for name, content in run.items()})
    for name, row in (each("out/{n}.png", OTHERS) | each("{n}.png", OTHERS)).items():
        with atomic_write(tmp_path / name) as file:
            file.write(_encode_mask(np.array([row], np.uint8), [(0, 0, 0), (9, 9, 200)]))
    assert_reads(tmp_path)


def test_predictions_in_the_masks_folder_are_labels(tmp_path):
    write(tmp_path, each("images/{n}.jpg", PHOTOS) | CLASSES)
    for name, row in each("masks/{n}.png", LABELS).items():
        with atomic_write(tmp_path / name) as file:
            file.write(_encode_mask(np.array([row], np.uint8), [(0, 0, 0), (9, 9, 200)]))
    assert_reads(tmp_path)


def test_lists_of_any_name(tmp_path):
    def rows(*numbers):
        return "\n".join(f"a/{number}.png,b/{99 - number}.png" for number in numbers)

    files = {f"b/{99 - number}.png": row for number, row in LABELS.items()}
    files |= each("a/{n}.png", PHOTOS) | CLASSES | {"notes.txt": "\0\0 is no text"}
    write(tmp_path, files | {"my_train_files.txt": rows(1, 10), "fold-val.csv": rows(11, 12)})
    assert_reads(tmp_path, has_splits=True)
    with pytest.raises(fx.DataError, match=r"several lists of pairs: .*tiles\.csv"):
        fx.open_dataset(write(tmp_path, {"tiles.csv": rows(1)}))


def test_labelmes_export_in_vocs_form(tmp_path):
    files = each("JPEGImages/{n}.jpg", PHOTOS) | each("SegmentationClassPNG/{n}.png", LABELS)
    files |= {"SegmentationClass/1.npy": "", "class_names.txt": "_background_\nink"}
    assert_reads(write(tmp_path, files | each("SegmentationObjectPNG/{n}.png", OTHERS)))
    assert_reads(tmp_path, OTHERS, masks="SegmentationObjectPNG")


@pytest.mark.parametrize(
    ("image", "mask"), [("a/1.npy", "b/1.npy"), ("a/1.png", "b/1.npy"), ("a/1.npy", "a/1_gt.png")]
)
def test_arrays_are_paired(tmp_path, image, mask):
    write(tmp_path, {image: "", mask: ""})
    [pair] = guess_pairs(tmp_path / "a", (tmp_path / mask).parent).pairs
    assert pair.files == [tmp_path / image, tmp_path / mask]


@pytest.mark.parametrize(
    ("ending", "name"), [(".dcm", "DICOM"), (".nii.gz", "NIfTI"), (".HEIC", "HEIC")]
)
def test_formats_that_cannot_be_read_are_named(tmp_path, ending, name):
    write(tmp_path, {f"images/7{ending}": "", **CLASSES})
    assert list_images(tmp_path) == [tmp_path / f"images/7{ending}"]
    with pytest.raises(fx.DataError, match=name):
        fx.open_dataset(tmp_path)
    write(tmp_path, each("images/{n}.png", PHOTOS) | each("masks/{n}.png", LABELS))
    with pytest.warns(UserWarning, match=f"1 {name} file"):
        assert_reads(tmp_path)
    with pytest.warns(UserWarning, match="no image"), pytest.raises(fx.DataError, match=name):
        fx.open_dataset(write(tmp_path, {"masks/7.png": LABELS[1]}))


def nnunet(labels, channels=1):
    about = {"channel_names": dict(enumerate("RGB"[:channels])), "file_ending": ".png"}
    files = {f"imagesTr/a_1_{band:04d}.png": [band, 7, 8, 9] for band in range(channels)}
    files |= {"labelsTr/a_1.png": [0, 1, 2, 3], "imagesTs/b_0000.png": [0]}
    return files | {"dataset.json": json.dumps(about | {"labels": labels})}


@pytest.mark.parametrize(
    ("labels", "classes", "row"),
    [
        ({"background": 0, "b": 2, "a": 1, "ignore": 3}, ["background", "a", "b"], [0, 1, 2, 255]),
        ({"0": "air", "1": "a", "2": "b", "3": "c"}, ["air", "a", "b", "c"], [0, 1, 2, 3]),
        ({"background": 0, "a": [1, 3], "b": [2]}, ["background", "a", "b"], [0, 1, 2, 1]),
    ],
)
def test_nnunet(tmp_path, labels, classes, row):
    dataset = fx.open_dataset(write(tmp_path, nnunet(labels, channels=3)), val_share=0)
    image, mask = dataset["train"][0]
    assert (dataset.classes, mask.tolist()) == (classes, [row])
    assert image[:, 0].tolist() == [[band, 7, 8, 9] for band in range(3)]


def test_classes_that_are_given_order_or_rename_a_formats_own(tmp_path):
    write(tmp_path, nnunet({"background": 0, "a": 1, "b": 2, "c": 3}))
    assert_reads(tmp_path, {1: [0, 3, 1, 2]}, classes=["b", "c", "a"])
    assert_reads(tmp_path, {1: [0, 1, 2, 3]}, classes=["x", "y", "z"])
    with pytest.raises(fx.DataError, match="lacks c"):
        fx.open_dataset(tmp_path, classes=["background", "b", "a", "z"])


def test_nnunets_regions_need_names_for_the_stored_values(tmp_path):
    write(tmp_path, nnunet({"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}))
    with pytest.raises(fx.DataError, match=r"regions that overlap \(whole\).*\n.*classes="):
        fx.open_dataset(tmp_path)
    assert_reads(tmp_path, {1: [0, 1, 2, 255]}, classes=["background", "rim", "core"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"imagesTr/a_1_0003.png": [0] * 4}, "channels 0, 1, 3, but dataset.json names 2"),
        ({"imagesTr/a_1_0001.png": [0] * 5}, "no grey image of the size"),
        ({"dataset.json": "[]"}, "not as nnU-Net has it"),
    ],
)
def test_nnunets_faults(tmp_path, change, message):
    with pytest.raises(fx.DataError, match=message):
        fx.open_dataset(write(tmp_path, nnunet({"background": 0, "a": [1, 2, 3]}, 2) | change))
