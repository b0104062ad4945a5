import copy
import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.splits import Split
from fastai_ext.runs.learner import plan_for
from tests.release import programs

STILL = {"scale": (1, 1), "flip": 0, "brightness": 0, "contrast": 0, "saturation": 0, "focus": 0}


def write_tiles(root, *shapes):
    """Write images whose red and green give each pixel's place, and whose blue is its class."""
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for index, (height, width) in enumerate(shapes):
        rows, columns = np.mgrid[:height, :width]
        mask = ((rows // 11 + columns // 17) % 2).astype(np.uint8)
        image = np.dstack([rows % 256, columns % 256, 255 * mask]).astype(np.uint8)
        Image.fromarray(image).save(root / "images" / f"{index}.png")
        Image.fromarray(mask).save(root / "masks" / f"{index}.png")
    return root


def bunch(root, window=None, **options):
    whole = fx.open_dataset(root, val_share=0)
    dataset = replace(whole, splits={"train": whole["train"], "val": whole["train"]})
    options = {"num_workers": 0, "bs": 1, "seed": 0, "tiles": True, **options}
    return fx.segmentation_bunch(
        dataset,
        augmentation=fx.Augmentation(crop=32, **STILL),
        preprocessing=fx.Preprocessing(window=window),
        **options,
    )


def test_an_epoch_has_a_crop_for_each_cell_and_reaches_every_part(tmp_path):
    data = bunch(write_tiles(tmp_path, (150, 250)))
    assert len(data.train_dl) == 5 * 8
    seen = np.zeros((150, 250), bool)
    for images, masks in data.train_dl.dl:
        assert (masks < 2).all()  # no crop leaves the image
        seen[images[0, 0].numpy(), images[0, 1].numpy()] = True
    assert seen.reshape(3, 50, 5, 50).mean((1, 3)).min() > 0.4


def test_validation_scores_each_pixel_once_in_windows(tmp_path):
    data = bunch(write_tiles(tmp_path, (70, 100)), window=32, bs=5)
    scored = np.zeros((70, 100), int)
    for images, masks in data.valid_dl.dl:
        assert images.shape[1:] == (3, 32, 32)
        known = masks[:, 0] != 255
        assert torch.equal(masks[:, 0][known] * 255, images[:, 2][known])
        np.add.at(scored, (images[:, 0][known].numpy(), images[:, 1][known].numpy()), 1)
    assert (scored == 1).all()


def test_a_large_image_is_decoded_once_for_each_split_and_leaves_no_file(tmp_path, monkeypatch):
    root, decoded, read = write_tiles(tmp_path / "data", (100, 100)), [], Split.__getitem__
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fx.open_dataset(root, val_share=0)
    monkeypatch.setattr(Split, "__getitem__", lambda *at: decoded.append(at) or read(*at))
    data = bunch(root, window=32)
    assert len([*data.train_dl, *data.valid_dl, *data.train_dl]) == 3 * 16
    assert len(decoded) == 2
    assert [path.suffix for path in (tmp_path / "cache").rglob("*") if path.is_file()] == [".json"]


@pytest.mark.parametrize("start", ["fork", "spawn", "copy"])
def test_workers_and_copies_get_the_same_pixels(tmp_path, start):
    tiles = bunch(write_tiles(tmp_path, (70, 70))).train_ds.pairs.pairs
    if start == "copy":
        others = copy.deepcopy(tiles)
    else:
        options = {"num_workers": 1, "multiprocessing_context": start}
        others = list(torch.utils.data.DataLoader(tiles, None, **options))
    assert len(others) == 9
    assert all(torch.equal(others[index][0], tiles[index][0]) for index in range(9))


@pytest.mark.parametrize("shape", [(40, 600), (600, 40)])
def test_a_single_large_image_is_split_by_region(tmp_path, shape):
    dataset = fx.open_dataset(write_tiles(tmp_path, shape))
    train, val = dataset["train"][0], dataset["val"][0]
    assert sorted(val[1].shape) == [40, 120]
    axis = shape.index(600) - 2
    files = [np.array(Image.open(tmp_path / folder / "0.png")) for folder in ("images", "masks")]
    np.testing.assert_array_equal(torch.cat([train[0], val[0]], axis).permute(1, 2, 0), files[0])
    np.testing.assert_array_equal(torch.cat([train[1], val[1]], axis), files[1])
    assert fx.class_pixels(dataset["val"], 2).tolist() == np.bincount(val[1].ravel()).tolist()
    assert (
        plan_for(fx.load_config(None, ["data.batch_size=1"]), dataset, Path()).config.data.size
        == "native"
    )
    with pytest.raises(fx.InputError, match="scaled differently"):
        fx.segmentation_bunch(dataset, bs=1, size=32)
    shown = fx.segmentation_bunch(dataset, bs=1, num_workers=0).valid_ds.x[0]
    assert torch.equal(shown.data, val[0] / 255)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["data.size=native", "augmentation.crop=32"], ("area", 32)),
        (["data.size=native", "augmentation.crop=64"], ("area", None)),
        (["data.size=native", "augmentation.crop=32", "data.coverage=images"], ("images", None)),
        (["augmentation.crop=32"], ("images", None)),
    ],
)
def test_tiles_and_windows_follow_from_the_size_and_the_crop(tmp_path, settings, expected):
    dataset = fx.open_dataset(write_tiles(tmp_path, (100, 100), (100, 100)))
    data = plan_for(fx.load_config(None, settings), dataset, Path()).config.data
    assert (data.coverage, data.window) == expected


def test_two_large_images_are_learnt_in_one_epoch_and_predicted_in_windows(tmp_path, capsys):
    data, run = write_tiles(tmp_path / "data", (250, 256), (100, 120)), tmp_path / "run"
    (data / "train.txt").write_text("0")
    (data / "val.txt").write_text("1")
    model = "{target: 'torch.nn:Conv2d', args: {in_channels: 3, out_channels: 2, kernel_size: 1}}"
    settings = ["data.size=native", "augmentation.crop=16", f"model.custom={model}", "device=cpu"]
    programs.command(
        "train", "--data", data, "--out", run, "--epochs", 1, *settings, "optimizer.lr=0.1"
    )
    [row] = csv.DictReader((run / "train.csv").read_text().splitlines())
    assert float(row["miou"]) > 0.95
    assert json.loads(programs.command("evaluate", run, "--json"))["miou"] == pytest.approx(
        float(row["miou"])
    )

    model, seen = torch.nn.Conv2d(3, 2, 1), set()
    predictor = fx.Predictor.load(run / "predictor.safetensors", model=model, device="cpu")
    model.register_forward_pre_hook(lambda layer, inputs: seen.add(inputs[0].shape))
    assert predictor.predict(data / "images" / "1.png").shape == (100, 120)
    assert seen == {(1, 3, 16, 16)}
