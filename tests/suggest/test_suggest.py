"""Choosing images to label, with small backbones of random weights."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.scan import image_digest
from fastai_ext.imaging.card import ImageSet
from fastai_ext.suggest.choosing import choose
from fastai_ext.suggest.folder import suggest_images
from tests.commands.running import succeed
from tests.learners import contents

COLOURS = {"red": (190, 0, 0), "green": (0, 190, 0), "blue": (0, 0, 190), "grey": (95, 95, 95)}


@pytest.fixture(autouse=True)
def _no_download(monkeypatch):
    create = timm.create_model
    torch.manual_seed(0)
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, **options: create(name, **options | {"pretrained": False}),
    )


def photo(name):
    grain = np.random.default_rng([*name.encode()]).integers(60, size=(40, 48, 3))
    return np.uint8(grain + COLOURS[name.split("_")[0]])


def write(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.fromarray(photo(name)).save(folder / f"{name}.png")
    return folder


def stems(folder, count, **options):
    return [path.stem for path in suggest_images(folder, count, **options).images]


def test_every_kind_is_chosen_however_rare(tmp_path):
    write(tmp_path, *(f"red_{letter}" for letter in "abcdefgh"), "green_a", "blue_a", "blue_b")
    chosen = stems(tmp_path, 3, backbone="test_resnet")
    assert sorted(name.split("_")[0] for name in chosen) == ["blue", "green", "red"]


def test_relatives_are_never_chosen_together_even_to_make_up_the_count(tmp_path):
    write(tmp_path, "red_a", "blue_a")
    Image.fromarray(photo("red_a")[:, ::-1] // 2).save(tmp_path / "darker.png")
    with pytest.warns(UserWarning, match="Only 2 image"):
        assert "blue_a" in stems(tmp_path, 3, backbone="test_resnet")


def test_doubt_decides_between_images_that_are_equally_new():
    vectors, is_labelled = np.eye(4), np.arange(4) == 0
    facts = {"groups": np.arange(4), "is_free": ~is_labelled, "is_labelled": is_labelled}
    assert choose(vectors, 3, doubts=np.array([0.9, 0.1, 0.3, 0.2]), **facts) == [2, 3, 1]
    vectors[2] = vectors[0]
    assert choose(vectors, 3, doubts=np.array([0.9, 0.1, 0.3, 0.2]), **facts) == [3, 1, 2]


def test_a_model_skips_what_it_saw_with_masks_and_prefers_what_it_doubts(tmp_path):
    folder = write(tmp_path / "photos", "red_a", "red_b", "blue_a", "grey_a", "green_a")

    def among(*names):
        return ImageSet(tuple(image_digest(photo(name))[:16] for name in names))

    # Without a backbone of ours. Grey is the only colour whose bands tie.
    predictor = fx.Predictor(layer := torch.nn.Conv2d(3, 3, 1, bias=False), "rgb")
    layer.weight.data = torch.eye(3)[..., None, None]
    predictor.card = replace(
        predictor.card,
        trained_on=among("red_a", "grey_a", "green_a"),
        unlabelled=among("grey_a", "green_a"),
        chosen_on=among("blue_a"),
    )
    file = predictor.export_onnx(tmp_path / "model.onnx")
    chosen = stems(folder, 3, run=file, backbone="test_resnet")
    assert chosen == ["grey_a", "green_a", "red_b"]


def test_a_run_uses_its_own_backbone_and_keeps_its_datas_relatives_out(tmp_path, monkeypatch):
    for split, name in (("train", "red_a"), ("val", "green_a"), ("test", "grey_a")):
        write(tmp_path / "data/images" / split, name)
        (masks := tmp_path / "data/masks" / split).mkdir(parents=True)
        Image.fromarray(np.uint8(photo(name)[..., 0] % 2)).save(masks / f"{name}.png")
    small = ["model.backbone=test_resnet", "model.pretrained=false", "model.width=8", "epochs=1"]
    run = tmp_path / "run"
    succeed(
        [
            "train",
            "--data",
            tmp_path / "data",
            "--out",
            run,
            *small,
            "data.min_batches=0",
            "data.batch_size=1",
        ]
    )
    monkeypatch.setattr("fastai_ext.suggest.describing.Describer.pretrained", None)

    folder = write(tmp_path / "photos", "red_a", "grey_a")
    Image.fromarray(photo("green_a")[::-1]).save(folder / "mirrored.png")
    with pytest.raises(fx.InputError, match="All 3 image.* Add new images"):
        suggest_images(folder, 1, run=run)
    assert sorted(stems(write(folder, "blue_a", "red_b"), 2, run=run)) == ["blue_a", "red_b"]


def test_the_command_copies_any_images_and_loses_no_file(cli, capsys, tmp_path):
    folder, rng = write(tmp_path / "photos/day", "red_<b>").parent, np.random.default_rng(0)
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(
        folder / "bands.tif", rng.integers(4000, size=(30, 30, 6), dtype="u2"), **options
    )
    heights = rng.normal(900, 50, (30, 200)).astype("f4")
    tifffile.imwrite(folder / "heights.tif", np.where(heights > 990, np.nan, heights))
    (folder / "cut.jpg").write_bytes(b"\xff\xd8")
    words = "suggest", folder, "--count", 3, "--backbone", "test_resnet", "--out"
    out, names = folder / "chosen", {"day/red_<b>.png", "bands.tif", "heights.tif"}
    for _ in range(2):  # the copies are no candidates
        succeed([*words, out, "--json"])
        result = json.loads(capsys.readouterr().out)
        assert {*result["images"]} == {str(folder / name) for name in names}
        assert (result["candidates"], result["left_out"]) == (3, [str(folder / "cut.jpg")])
    assert all((out / name).read_bytes() == (folder / name).read_bytes() for name in names)
    page = (out / "suggested.html").read_text()
    assert page.count("<img") == 3
    assert "red_&lt;b&gt;.png" in page

    shutil.copy(folder / "heights.tif", out / "bands.tif")
    before = contents(out)
    assert "bands.tif is there already" in cli(*words, out, status=2)
    assert contents(out) == before
