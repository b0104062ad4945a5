"""No score comes from an image, a relative or a prediction that the model learnt from."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.cli import main
from fastai_ext.data import relatives
from fastai_ext.data.dataset import checked_split, open_manifest, reopen
from fastai_ext.data.held_out import Fold, hold_out_relatives
from fastai_ext.data.manifest import DataOptions, Manifest
from fastai_ext.data.migrations import open_early_run
from fastai_ext.data.pair import Pair
from tests.data.test_held_out import draw


def picture(seed):
    return np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)


def write(root, seeds):
    """Save a pair under each name. Those of one seed are copies."""
    for name, seed in seeds.items():
        for kind, pixels in (("images", picture(seed)), ("masks", np.eye(32, dtype=np.uint8))):
            (path := root / kind / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    (root / "classes.txt").write_text("background\nline\n")
    return root


def names(dataset):
    return {split: {pair.name for pair in dataset[split].pairs} for split in dataset}


def stored(dataset):
    return Manifest.model_validate(json.loads(json.dumps(dataset.manifest.model_dump(mode="json"))))


@pytest.fixture
def grouped_by(monkeypatch):
    """Stand in for another version of the grouping, which goes by a function of the name."""

    def use(key):
        monkeypatch.setattr(
            relatives, "find_groups", lambda _, names: [hash(key(name)) for name in names]
        )

    return use


TWINS = {f"{copy}{seed}": seed for seed in range(10) for copy in "ab"}


def test_copies_share_a_fold_and_are_reported_as_groups(tmp_path):
    write(tmp_path, TWINS)
    held = []
    for number in (1, 2, 3):
        dataset = fx.open_dataset(tmp_path, fold=f"{number}/3")
        train, val = ({TWINS[name] for name in side} for side in names(dataset).values())
        assert not train & val
        assert len(set(dataset["val"].groups)) == len(val)
        held += names(dataset)["val"]
    assert sorted(held) == sorted(TWINS)
    assert "20 images are in 10 group(s)" in " ".join(dataset.notes)
    found = [{dataset[split].pairs[at].name for split, at in own} for own in dataset.relatives]
    assert sorted(map(sorted, found)) == [[f"a{seed}", f"b{seed}"] for seed in range(10)]


def grouped_pairs(sizes):
    pairs = (f"{group}_{place}" for group, size in enumerate(sizes) for place in range(size))
    return {Pair(name, Path(name), Path(name)): name.split("_")[0] for name in pairs}


@pytest.mark.parametrize("sizes", [[9] * 10, [60, *[1] * 40], [30, 30, 20, 10, 5, 5]])
def test_groups_of_any_sizes_come_near_the_share(sizes):
    groups = grouped_pairs(sizes)
    for seed in range(10):
        held = hold_out_relatives(list(groups), 0.2, seed, groups)
        assert 0.15 <= len(held) / len(groups) <= 0.25
        folds = [hold_out_relatives(list(groups), Fold(k + 1, 6), seed, groups) for k in range(6)]
        assert all(folds)
        assert sorted(pair for fold in folds for pair in fold) == sorted(groups)


def test_added_groups_move_few_others():
    before, after = grouped_pairs([3] * 200), grouped_pairs([3] * 240)
    one, other = (set(hold_out_relatives(list(it), 0.2, 0, it)) for it in (before, after))
    assert len(one ^ (other & before.keys())) <= 6


def test_a_run_keeps_its_sides_under_another_grouping_and_new_files_follow(tmp_path, grouped_by):
    grouped_by(lambda name: name)
    first = fx.open_dataset(write(tmp_path, {f"p{seed}": seed for seed in range(12)}))
    assert first["val"].groups is None
    before = names(first)
    trained, held = min(before["train"]), min(before["val"])
    write(tmp_path, {"near_val": 20, "bridge": 21})
    kin = {"near_val": held, "bridge": trained}
    grouped_by(lambda name: kin.get(name, name))
    expected = {"train": before["train"] | {"bridge"}, "val": before["val"] | {"near_val"}}
    assert names(open_manifest(stored(first), tmp_path)) == expected

    kin = {held: trained, "bridge": trained, "near_val": trained}
    assert names(open_manifest(stored(first), tmp_path)) == before
    other_seed = replace(first.manifest.options, seed=1)
    assert names(reopen(stored(first), tmp_path, other_seed))["val"] != before["val"]


def test_a_run_of_an_earlier_release_still_splits_by_names(tmp_path):
    dataset = open_early_run(write(tmp_path, TWINS), DataOptions(), classes=None, labels=None)
    val = {name for name in TWINS if draw(name) < 0.2}
    expected = {"train": TWINS.keys() - val, "val": val}
    assert names(dataset) == names(open_manifest(stored(dataset), tmp_path)) == expected
    assert any(dataset["val"].is_related_to_train)


def test_one_video_is_cut_in_order_with_a_gap(tmp_path, grouped_by):
    grouped_by(lambda name: 0)
    write(tmp_path, {f"f{frame}": frame for frame in range(20)})

    def frames(dataset):
        return [sorted(int(name[1:]) for name in side) for side in names(dataset).values()]

    dataset = fx.open_dataset(tmp_path)
    assert frames(dataset) == [[*range(15)], [16, 17, 18, 19]]
    assert "only for this scene" in " ".join(open_manifest(stored(dataset), tmp_path).notes)
    middle = fx.open_dataset(tmp_path, fold="2/4")
    assert frames(middle) == [[*range(4), *range(11, 20)], [*range(5, 10)]]


def test_own_splits_lose_copies_from_train_and_keep_relatives(tmp_path, grouped_by):
    grouped_by(lambda name: name[0])
    train = {"train/a": 0, "train/b": 1, "train/c": 2, "train/d": 3}
    dataset = fx.open_dataset(write(tmp_path, train | {"val/c2": 4, "val/x": 0, "test/y": 1}))
    assert names(dataset) == {"train": {"c", "d"}, "val": {"c2", "x"}, "test": {"y"}}
    assert dataset["val"].is_related_to_train == [True, False]
    assert dataset["val"].subset([1]).is_related_to_train == [False]
    assert "1 of 2 val image(s) have a relative in train" in " ".join(dataset.notes)


def test_a_val_that_repeats_train_gets_a_real_split(tmp_path):
    seeds = {f"{split}/p{seed}": seed for split in ("train", "val") for seed in range(8)}
    val = {f"p{seed}" for seed in range(8) if draw(f"p{seed}") < 0.2}
    expected = {"train": {f"p{seed}" for seed in range(8)} - val, "val": val}
    assert names(fx.open_dataset(write(tmp_path, seeds))) == expected


def test_a_pattern_finds_a_patient_in_lists_of_paths(tmp_path):
    for split, visit in (("train", 0), ("val", 1)):
        own = {f"{split}/p{patient}_{visit}": 2 * patient + visit for patient in range(4)}
        lines = (f"images/{name}.png masks/{name}.png" for name in own)
        (write(tmp_path, own) / f"{split}.txt").write_text("\n".join(lines))
    for pattern in ("^[^_]+", r"^p\d"):
        dataset = fx.open_dataset(tmp_path, fold="1/2", group=pattern)
        train, val = ({name[-4:-2] for name in side} for side in names(dataset).values())
        assert (len(train | val), train & val) == (4, set())
        assert dataset.manifest.source.lists
        assert len(dataset["train"]) + len(dataset["val"]) == 8


def test_unchanged_predictions_train_but_are_never_scored(tmp_path):
    root = write(tmp_path / "data", {f"train/p{seed}": seed for seed in range(8)})
    model, masks = tmp_path / "model.safetensors", root / "masks/train"
    network = fx.UPerNet(2, "test_resnet", width=8)
    fx.Predictor(network, ["background", "line"]).save(model)
    shutil.rmtree(masks)
    assert main(["predict", str(model), str(root / "images/train"), "--out", str(masks)]) == 0
    with pytest.warns(UserWarning, match="Nothing is left to validate on"):
        assert names(fx.open_dataset(root))["val"] == set()

    write(root, {"train/p0": 0, "train/p1": 1})
    found = names(fx.open_dataset(root))
    assert (len(found["train"]), found["val"] < {"p0", "p1"}) == (7, True)
    write(root, {"val/sound": 9})
    for kind in ("images", "masks"):
        shutil.move(root / kind / "train/p7.png", root / kind / "val")
    assert names(fx.open_dataset(root))["val"] == {"sound"}


def test_a_data_set_of_ones_own_has_the_fingerprints_of_its_files_and_subsets(tmp_path):
    files = fx.open_dataset(write(tmp_path, {"a": 0, "b": 1, "c": 2}), val_share=0)["train"]
    pairs = [(files[at][0], torch.full((32, 32), at % 2)) for at in range(3)]
    own = checked_split(fx.SegmentationData({"train": pairs}, ["a", "b"]), "train")
    assert own.fingerprints == files.fingerprints
    assert len(set(own.fingerprints)) == 3
    part = own.subset([1, 2]).subset([0])
    assert (part.fingerprints, part.pair_name(0)) == (own.fingerprints[1:2], "image 1")
    assert part.class_pixels().tolist() == [0, 1024]
