import shutil

import fastai_ext as fx
from fastai_ext.data import relatives, splitting
from tests.data.test_joining import by_hand


def test_groups_are_found_again_only_when_an_image_changes(tmp_path, monkeypatch):
    calls, find = [], relatives.find_groups
    monkeypatch.setattr(splitting, "_FEWEST_TO_REMEMBER", 0)
    monkeypatch.setattr(relatives, "find_groups", lambda *args: calls.append(1) or find(*args))
    root = by_hand(tmp_path)
    first, again = (fx.open_dataset(root)["train"].group_ids for _ in range(2))
    assert (again, len(calls)) == (first, 1)

    shutil.copy(root / "images/train/0.png", root / "images/train/1.png")
    assert (fx.open_dataset(root).relatives, len(calls)) == ([[("train", 0), ("train", 1)]], 2)
