"""No score comes from images that the model was trained on."""

import json
import re
import shutil

import pytest
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.synthetic import write_scenes
from tests.commands.running import succeed
from tests.learners import read_rows
from tests.processes import FIXTURES

TINY = ["--epochs=1", "model.backbone=test_resnet", "model.pretrained=false", "model.width=4"]
TRAINED, VALIDATED, TESTED = range(6), range(6, 9), range(9, 11)


def pool(source, root, numbers, resaved=()):
    """Copy some scenes into a set without splits."""
    for kind in ("images", "masks"):
        (root / kind).mkdir(parents=True)
        for number in numbers:
            [path] = source.glob(f"{kind}/*/scene_{number:03}.png")
            if kind == "images" and number in resaved:
                Image.open(path).save(root / kind / f"{number}.jpg", quality=97)
            else:
                shutil.copy(path, root / kind / f"{number}.png")
    shutil.copy(source / "classes.txt", root)
    return root


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = write_scenes(
        tmp_path_factory.mktemp("seen") / "data", train=6, val=5, height=64, width=64
    )
    for kind in ("images", "masks"):
        (root / kind / "test").mkdir()
        for number in TESTED:
            shutil.move(root / kind / f"val/scene_{number:03}.png", root / kind / "test")
    return root


@pytest.fixture(scope="module")
def run(data):
    succeed(["train", "--data", data, "--out", data.parent / "run", *TINY])
    return data.parent / "run"


def test_the_report_leads_with_the_test_split_and_val_is_marked(run, cli):
    val, test = (
        json.loads(cli("evaluate", run, "--json", "--split", it)) for it in ("val", "test")
    )
    page = (run / "report.html").read_text()
    leads = re.findall(r'class="lead"><b>(.+?)</b>', page)
    assert leads == [f"{100 * it['miou']:.1f}" for it in (test, val)]
    assert (val["chosen_on"], test["chosen_on"]) == (3, 0)
    assert page.index("Validation") < page.index("These images chose the epoch")
    assert "trained on 6 of these 6" in cli("evaluate", run, "--split=train")


def test_an_export_leaves_out_its_training_images_and_names_none(run, data, tmp_path, cli):
    cli("export", run, file := tmp_path / "model.safetensors")
    assert b"scene_" not in file.read_bytes()
    mixed = pool(data, tmp_path / "mixed", range(11), resaved=[0, 1])
    found = json.loads(cli("evaluate", file, "--data", mixed, "--json"))
    assert (found["images"], found["left_out"], found["chosen_on"]) == (5, 6, 3)
    assert len(json.loads(cli("audit", file, "--data", mixed, "--json"))["pairs"]) == 5
    assert json.loads(cli("compare", file, run, "--data", mixed, "--json"))["images"] == 5
    old = pool(data, tmp_path / "old", TRAINED)
    assert "trained on all of these 6" in cli("evaluate", file, "--data", old, status=2)
    assert "is the model of the run" in cli("export", file, run / "predictor.safetensors", status=2)


def test_the_originals_of_its_training_images_are_scored_as_train(run, data, tmp_path, cli):
    for path in pool(data, tmp_path, TRAINED[:2]).glob("*/*.png"):
        Image.open(path).resize((256, 256), Image.NEAREST).save(path)
    found = json.loads(cli("evaluate", run, "--data", tmp_path, "--json"))
    assert (found["split"], found["trained_on"]) == ("train", 2)


def test_a_fine_tuned_run_inherits_what_its_start_has_seen(run, data, tmp_path, cli):
    new = shutil.copytree(data, tmp_path / "new")
    for kind in ("images", "masks"):  # train and val change places, and one new image validates
        for old, name in (("train", "was"), ("val", "train"), ("was", "val")):
            (new / kind / old).rename(new / kind / name)
    command = "train", "--data", new, "--out", tmp_path / "tuned", "data.batch_size=2", "--epochs=1"
    assert "trained on all of these" in cli(*command, f"model.weights={run}", status=2)
    for kind in ("images", "masks"):
        shutil.move(new / kind / "test/scene_009.png", new / kind / "val")
    printed = cli(*command, f"model.weights={run}")
    assert "6 val image(s) are left out" in printed
    assert "over 1 test images" in printed
    cli("evaluate", tmp_path / "tuned", "--out", tmp_path / "scores")
    assert len(read_rows(tmp_path / "scores/image_scores.csv")) == 1

    # Neither run's training images judge the second, and what only the first has seen is left out
    # of a comparison too.
    mixed = pool(data, tmp_path / "mixed", range(11))
    predictor = fx.Predictor.load(tmp_path / "tuned/predictor.safetensors")
    assert len(fx.evaluate(predictor, fx.open_dataset(mixed, val_share=0)["train"]).overlaps) == 2
    found = json.loads(cli("compare", run, tmp_path / "tuned", "--data", mixed, "--json"))
    assert [row["images"] for row in found["runs"]] == [2, 2]


@pytest.mark.parametrize("release", ["release_1", "release_2"])
def test_an_earlier_runs_export_knows_its_training_images(release, tmp_path, cli):
    stored = shutil.copytree(FIXTURES / release, tmp_path / "stored")
    cli("export", stored / "finished", file := tmp_path / "model.safetensors")
    mixed = pool(stored / "scenes", tmp_path / "mixed", range(12))
    assert json.loads(cli("evaluate", file, "--data", mixed, "--json"))["images"] == 4


def test_a_look_alike_in_the_users_own_split_counts_for_every_form_of_the_model(
    data, tmp_path, cli
):
    new = shutil.copytree(data, tmp_path / "new")
    image = Image.open(new / "images/train/scene_001.png")
    image.save(new / "images/val/again.jpg", quality=97)
    shutil.copy(new / "masks/train/scene_001.png", new / "masks/val/again.png")
    cli("train", "--data", new, "--out", run := tmp_path / "run", *TINY)
    cli("export", run, file := tmp_path / "model.safetensors")
    for command in (
        ["evaluate", run],
        ["evaluate", file, "--data", new],
        ["compare", file, run, "--data", new],
    ):
        assert json.loads(cli(*command, "--json"))["images"] == 4
    tuned = cli(
        "train", "--data", new, "--out", tmp_path / "on", "--epochs=1", f"model.weights={run}"
    )
    assert "left out" not in tuned


def test_a_checkpoint_knows_its_runs_images_and_a_seen_test_split_loses_no_run(
    run, data, tmp_path, capsys
):
    new = shutil.copytree(data, tmp_path / "new")
    for kind in ("images", "masks"):
        for old, name in (("train", "was"), ("test", "train"), ("was", "test")):
            (new / kind / old).rename(new / kind / name)
    weights = f"model.weights={run}/checkpoints/train.pth"
    succeed(
        ["train", "--data", new, "--out", tmp_path / "tuned", *TINY, "data.batch_size=2", weights]
    )
    assert "no test score. The model was trained on all of these 6" in capsys.readouterr().err
    assert (tmp_path / "tuned/predictor.safetensors").is_file()
