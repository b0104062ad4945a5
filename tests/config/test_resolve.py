import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.cli import main
from fastai_ext.config import training_rules as rules
from fastai_ext.config.budget import Budget
from fastai_ext.config.load import values_of
from fastai_ext.config.resolve import resolve
from fastai_ext.config.statistics import Statistics
from fastai_ext.runs.run import Run
from fastai_ext.runs.training import train

TINY = ["model.backbone=test_resnet", "model.pretrained=false", "device=cpu"]


def stripes(side, width):
    """Return a mask with two slanted bands of that width."""
    mask = np.zeros((side, side), np.uint8)
    for row in (side // 4, side // 2):
        corners = [(0, row), (side, row + side // 3)]
        below = [(x, y + width - 1) for x, y in corners[::-1]]
        cv2.fillPoly(mask, [np.array(corners + below)], 1)
    return mask


def chosen(side, width, *overrides, count=20):
    pair = torch.zeros(3, side, side, dtype=torch.uint8), torch.tensor(stripes(side, width)).long()
    data = fx.SegmentationData({"train": [pair] * count, "val": [pair]}, ["wall", "crack"])
    plan = resolve(fx.load_config(None, overrides), Statistics(data), torch.device("cpu"))
    return {key: values_of(plan.config)[key] for key in plan.reasons}


@pytest.mark.parametrize(
    ("side", "width", "size", "architecture"),
    [
        (320, 40, 320, "upernet"),
        (320, 3, 320, "unet"),
        (48, 4, 48, "upernet"),  # everything in a tiny image is a few pixels wide
        (800, 100, 512, "upernet"),
        (800, 3, 800, "unet"),
        (1200, 2, "native", "unet"),
    ],
)
def test_thin_structures_keep_their_pixels_and_get_the_unet(side, width, size, architecture):
    found = chosen(side, width, "model.backbone=resnet18", count=5)
    assert (found["data.size"], found["model.architecture"]) == (size, architecture)


DINO = "transformers:facebook/dinov2-small"


@pytest.mark.parametrize(
    ("side", "width", "settings", "backbone", "size"),
    [
        (320, 40, [], DINO, 448),
        (48, 4, [], DINO, 224),
        (800, 100, [], DINO, 504),
        (320, 40, ["data.size=140"], DINO, None),
        (320, 3, [], "resnet18", 320),
        (320, 40, ["data.size=native"], "resnet18", None),
        (320, 40, ["model.pretrained=false"], None, 320),
        (320, 40, ["optimizer.lr=0.01"], DINO, 448),
        (320, 40, ["optimizer.backbone_lr_factor=0.15"], "resnet18", 320),
    ],
)
def test_dinov2_is_taken_where_it_wins(side, width, settings, backbone, size):
    found = chosen(side, width, *settings)
    assert (found.get("model.backbone"), found.get("data.size")) == (backbone, size)


def test_unlabelled_images_follow_the_whole_run_on_the_labels():
    assert chosen(320, 40, "unlabelled=a")["epochs"] * 2 // 3 == chosen(320, 40)["epochs"]


@pytest.mark.parametrize(("gigabytes", "batch", "crop"), [(6, 4, 224), (15, 8, 294), (80, 16, 294)])
def test_batch_and_crop_follow_a_gpus_memory(monkeypatch, gigabytes, batch, crop):
    monkeypatch.setattr(rules, "device_memory", lambda _: gigabytes << 30)
    found = chosen(320, 40)
    assert (found.get("data.batch_size", 4), found["augmentation.crop"]) == (batch, (crop, crop))
    assert found["optimizer.lr"] == pytest.approx(6e-3 * (batch / 4) ** 0.5, rel=0.02)


def test_a_time_chooses_the_model_the_size_and_the_batch(monkeypatch):
    monkeypatch.setattr(Budget, "measured", lambda seconds, *_: Budget(seconds, 1e-7))
    keys = "model.backbone", "data.size", "data.batch_size"
    plans = {time: chosen(320, 40, f"time={time}") for time in ("15s", "5m", "3h")}
    assert {time: [plan.get(key) for key in keys] for time, plan in plans.items()} == {
        "15s": ["resnet18", 288, None],
        "5m": [DINO, 448, 2],
        "3h": [DINO, 448, 8],
    }
    with pytest.raises(fx.ConfigError, match=r"5s is too short .* at least (\d+) s") as refusal:
        chosen(320, 40, "time=5s")
    assert chosen(320, 40, f"time={str(refusal.value).split()[-2]}s")


def test_shrinking_stops_where_a_class_is_three_pixels_wide():
    assert chosen(2000, 9, count=4)["data.size"] * 9 / 2000 == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("setting", ["model.width=96", "model.backbone=vit_tiny_patch16_224"])
def test_a_model_that_was_set_up_as_a_upernet_stays_one(setting):
    found = chosen(320, 3, setting)
    assert (found["model.architecture"], found["augmentation.crop"]) == ("upernet", (224, 224))


def test_writing_a_default_changes_no_other_key():
    defaults = "model.width=64", "model.detail=false", "loss.dice=0", "patience=null", "epochs=20"
    assert chosen(320, 3, *defaults, "data.size=auto", "augmentation.crop=null") == chosen(320, 3)


def test_no_key_that_the_user_set_is_chosen():
    given = ["data.size=320", "data.batch_size=4", "augmentation.flip_vertical=0", "precision=fp32"]
    assert not chosen(320, 3, *given).keys() & {setting.split("=")[0] for setting in given}


@pytest.mark.parametrize(
    ("count", "overrides", "batches"),
    [
        (20, [], 50),
        (200, [], 0),
        (20, ["epochs=19"], 0),
        (20, ["epochs=20"], 50),
        (20, ["epochs=40"], 50),
    ],
)
def test_more_epochs_never_make_fewer_batches(count, overrides, batches):
    assert chosen(64, 20, *overrides, count=count)["data.min_batches"] == batches


def test_the_small_crops_of_thin_structures_fill_any_epoch():
    assert chosen(320, 3, "epochs=40")["data.min_batches"] == 50


def test_a_repeated_set_is_validated_for_a_tenth_of_its_training():
    # One image of 640x640, against 50 batches of 2 crops of 64x64 that cost three times as much.
    small = "augmentation.crop=64", "data.batch_size=2", "data.size=640"
    assert chosen(640, 200, *small)["validate_every"] == 4
    assert "validate_every" not in chosen(640, 200, *small, "patience=3")
    assert "validate_every" not in chosen(640, 200)


def test_a_run_prints_its_choices_and_keeps_them_on_another_machine(tmp_path, monkeypatch, capsys):
    for split in ("train", "val"):
        for kind in ("images", "masks"):
            (folder := tmp_path / "data" / kind / split).mkdir(parents=True)
            Image.fromarray(255 * stripes(128, 2)).save(folder / "a.png")
    (tmp_path / "data" / "classes.txt").write_text("wall\ncrack\n")
    settings = [f"data.path={tmp_path / 'data'}", "data.min_batches=2", "epochs=1", *TINY]
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert main(["train", "--out", str(tmp_path / "run"), *settings]) == 0
    output = capsys.readouterr().out
    assert "model.architecture=unet: thin structures (crack)" in output
    assert "precision=fp32: the CPU has no native bf16" in output
    assert "Time left" in output

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    train(None, [*settings, "epochs=2"], tmp_path / "run")
    config = Run.open(tmp_path / "run").config
    assert (config.precision, config.model.architecture, config.epochs) == ("fp32", "unet", 2)
