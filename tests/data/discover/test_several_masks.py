"""A mask for each class or each object."""

import numpy as np
import pytest

import fastai_ext as fx
from fastai_ext.data.dataset import open_manifest
from fastai_ext.data.manifest import DataOptions
from fastai_ext.data.migrations import open_early_run
from tests.data.formats.test_readers import write

pytestmark = pytest.mark.filterwarnings("error")

TRUTH = {"a": "..rrrr.cc.", "a_2": "c....rr...", "b": "...rrr...."}
NAMES = {"r": "road", "c": "car"}
PHOTOS = {f"images/{stem}.png": [9] * 10 for stem in TRUTH}


def white(row, letters):
    return [255 * (letter in letters) for letter in row]


def layers(pattern, *, keep_empty=False):
    return {
        pattern.format(stem=stem, name=name, number=number): white(row, letter)
        for stem, row in TRUTH.items()
        for number, (letter, name) in enumerate(NAMES.items(), 1)
        if keep_empty or letter in row
    }


def rows(dataset):
    """Draw each mask with its classes' initials."""
    letters = {label: name[0].replace("b", ".") for label, name in enumerate(dataset.classes)}
    letters[dataset.ignore_index] = "?"
    return {
        pair.name: "".join(letters[label] for label in dataset[split][index][1][0].tolist())
        for split in dataset
        for index, pair in enumerate(dataset[split].pairs)
    }


@pytest.mark.parametrize("keep_empty", [False, True])
@pytest.mark.parametrize("classes", [None, "road\ncar", "car\nbackground\nroad\nsky"])
@pytest.mark.parametrize(
    "pattern",
    [
        "masks/{name}/{stem}.png",
        "masks/{name}/{stem}_{name}.png",
        "masks/{stem}_class_{name}.png",
        "masks/{stem}-{name}.png",
        "masks/{stem}_{name}_mask.png",
        "masks/{stem}_{name}_{number}.png",
        "masks/{stem}/{name}.png",
    ],
)
def test_classes_by_name(tmp_path, pattern, classes, keep_empty):
    files = PHOTOS | layers(pattern, keep_empty=keep_empty)
    write(tmp_path, files | ({"classes.txt": classes} if classes else {}))
    assert rows(fx.open_dataset(tmp_path)) == TRUTH


@pytest.mark.parametrize("classes", [["background", "road", "car"], ["road", "car"]])
@pytest.mark.parametrize(
    "pattern",
    [
        "masks/{number}/{stem}.png",
        "masks/{stem}_class{number}.png",
        "masks/class_{number}/{stem}.png",
    ],
)
def test_classes_by_number(tmp_path, pattern, classes):
    write(tmp_path, PHOTOS | layers(pattern))
    assert fx.open_dataset(tmp_path).classes == ["background", "class 1", "class 2"]
    assert rows(fx.open_dataset(tmp_path, classes=classes)) == TRUTH


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/train/{}.png", "masks/{name}/train/{stem}.png"),
        ("train/images/{}.png", "train/masks/{name}/{stem}.png"),
        ("train/x{}.png", "train/x{stem}_{name}.png"),
        ("{0}/images/{0}.png", "{stem}/masks/{name}.png"),
    ],
)
def test_other_places_for_classes(tmp_path, image, mask):
    write(tmp_path, {image.format(stem): [9] * 10 for stem in TRUTH} | layers(mask))
    assert list(rows(fx.open_dataset(tmp_path, val_share=0)).values()) == list(TRUTH.values())


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{stem}_mask_{number}.png"),
        ("images/{}.png", "masks/{stem}_cell{number}.png"),
        ("images/{}.png", "masks/{stem}/{number}.png"),
        ("x({}).png", "x({stem})_mask_{number}.png"),
        ("stage1_train/{0}/images/{0}.png", "stage1_train/{stem}/masks/f3e{name}{stem}9c0d.png"),
    ],
)
def test_objects_are_united(tmp_path, image, mask):
    files = {name.replace("_mask_1", "_mask"): row for name, row in layers(mask).items()}
    write(tmp_path, {image.format(stem): [9] * 10 for stem in TRUTH} | files)
    dataset = fx.open_dataset(tmp_path, classes=["background", "r"], val_share=0)
    assert list(rows(dataset).values()) == [row.replace("c", "r") for row in TRUTH.values()]


