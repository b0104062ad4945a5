import pytest

import fastai_ext as fx
from tests.data.sources.test_readers import write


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
