"""Several data sets as one."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.joining import join_datasets, options_for_each, with_classes
from fastai_ext.data.manifest import DataOptions
from fastai_ext.errors import DataError, InputError
from tests.data.annotated import SIZE, block, coco, encoded, polygon, write
from tests.data.overlapping import write_overlapping

CAT, DOG, FOX = (1, 1, 8, 8), (10, 2, 18, 9), (20, 10, 28, 18)


def photo(seed):
    return encoded(np.random.default_rng(seed).integers(256, size=(*SIZE, 3), dtype=np.uint8))


def by_hand(root, first="background"):
    """Photos 0 to 2 train, and 3 validates."""
    files = {"classes.txt": f"{first}\ncat\nbig dog\n"}
    for seed, split in enumerate(["train"] * 3 + ["val"]):
        files[f"images/{split}/{seed}.png"] = photo(seed)
        files[f"masks/{split}/{seed}.png"] = encoded(np.uint8(block(*CAT) + 2 * block(*DOG)))
    return write(root, files)


def drafts(root, train=(10, 11), val=(12,)):
    """They lack the cat, spell the dog otherwise, and add a fox."""
    for split, seeds in (("train", train), ("val", val)):
        shapes = {f"{seed}.png": [(1, polygon(*FOX)), (2, polygon(*DOG))] for seed in seeds}
        files = {f"{seed}.png": photo(seed) for seed in seeds}
        if seeds:
            write(root / split, files | {"a.json": coco(shapes, {1: "fox", 2: "Big_Dog"})})
    return root


def joined(*roots):
    return join_datasets(*map(fx.open_dataset, roots))


def names_in(split):
    return [path.stem for path in split.image_paths]


@pytest.mark.parametrize("first", ["background", "grass"])
def test_classes_are_matched_by_name_and_a_partial_background_is_no_label(tmp_path, first):
    data = joined(by_hand(tmp_path / "a", first), drafts(tmp_path / "b"))
    assert data.classes == [first, "cat", "big dog", "fox"]
    assert [names_in(data[name]) for name in data] == [["0", "1", "2", "10", "11"], ["3", "12"]]
    own, other = (data["val"][index][1] for index in (0, 1))
    rest = 255 if first == "background" else 0  # it may hide a fox, and grass doesn't
    np.testing.assert_array_equal(own, np.select([block(*CAT), block(*DOG)], [1, 2], rest))
    np.testing.assert_array_equal(other, np.select([block(*DOG), block(*FOX)], [2, 3], 255))


def test_only_a_class_that_the_set_has_can_be_wrong_in_its_background(tmp_path):
    val = joined(by_hand(tmp_path / "a"), drafts(tmp_path / "b"))["val"]
    predicted = np.zeros(SIZE, np.uint8)
    predicted[0, :4] = range(4)
    assert val.mask_to_score(0, val[0][1], predicted)[0, :4].tolist() == [0, 0, 0, 255]
    assert val.mask_to_score(1, val[1][1], predicted)[0, :4].tolist() == [0, 255, 0, 0]


def test_a_later_set_gives_way_where_a_relative_would_leak(tmp_path):
    other = drafts(tmp_path / "b", train=(10, 3), val=(12, 1))
    for path in (other / "train/3.png", other / "val/1.png"):  # no longer exact copies
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    with pytest.warns(UserWarning, match="2 image.* left out"):
        data = joined(by_hand(tmp_path / "a"), other)
    assert [names_in(data[name]) for name in data] == [["0", "1", "2", "10"], ["3", "12"]]


def test_a_held_out_relative_of_a_training_image_is_trained_on(tmp_path):
    with pytest.warns(UserWarning, match="trained on, and not held out"):
        data = joined(by_hand(tmp_path / "a"), drafts(tmp_path / "b", train=(0, 1), val=()))
    assert (len(data["train"]), names_in(data["val"])) == (5, ["3"])


def test_where_classes_overlap_a_lacking_one_is_ignored(tmp_path):
    other = write_overlapping(tmp_path / "b", 2, 1, first_seed=10)
    for folder in other.glob("masks/*/dent"):
        shutil.rmtree(folder)
    data = joined(other, write_overlapping(tmp_path / "a", 2, 1))
    assert data.overlapping
    assert data.classes == ["rust", "scratch", "dent"]
    partial, whole = (data["val"][index][1] for index in (0, 1))
    assert partial.amax((1, 2)).tolist() == [1, 1, 255]
    assert partial[2].min() == 255
    assert torch.equal(whole, fx.open_dataset(tmp_path / "a")["val"][0][1][[1, 2, 0]])


def test_a_set_takes_a_models_classes_only_if_it_has_no_others(tmp_path):
    data = fx.open_dataset(drafts(tmp_path))
    assert with_classes(data, ["background", "fox"]) is data
    mask = with_classes(data, ["big dog", "background", "fox"])["val"][0][1]
    np.testing.assert_array_equal(mask, np.select([block(*DOG), block(*FOX)], [0, 2], 1))


@pytest.mark.filterwarnings("ignore:There is no class file")
def test_a_set_without_names_is_not_taken_for_new_classes(tmp_path):
    (by_hand(tmp_path / "a") / "classes.txt").unlink()
    with pytest.raises(DataError, match=r"(?s)a\b.*doesn't name its classes"):
        joined(tmp_path / "a", drafts(tmp_path / "b"))


def test_the_first_sets_options_dont_rename_a_later_sets_classes(tmp_path):
    roots = by_hand(tmp_path / "a"), by_hand(tmp_path / "b"), drafts(tmp_path / "c")
    each = options_for_each(roots, DataOptions(classes=["x", "y", "z"], first_label=1, fold="1/2"))
    found = [(it.classes, it.first_label, it.fold) for it in each]
    assert found == [(["x", "y", "z"], 1, "1/2"), (None, 1, "1/2"), (None, 0, "1/2")]


def test_a_models_classes_order_those_of_annotations_in_another_case(tmp_path):
    mask = fx.open_dataset(drafts(tmp_path), classes=["background", "big dog", "Fox"])["val"][0][1]
    np.testing.assert_array_equal(mask, block(*DOG) + 2 * block(*FOX))


def test_a_set_that_is_named_twice_is_refused(tmp_path):
    with pytest.raises(InputError, match="named twice"):
        joined(by_hand(tmp_path), tmp_path)
