import cv2
import numpy as np
import pytest
from PIL import Image

import fastai_ext as fx
from tests.data.cases import with_palette
from tests.data.formats.test_readers import write


def opened(root, lines, values):
    files = {"images/a.png": None, "masks/a.png": values, "classes.txt": "\n".join(lines)}
    return fx.open_dataset(write(root, files), val_share=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [
        ["background", "1 euro", "2 euros"],
        ["1 euro", "2 euros", "coin"],
        ["1 euro", "2 euros", "5 euros"],
        ["price label", "1 euro", "2 euros"],
        ["none", "0 stars", "1 star"],
        ["apollo 11", "boeing 747", "airbus 320"],
        ["price labels", "shelf", "floor"],
        ["label", "bottle", "cap"],
        ["bottle", "label", "cap"],
    ],
)
def test_a_plain_list_keeps_every_name(tmp_path, names):
    dataset = opened(tmp_path, names, [0, 1, 2])
    assert (dataset.classes, dataset["train"][0][1].tolist()) == (names, [[0, 1, 2]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("lines", "values"),
    [
        (["CamVid classes", "sky", "road"], [0, 1, 1]),
        (["Street survey", "Name", "sky", "road"], [0, 1, 1]),
        (["names:", "0: sky", "1: road"], [0, 1, 1]),
        (["label", "sky", "road"], [0, 1, 1]),
        (["Legend", "1 sky", "2 road"], [1, 2, 2]),
        (["7 sky", "11 road"], [7, 11, 11]),
    ],
)
def test_titles_and_ids_are_no_names(tmp_path, lines, values):
    dataset = opened(tmp_path, lines, values)
    assert (dataset.classes, dataset["train"][0][1].tolist()) == (["sky", "road"], [[0, 1, 1]])


@pytest.mark.parametrize(
    ("lines", "values", "classes"),
    [
        (["price labels", "shelf", "floor"], [0, 1, 1], "shelf, floor"),
        (["Yoga classes", "Mat", "Floor"], [0, 1, 2], "Yoga classes, Mat, Floor"),
        (["Coins", "1 euro", "2 euros"], [0, 1, 2], "Coins, 1 euro, 2 euros"),
        (["coins", "1 euro", "2 euros"], [0, 1, 1], "coins, 1 euro, 2 euros"),
    ],
)
def test_a_list_that_the_masks_leave_in_doubt_gets_a_warning(tmp_path, lines, values, classes):
    with pytest.warns(UserWarning, match=f"two ways. The classes are {classes}. .*id,name"):
        assert ", ".join(opened(tmp_path, lines, values).classes) == classes


def test_a_list_counted_from_one_is_not_shifted_to_fit(tmp_path):
    with pytest.raises(fx.DataError, match="has the value 0"):
        opened(tmp_path, ["1 sky", "2 road", "3 tree"], [0, 1, 2])


def test_a_rule_that_acts_leaves_a_note(tmp_path):
    assert opened(tmp_path / "a", ["paper", "ink"], [0, 1, 1]).notes == []
    [note] = opened(tmp_path / "b", ["ink"], [0, 1, 1]).notes
    assert "0 is 'background'" in note


def one_mask(root, mask):
    return write(root, {"images/a.png": Image.new("RGB", mask.size), "masks/a.png": mask})


@pytest.mark.parametrize("sigma", [1.5, 6])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_soft_edges_never_become_classes(tmp_path, sigma, is_inverted):
    disc = cv2.circle(np.zeros((128, 128), np.uint8), (60, 70), 30, 255, -1)
    soft = cv2.GaussianBlur(255 - disc if is_inverted else disc, (0, 0), sigma)
    with pytest.raises(fx.DataError, match=r"a\.png: has soft edges.*\n.*threshold"):
        fx.open_dataset(one_mask(tmp_path, Image.fromarray(soft)))
    labels = fx.open_dataset(tmp_path, threshold=128, val_share=0)["train"][0][1]
    np.testing.assert_array_equal(labels, soft >= 128)


def test_a_smoothed_outline_is_divided_at_the_middle_grey(tmp_path):
    disc = cv2.circle(np.zeros((128, 128), np.uint8), (60, 70), 30, 255, -1, cv2.LINE_AA)
    dataset = fx.open_dataset(one_mask(tmp_path, Image.fromarray(disc)), val_share=0)
    np.testing.assert_array_equal(dataset["train"][0][1], disc >= 128)
    disc[:20, :20] = 100  # a third class
    with pytest.raises(fx.DataError):
        fx.open_dataset(one_mask(tmp_path, Image.fromarray(disc)))


@pytest.mark.parametrize(("side", "margin"), [(1, 0), (2, 30)])
def test_many_real_classes_are_no_soft_edges(tmp_path, side, margin):
    ids = np.arange(200, dtype=np.uint8).reshape(10, 20).repeat(side, 0).repeat(side, 1)
    with pytest.warns(UserWarning, match="200 classes were inferred"):
        fx.open_dataset(one_mask(tmp_path, Image.fromarray(np.pad(ids, margin))))


IDS = np.arange(6000).reshape(60, 100)
FEW_IDS = (IDS % 7).astype(np.uint8)


@pytest.mark.parametrize(
    ("mask", "ids"),
    [
        (Image.fromarray(IDS.astype(np.uint16)), IDS),
        (Image.fromarray(np.dstack([IDS * 0, IDS >> 8, IDS & 255]).astype(np.uint8)), IDS),
        (with_palette(FEW_IDS, np.arange(1, 22).reshape(7, 3)), FEW_IDS),
        (with_palette(FEW_IDS, np.eye(7, 3, -1) * 200), FEW_IDS),  # most are black
        (with_palette(FEW_IDS % 2, np.array([[255] * 3, [0] * 3])), 1 - FEW_IDS % 2),
    ],
)
def test_a_threshold_of_one_unites_instances(tmp_path, mask, ids):
    dataset = fx.open_dataset(one_mask(tmp_path, mask), threshold=1, val_share=0)
    np.testing.assert_array_equal(dataset["train"][0][1], ids > 0)


@pytest.mark.parametrize("form", ["{},{},{}", "{2};{1};{0};", '"{}"\t"{}"\t"{}"'])
def test_roles_say_what_is_a_class_however_the_table_was_saved(tmp_path, form):
    rows = [
        ("id", "name", "role"),
        (0, "void", "class"),
        (1, "ink", "Class"),
        (7, "rim", "unlabelled"),
    ]
    dataset = opened(tmp_path, [form.format(*row) for row in rows], [0, 1, 7])
    assert (dataset.classes, dataset["train"][0][1].tolist()) == (["void", "ink"], [[0, 1, 255]])
