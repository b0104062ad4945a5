"""What runs and files that change hands hold, and what they may run."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.synthetic import write_scenes
from tests.commands.running import succeed
from tests.processes import FIXTURES

TINY = ["model.backbone=test_resnet", "model.pretrained=false", "model.width=4", "precision=fp32"]
THEIR_CODE = """
import pathlib, torch, fastai_ext

def model(n_classes):
    pathlib.Path("ran").touch()
    return torch.nn.Conv2d(3, n_classes, 1)

def data(root):
    pathlib.Path("ran").touch()
    return fastai_ext.open_dataset(root)
"""
USES = {
    "predict": ["predict", "run", "data/images/val", "--out=masks"],
    "export": ["export", "run", "model.safetensors"],
    "fine-tune": ["train", "--data=data", "--out=new", "--epochs=1", "model.weights=run"],
    "evaluate": ["evaluate", "run"],
    "audit": ["audit", "run"],
    "compare": ["compare", "run", "run"],
    "resume": ["train", "--out=run", "--epochs=2"],
    "find-lr": ["find-lr", "--out=run", "--steps=20"],
}


@pytest.mark.parametrize(("key", "uses"), [("model", list(USES)), ("data", list(USES)[3:])])
def test_a_runs_code_runs_only_where_it_is_trusted(tmp_path, scenes, monkeypatch, cli, key, uses):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(scenes, "data")
    Path(f"their_{key}.py").write_text(THEIR_CODE)
    named = f"{key}.custom={{target: 'their_{key}.py:{key}'}}"
    for _ in range(2):  # the command names the code itself
        cli("train", "--data=data", "--out=run", "--epochs=1", named, *TINY)
    Path("ran").unlink()
    assert "add --trust" in cli(*USES["resume"], f"{key}.custom.args={{}}", status=2)
    for use in uses:
        assert f"{key}.custom: " in cli(*USES[use], status=2)
        assert not Path("ran").exists(), use
    for use in (uses[0], "resume"):
        cli(*USES[use], "--trust")
        Path("ran").unlink()


@pytest.mark.parametrize("target", ["os:system", "torch.nn:init.torch.load", "torch.hub:load"])
def test_an_installed_function_needs_trust_too(run, tmp_path, cli, target):
    config = shutil.copytree(run, tmp_path / "run") / "config.yaml"
    config.write_text(
        config.read_text().replace("callbacks: []", f"callbacks: [{{target: '{target}'}}]")
    )
    assert "add --trust" in cli("train", "--out", config.parent, status=2)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on tiles, in a folder whose name is private, as is that of its starting weights."""
    root = tmp_path_factory.mktemp("handed") / "private_client"
    write_scenes(root, train=4, val=2, height=32, width=32)
    torch.save(timm.create_model("test_resnet").state_dict(), root / "start.pth")
    options = json.dumps({"pretrained_cfg_overlay": {"file": str(root / "start.pth")}})
    places = f"data.images={root / 'images'}", f"data.masks={root / 'masks'}"
    more = f"model.backbone_options={options}", "model.pretrained=true"
    succeed(
        ["train", "--data", root, "--out", root.parent / "run", "--epochs=1", *TINY, *places, *more]
    )
    return root.parent / "run"


def test_no_file_that_is_handed_on_names_a_path(run, tmp_path):
    succeed(["export", run, tmp_path / "model.safetensors"])
    learn = fx.build_learner(fx.load_config(run / "config.yaml"), tmp_path)
    stem = torch.load(run.parent / "private_client" / "start.pth")["conv1.0.weight"]
    assert torch.equal(learn.model.backbone.body.conv1[0].weight, stem)
    learn.export()
    files = [
        *tmp_path.glob("*.*"),
        run / "predictor.safetensors",
        run / "checkpoints" / "train.pth",
    ]
    assert [path.name for path in files if b"private_client" in path.read_bytes()] == []


def test_an_export_starts_a_run_as_its_run_does(run, tmp_path, scenes):
    succeed(["export", run, tmp_path / "model.safetensors"])
    dataset, earlier = (
        fx.open_dataset(scenes),
        fx.Predictor.load(run / "predictor.safetensors").model,
    )
    backwards = fx.SegmentationData(dataset.splits, dataset.classes[::-1])
    config = fx.load_config(None, [f"model.weights={tmp_path / 'model.safetensors'}"])
    model = fx.build_learner(config, tmp_path, dataset=backwards).model
    assert torch.equal(model.classifier.weight, earlier.classifier.weight.flip(0))


def test_a_model_of_tiles_shrinks_a_scene_only_when_it_is_told_to(run):
    predictor, scene = fx.Predictor.load(run / "predictor.safetensors"), torch.rand(3, 128, 160)
    with pytest.raises(fx.InputError, match="set size=native and window=32. .* set size=32"):
        predictor.predict(scene)
    for options in ({"size": "native", "window": 32}, {"size": 32}):
        assert predictor.predict(scene, **options).shape == (128, 160)
    assert predictor.predict(scene[:, :100]).shape == (100, 160)


def test_a_scene_with_a_mask_is_scored_with_a_warning(run, tmp_path, cli, capsys):
    command = [
        "evaluate",
        run,
        "--json",
        "--data",
        write_scenes(tmp_path, train=1, val=1, height=128, width=128),
    ]
    succeed(command)
    out, err = capsys.readouterr()
    assert "Here it is shrunk" in err
    assert json.loads(out)["images"] == 1  # and not the run's own, whose folders it names in full
    assert json.loads(out)["miou"] == json.loads(cli(*command, "--size=32"))["miou"]


def test_a_predicted_mask_without_a_checksum_is_kept(run, tmp_path, cli):
    stored = FIXTURES / "release_1"
    masks = shutil.copytree(stored / "masks", tmp_path / "masks")
    printed = cli("predict", run, stored / "scenes/images/val", "--out", masks, status=2)
    assert "has no checksum, so it may have been edited" in printed


def test_a_run_leaves_a_precision_that_its_device_lacks(tmp_path, scenes, cli, monkeypatch):
    def precision_after(*words):
        cli("train", "--out", tmp_path, *words)
        return fx.load_config(tmp_path / "config.yaml").precision

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert precision_after("--data", scenes, "--epochs=1", *TINY[:3]) == "bf16"
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert precision_after("--epochs=2") == "fp32"
    assert precision_after("--epochs=3", "precision=bf16") == "bf16"


@pytest.mark.parametrize("in_python", [False, True])
def test_left_and_right_are_not_mirrored_into_each_other(tmp_path, in_python):
    mask = np.repeat([1, 2], 16).astype(np.uint8)[None].repeat(32, 0)
    for index in range(20):
        for kind, pixels in (("images", np.dstack([mask + index] * 3)), ("masks", mask)):
            (tmp_path / kind).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / kind / f"{index}.png")
    (tmp_path / "classes.txt").write_text("background\nLeftLung\nRightLung")
    learn = fx.build_learner(fx.load_config(None, [f"data.path={tmp_path}", "epochs=1", *TINY]))
    if in_python:
        learn.data = fx.segmentation_bunch(fx.open_dataset(tmp_path), num_workers=0)
    rows = [row[row != 255] for _, masks in learn.data.train_dl for row in masks[:, 0, 16]]
    assert all((row.diff() >= 0).all() for row in rows)
    with pytest.raises(fx.InputError, match="sides of LeftLung, RightLung"):
        fx.Predictor(learn.model, learn.data.classes).predict(torch.rand(3, 32, 32), flip=True)
