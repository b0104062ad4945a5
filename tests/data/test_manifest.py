"""What was guessed once holds: after a move, with more files, and under other options."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.dataset import open_for_model, open_manifest, reopen
from fastai_ext.data.manifest import DataOptions, Manifest
from fastai_ext.data.migrations import open_early_run
from tests.data import annotated
from tests.data.formats.test_readers import PUBLIC, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLASSES = {"classes.txt": "paper\nink"}
PAIR = {"images/a.png": None, "masks/a.png": [0, 255, 0]}


def stored(root, **options):
    """Return a set's manifest, as it comes back from JSON."""
    manifest = fx.open_dataset(root, val_share=0, **options).manifest
    again = Manifest.model_validate(json.loads(json.dumps(manifest.model_dump(mode="json"))))
    assert again == manifest
    return again


def rows(dataset):
    return {split: [mask[0].tolist() for _, mask in dataset[split]] for split in dataset}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_moved_set_reads_the_same(tmp_path, name):
    manifest = stored(root := write(tmp_path / "here", PUBLIC[name][0]))
    before = rows(fx.open_dataset(root, val_share=0))
    after = reopen(manifest, root.rename(tmp_path / "there"), manifest.options)
    assert (rows(after), after.manifest) == (before, manifest)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{split}/{n}.png", "masks/{split}/{n}_L.png"),
        ("zip/{split}/img/image_{n}.png", "zip/{split}/gt/gt_{n}.png"),
        ("{split}_frames/{n}_sat.png", "{split}_drawn/{n}_mask.png"),
        ("{split}/x{n}.jpg", "{split}/x{n}.png"),
        ("images/{split}/{n}.png", "masks/ink/{split}/{n}.png"),
        ("{split}/p{n}/images/a.png", "{split}/p{n}/masks/ink.png"),
    ],
)
def test_later_files_and_splits_are_found(tmp_path, image, mask):
    def add(split, n, row):
        write(tmp_path, {image.format(split=split, n=n): None, mask.format(split=split, n=n): row})

    add("train", 1, [255, 0, 0])
    add("train", 2, [0, 255, 0])
    manifest = stored(tmp_path, classes=["background", "ink"])
    add("train", 3, [0, 0, 255])
    add("test", 4, [255, 0, 255])
    expected = {"train": np.eye(3).tolist(), "test": [[1, 0, 1]]}
    assert rows(open_manifest(manifest, tmp_path)) == expected


def test_a_later_list_is_found_but_no_split_that_was_passed_over(tmp_path):
    write(tmp_path / "a", PAIR | CLASSES | {"train.txt": "images/a.png masks/a.png"})
    manifest = stored(tmp_path / "a")
    write(tmp_path / "a", {"test.txt": "images/a.png masks/a.png"})
    assert list(open_manifest(manifest, tmp_path / "a")) == ["train", "test"]

    files = PUBLIC["Cityscapes"][0]
    write(tmp_path / "b", files | {name.replace("val", "test"): files[name] for name in files})
    assert list(open_manifest(stored(tmp_path / "b"), tmp_path / "b")) == ["train", "val"]


def test_what_would_be_guessed_otherwise_by_now_changes_nothing(tmp_path):
    manifest = stored(write(tmp_path, PAIR | CLASSES))
    write(tmp_path, {"labels/a.png": [255, 0, 0]})
    assert rows(open_manifest(manifest, tmp_path)) == {"train": [[0, 1, 0]]}
    (tmp_path / "masks").rename(tmp_path / "gt")
    with pytest.raises(fx.DataError, match=r"no pairs where the run found them \(.*images, masks"):
        open_manifest(manifest, tmp_path)


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools' own
def test_masks_that_are_added_to_annotations_do_not_replace_them(tmp_path):
    content = annotated.coco({"a.jpg": [(1, annotated.polygon(2, 3, 12, 15))]}, {1: "cat"})
    manifest = stored(annotated.write(tmp_path, {"images/a.jpg": None, "x.json": content}))
    write(tmp_path, {"masks/a.png": Image.new("L", annotated.SIZE[::-1], 1)})
    options, labels = manifest.options, manifest.labels.to_json()
    for dataset in (
        open_manifest(manifest, tmp_path),
        reopen(manifest, tmp_path, replace(options, classes=["background", "lion"])),
        open_early_run(tmp_path, options, classes=None, labels=labels),
    ):
        assert dataset["train"].class_pixels().tolist() == [600 - 120, 120]


def test_options_change_only_what_they_name(tmp_path):
    manifest = stored(write(tmp_path, PAIR | CLASSES))
    write(tmp_path, {"images/b.png": None, "masks/b.png": [255, 7, 0]})

    def under(**changes):
        return rows(reopen(manifest, tmp_path, replace(manifest.options, **changes)))

    with pytest.raises(fx.DataError, match=r"(?s)b.png: has the value 7.*label_map"):
        under()
    assert under(label_map={7: 0}) == {"train": [[0, 1, 0], [1, 0, 0]]}
    assert sorted(under(ignore_index=7, fold="1/2").values()) == [[[0, 1, 0]], [[1, 255, 0]]]
    assert under(classes=list("abcdefgh")) == {"train": [[0, 255, 0], [255, 7, 0]]}


def test_a_class_file_may_move_or_go_but_an_edit_is_read(tmp_path):
    root = write(tmp_path, {f"data/{name}": PAIR[name] for name in PAIR} | CLASSES) / "data"
    manifest = stored(root, classes=tmp_path / "classes.txt")
    moved = shutil.move(tmp_path / "classes.txt", tmp_path / "names.txt")
    options = replace(manifest.options, classes=moved)
    assert reopen(manifest, root, manifest.options).manifest == manifest
    assert rows(reopen(manifest, root, options)) == {"train": [[0, 1, 0]]}
    moved.write_text("255,paper\n0,ink")
    with pytest.warns(UserWarning, match="names.txt has changed"):
        assert reopen(manifest, root, options).classes == ["ink", "paper"]
    with pytest.raises(fx.DataError, match=r"typo\.txt"):
        reopen(manifest, root, replace(options, classes=tmp_path / "typo.txt"))


def test_a_model_settles_an_ambiguous_class_file_and_lends_its_labels(tmp_path):
    write(tmp_path, PAIR | {"masks/a.png": [0, 1, 1], "classes.txt": "price labels\nshelf\nfloor"})
    options, classes = DataOptions(val_share=0), ["price labels", "shelf", "floor"]
    labels = open_for_model(tmp_path, options, classes=classes).manifest.labels
    assert labels.classes == classes
    swapped = replace(labels, ids={0: 2, 1: 0})
    assert rows(open_for_model(tmp_path, options, labels=swapped)) == {"train": [[2, 0, 0]]}


def test_a_manifest_whose_labels_are_damaged_is_refused(tmp_path):
    content = stored(write(tmp_path, PAIR | CLASSES)).model_dump(mode="json")
    content["labels"]["ids"] = {"0": 5}
    with pytest.raises(ValueError, match="don't fit their classes"):
        Manifest.model_validate(content)
