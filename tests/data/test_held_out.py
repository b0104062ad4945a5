import hashlib
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastai_ext as fx
from fastai_ext.config.data import open_data
from fastai_ext.data.held_out import Fold, hold_out
from fastai_ext.data.pair import Pair


def draw(name):
    return int(hashlib.blake2b(f"0/{name}".encode(), digest_size=8).hexdigest(), 16) / 2**64


def pairs_named(names):
    return [Pair(name, Path(name), Path(name)) for name in names]


def write(root, **splits):
    for split, names in splits.items():
        for kind, mode in (("images", "RGB"), ("masks", "L")):
            (root / kind / split).mkdir(parents=True, exist_ok=True)
            for name in names:
                Image.new(mode, (2, 2), 1).save(root / kind / split / f"{name}.png")
    (root / "classes.txt").write_text("background\nlesion\n")
    return root


def names_in(split):
    return {pair.name for pair in split.pairs}


def test_a_names_hash_alone_decides_its_fold_and_the_first_fold_is_the_usual_share():
    pairs = pairs_named(f"x{index}" for index in range(200))
    for number in range(1, 6):
        expected = [pair for pair in pairs if int(5 * draw(pair.name)) + 1 == number]
        assert hold_out(pairs, Fold(number, 5), 0, None)[1] == expected
    assert hold_out(pairs, 0.2, 0, None) == hold_out(pairs, Fold(1, 5), 0, None)


@pytest.mark.parametrize("total", [2, 5, 9])
def test_folds_of_few_pairs_partition_them_and_none_is_empty(total):
    for count, seed in np.ndindex(6, 10):
        pairs = pairs_named(map(str, range(total + count)))
        folds = [hold_out(pairs, Fold(k + 1, total), seed, None) for k in range(total)]
        assert sorted(pair for _, held in folds for pair in held) == sorted(pairs)
        assert all(held and sorted(rest + held) == sorted(pairs) for rest, held in folds)


PATIENTS = [f"p{patient}_{slice_}" for patient in range(6) for slice_ in range(3)]


@pytest.mark.parametrize("pattern", ["^[^_]+", r"p(\d+)_\d"])
def test_folds_divide_train_and_val_by_patient_and_leave_test_alone(tmp_path, pattern):
    write(tmp_path, train=PATIENTS[:13], val=PATIENTS[13:], test=["p9_0"])
    held = []
    for number in (1, 2, 3):
        data = fx.open_dataset(tmp_path, fold=f"{number}/3", group=pattern)
        train, val = names_in(data["train"]), names_in(data["val"])
        assert not {name[:2] for name in train} & {name[:2] for name in val}
        assert (train | val, names_in(data["test"])) == (set(PATIENTS), {"p9_0"})
        held += val
    assert sorted(held) == PATIENTS
    assert pickle.loads(pickle.dumps(data["val"])).groups == data["val"].groups


def test_a_share_holds_out_whole_groups_by_their_hash(tmp_path):
    data = fx.open_dataset(write(tmp_path, train=PATIENTS), group="p[0-9]", val_share=0.5)
    assert names_in(data["val"]) == {name for name in PATIENTS if draw(name[:2]) < 0.5}


def test_own_splits_that_share_a_group_and_a_pattern_that_joins_nothing_get_warnings(tmp_path):
    write(tmp_path, train=PATIENTS[:13], val=PATIENTS[13:])
    with pytest.warns(UserWarning, match=r"train and val splits share 1 group.*: p4\. .*set fold"):
        assert len(fx.open_dataset(tmp_path, group="^[^_]+")["val"]) == 5
    with pytest.warns(UserWarning, match="Each image is a group of its own"):
        fx.open_dataset(tmp_path, group=".+")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": r"p\d"}, r"(?s)stray\.png: its name, stray, doesn't match.*rename the file"),
        ({"group": r"\d*"}, "its name, p0_0, doesn't match"),
        ({"group": "("}, "no regular expression"),
        ({"group": "^.", "fold": "1/3"}, r"2 group\(s\) \(., .\) can't be split into 3 folds"),
        ({"fold": "1/9"}, r"4 pair\(s\) can't be split into 9 folds.*fewer folds"),
        *(({"fold": fold}, "count from 1") for fold in ("0/5", "6/5", "1/1", 2, "2 of 5")),
    ],
)
def test_a_mistake_is_named(tmp_path, options, message):
    with pytest.raises(fx.InputError, match=message):
        fx.open_dataset(write(tmp_path, train=[*PATIENTS[:3], "stray"]), **options)


def test_a_single_group_cannot_be_held_out(tmp_path):
    with pytest.raises(fx.InputError, match=r"1 group\(s\) \(p0\) can't be split"):
        fx.open_dataset(write(tmp_path, train=PATIENTS[:3]), group="p.")


def test_a_config_takes_a_pattern_as_typed_and_refuses_what_cannot_apply():
    for typed in ("[^_]+", "'[^_]+'"):
        assert fx.load_config(None, [f"data.group={typed}"]).data.group == "[^_]+"
    assert fx.load_config(None, ["data.fold=02 / 5", "data.group=null"]).data.fold == "2/5"
    for setting in ("data.fold=2", "data.fold=0/5", "data.fold=true", "data.group=*_"):
        with pytest.raises(fx.ConfigError, match=r"can't be .*Allowed: "):
            fx.load_config(None, [setting])
    with pytest.raises(fx.ConfigError, match="makes its own splits"):
        open_data(fx.load_config(None, ["data.fold=1/2", "data.custom={target: 'a:b'}"]))