def test_the_same_numbers_for_each_image_are_ambiguous(tmp_path):
    write(tmp_path, PHOTOS | layers("masks/{stem}_mask_{number}.png", keep_empty=True))
    with pytest.raises(fx.DataError, match=r"objects or classes.*\n.*classes="):
        fx.open_dataset(tmp_path)
    assert rows(fx.open_dataset(tmp_path, classes=["background", "road", "car"])) == TRUTH
    assert rows(fx.open_dataset(tmp_path, classes=["background", "r"]))["a"] == "..rrrr.rr."


def test_objects_that_hold_their_class_keep_it(tmp_path):
    files = {
        f"masks/{stem}_{number}.png": [(letter == own) * ".rc".index(own) for letter in row]
        for stem, row in {"a": TRUTH["a"], "b": TRUTH["b"]}.items()
        for number, own in enumerate(sorted(set(row) - {"."}), 7)
    }
    write(tmp_path, files | {"images/a.png": [9] * 10, "images/b.png": [9] * 10})
    dataset = fx.open_dataset(tmp_path, classes=["background", "road", "car"])
    assert rows(dataset) == {"a": TRUTH["a"], "b": TRUTH["b"]}


def test_the_ids_of_a_class_file_elsewhere_do_not_move_named_classes(tmp_path):
    write(tmp_path, PHOTOS | layers("masks/{name}/{stem}.png"))
    write(tmp_path, {"mine.csv": "id,name\n1,background\n2,road\n9,car"})
    assert rows(fx.open_dataset(tmp_path, classes=tmp_path / "mine.csv")) == TRUTH


def test_the_smaller_class_wins_and_ignored_pixels_win_over_all(tmp_path):
    drawn = {"cup": "....cc....", "disc": ".dddddddd.", "ignore": "iiiii....."}
    files = {f"masks/{name}/a.png": white(row, name[0]) for name, row in drawn.items()}
    write(tmp_path, files | {"images/a.png": [9] * 10, "classes.txt": "cup\ndisc"})
    assert rows(fx.open_dataset(tmp_path, val_share=0)) == {"a": "?????cddd."}


def test_an_image_without_any_file(tmp_path):
    files = PHOTOS | {"images/z.png": [9] * 10}
    write(tmp_path, files | layers("masks/{name}/{stem}.png"))
    with pytest.warns(UserWarning, match=r"count as background: .*z\.png"):
        assert rows(fx.open_dataset(tmp_path))["z"] == "." * 10
    assert rows(fx.open_dataset(tmp_path, skip_unpaired=True)) == TRUTH
    with pytest.raises(fx.DataError, match=r"z\.png: has no mask"):
        fx.open_dataset(write(tmp_path, layers("masks/{name}/{stem}.png", keep_empty=True)))


def test_soft_layers_need_a_threshold(tmp_path):
    soft = {"masks/road/b.png": [0, 0, 90, 200, 255, 255, 9, 0, 0, 0]}
    write(tmp_path, PHOTOS | layers("masks/{name}/{stem}.png") | soft)
    with pytest.raises(fx.DataError, match=r"b\.png.*\n.*threshold"):
        fx.open_dataset(tmp_path)
    assert rows(fx.open_dataset(tmp_path, threshold=128)) == TRUTH


def test_a_class_that_the_list_lacks_is_named(tmp_path):
    write(tmp_path, PHOTOS | layers("masks/{name}/{stem}.png"))
    with pytest.raises(fx.DataError, match="masks of car, which"):
        fx.open_dataset(tmp_path, classes=["background", "road", "vehicle"])


def test_a_new_class_does_not_shift_a_runs_labels(tmp_path):
    write(tmp_path, PHOTOS | layers("masks/{name}/{stem}.png"))
    manifest = fx.open_dataset(tmp_path).manifest
    assert rows(open_manifest(manifest, tmp_path)) == TRUTH
    (tmp_path / "masks/car").rename(tmp_path / "masks/van")
    with pytest.raises(fx.DataError, match="has masks of van, which the list of classes"):
        open_manifest(manifest, tmp_path)
    with pytest.raises(fx.DataError, match="has 'road' where the run has 'car'"):
        open_early_run(tmp_path, DataOptions(), classes=None, labels=manifest.labels.to_json())


def test_a_run_that_began_on_one_class_goes_on(tmp_path):
    write(tmp_path, PHOTOS | layers("masks/{stem}_{name}.png"))
    with pytest.warns(UserWarning, match="goes on with one mask|inferred"):
        dataset = open_early_run(
            tmp_path, DataOptions(), classes=["class 0", "class 1"], labels=None
        )
    assert sum(np.sum(dataset[split].class_pixels()[1]) for split in dataset) == 9
