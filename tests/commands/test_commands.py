import json
import os
import shutil
import signal

import numpy as np
import pytest
from fastai.callback import Callback
from PIL import Image
from sklearn.metrics import jaccard_score

import fastai_ext as fx
from fastai_ext.cli import main
from fastai_ext.data.synthetic import CLASSES
from tests.commands.running import succeed
from tests.learners import assert_same_weights, contents, read_rows, saved_weights
from tests.processes import Child, run_ranks
from tests.release.upgrades import other_defaults

SMALL = [
    *("model.backbone=test_resnet", "model.pretrained=false", "model.width=8"),
    *("device=cpu", "--epochs=3", "--size=40"),
]


def train_command(scenes, out, *more):
    return ["train", f"--data={scenes}", f"--out={out}", *SMALL, *more]


@pytest.fixture(scope="module")
def run(tmp_path_factory, scenes):
    """A finished run. Don't change it."""
    succeed(train_command(scenes, out := tmp_path_factory.mktemp("run")))
    return out


def test_the_run_folder_can_be_rerun_from_its_own_config(run, cli):
    assert sorted(path.name for path in run.iterdir()) == [
        *("checkpoints", "class_scores.csv", "config.yaml", "predictions.png"),
        *("predictor.safetensors", "report.html", "run.json", "train.csv", "train.log"),
    ]
    [start] = json.loads((run / "run.json").read_text())["starts"]
    assert start["versions"]["fastai"] == "1.0.61"
    assert {"command", "git_commit"} <= start.keys()
    before = contents(run)
    assert "is finished" in cli("train", run / "config.yaml", "--out", run)
    changed = cli("train", run / "config.yaml", "--out", run, "optimizer.lr=1", status=2)
    assert "optimizer.lr: 0.01 -> 1.0" in changed
    assert contents(run) == before


def test_a_setting_that_began_a_run_cannot_be_dropped_unnoticed(run, scenes, cli):
    command = [word for word in train_command(scenes, run) if word != "model.width=8"]
    assert "model.width: 8 -> 64" in cli(*command, status=2)


class DiesOnce(Callback):
    def on_batch_begin(self, epoch, **kwargs):
        if epoch == 2 and os.environ.get("DIE"):
            os.kill(os.getpid(), signal.SIGKILL)


def after_an_upgrade(command):
    with other_defaults():
        succeed(command)


@pytest.mark.slow
def test_the_same_command_resumes_a_killed_run_under_new_defaults(tmp_path, scenes, run):
    out = tmp_path / "run"
    command = train_command(scenes, out, f"callbacks=[{{target: {__name__}.DiesOnce}}]")
    assert Child(tmp_path / "out.txt", succeed, command, DIE="1").wait() == -signal.SIGKILL
    assert (
        "best model so far"
        in Child(tmp_path / "e.txt", succeed, ["evaluate", out]).succeeds().output
    )
    assert "at epoch 2" in Child(tmp_path / "r.txt", after_an_upgrade, command).succeeds().output
    assert_same_weights(
        *(saved_weights(folder / "checkpoints/train_2.pth") for folder in (run, out))
    )


def train_and_lengthen(command, out):
    succeed(command)
    succeed(["train", "--out", out, "--epochs=3"])


@pytest.mark.slow
def test_training_on_two_ranks_scores_as_one_process_does(tmp_path, scenes, cli):
    command = train_command(
        scenes, tmp_path / "run", "data.batch_size=2", "--epochs=2", "precision=fp32"
    )
    first, second = run_ranks(tmp_path, 2, train_and_lengthen, command, tmp_path / "run")
    assert len(read_rows(tmp_path / "run" / "train.csv")) == 3
    assert ("Report:" in first.output, second.output) == (True, "")
    best = max(float(row["miou"]) for row in read_rows(tmp_path / "run" / "train.csv"))
    assert json.loads(cli("evaluate", tmp_path / "run", "--json"))["miou"] == pytest.approx(
        best, abs=1e-3
    )


@pytest.mark.parametrize("options", [[], ["--flip", "--window=32", "--scales", "1", "1.5"]])
def test_scikit_learn_scores_the_predicted_files_as_evaluate_does(
    tmp_path, scenes, run, cli, options
):
    scores = json.loads(cli("evaluate", run, "--json", *options))
    cli("predict", run, scenes / "images", "--out", tmp_path, "--overlay", *options)

    names = [f"val/{path.name}" for path in (scenes / "masks" / "val").iterdir()]
    truth, predicted = (
        np.ravel([Image.open(folder / name) for name in names])
        for folder in (scenes / "masks", tmp_path)
    )
    assert scores["miou"] == pytest.approx(jaccard_score(truth, predicted, average="macro"))
    assert scores["miou_interval"][0] < scores["miou"] < scores["miou_interval"][1]
    assert Image.open(tmp_path / names[0]).mode == "P"
    assert len(list(tmp_path.rglob("*.overlay.jpg"))) == 13


def test_predict_carries_on_past_a_bad_image_and_spares_its_inputs(tmp_path, scenes, run, cli):
    images = shutil.copytree(scenes / "images" / "val", tmp_path / "images")
    (images / "a.jpg").write_text("no image")
    assert "a.jpg is not an image" in cli(
        "predict", run, images, "--out", tmp_path / "out", status=1
    )
    assert len(contents(tmp_path / "out")) == 5

    before = contents(images)
    assert "would be overwritten" in cli("predict", run, images, "--out", images, status=2)
    assert contents(images) == before
    shutil.copy(images / "scene_008.png", images / "scene_008.jpg")
    assert "would both be" in cli("predict", run, images, "--out", tmp_path / "out", status=1)


def test_an_export_scores_as_its_run_and_compare_pairs_the_images(tmp_path, scenes, run, cli):
    cli("export", run, same := tmp_path / "same.safetensors")
    worse = fx.Predictor.load(same)
    for parameter in worse.model.classifier.parameters():
        parameter.data *= -1
    # With the run's own predictions as the truth, any other model is surely worse.
    scenes = shutil.copytree(scenes, tmp_path / "data", ignore=shutil.ignore_patterns("masks"))
    cli("predict", run, scenes / "images", "--out", scenes / "masks")
    for path in scenes.glob("masks/*/*.png"):  # without our mark, they count as labels
        Image.fromarray(np.array(Image.open(path))).save(path)
    runs = run, same, worse.save(tmp_path / "worse.safetensors"), "--data", scenes
    rows = json.loads(cli("compare", *runs, "--json"))["runs"]
    assert (rows[1]["gain"], rows[1]["gain_interval"]) == (0, [0, 0])
    assert [line.split(": ")[1] for line in cli("compare", *runs).splitlines()[2:4]] == [
        "within noise",
        "worse",
    ]
    assert f"mIoU {100 * rows[0]['miou']:.1f} " in cli("evaluate", same, "--data", scenes)


def test_no_command_overwrites_the_users_files(tmp_path, scenes, run, cli):
    data = shutil.copytree(scenes, tmp_path / "data")
    before, mask = contents(data), data / "masks/train/scene_000.png"
    assert "there already" in cli(
        "predict", run, data / "images", "--out", data / "masks", status=2
    )
    assert "there already" in cli("export", run, data / "classes.txt", status=2)
    assert "among the data" in cli("check", data, "--overlays", mask, status=2)
    assert contents(data) == before


def test_an_export_is_told_how_to_read_the_masks(tmp_path, scenes, run, cli):
    data = shutil.copytree(scenes, tmp_path / "data")
    for path in (data / "masks").rglob("*.png"):
        Image.fromarray(np.array(Image.open(path), np.uint16) + 1).save(path)
    told = "--data", data, "--set", "data.first_label=1", "--set", "ignore_index=256"
    scores = cli("evaluate", run / "predictor.safetensors", *told, "--json")
    assert json.loads(scores)["miou"] == json.loads(cli("evaluate", run, "--json"))["miou"]


def test_a_training_image_that_is_copied_into_val_is_not_scored(tmp_path, scenes, capsys):
    data = shutil.copytree(scenes, tmp_path / "data")
    succeed(command := train_command(data, tmp_path / "run", "--epochs=1"))
    for kind in ("images", "masks"):
        shutil.copy(data / kind / "train/scene_000.png", data / kind / "val")
    capsys.readouterr()
    succeed(command)
    succeed(["evaluate", tmp_path / "run"])
    out, err = capsys.readouterr()
    assert "1 train pair(s) are new, gone or changed" in err
    assert "over 5 val images" in out
    assert "1 image(s) that the model was trained on are left out" in out


def test_train_profiles_its_steps_and_tells_a_tracker_no_path(tmp_path, scenes, cli):
    out = tmp_path / "run"
    printed = cli(*train_command(scenes, out, "--epochs=1", "--profile", "trackers=[TensorBoard]"))
    assert "The largest part is" in printed
    events = b"".join(path.read_bytes() for path in out.rglob("events.*"))
    assert (b"model.width" in events, str(scenes).encode() in events) == (True, False)


def test_torchs_own_loss_and_torchvisions_model_train(tmp_path, scenes, cli):
    loss = "loss.custom={target: 'torch.nn:CrossEntropyLoss'}"
    target = "torchvision.models.segmentation:lraspp_mobilenet_v3_large"
    model = f"model.custom={{target: '{target}', args: {{weights_backbone: null}}}}"
    cli(*train_command(scenes, tmp_path, loss, model, "--epochs=1"))
    [row] = read_rows(tmp_path / "train.csv")
    scores = json.loads(cli("evaluate", tmp_path, "--json"))
    assert scores["miou"] == pytest.approx(float(row["miou"]), abs=1e-3)


def test_check_counts_pixels_and_finds_leaks_and_absent_classes(tmp_path, scenes, cli):
    root = shutil.copytree(scenes, tmp_path / "data")
    shutil.copy(root / "images/train/scene_000.png", root / "images/val/scene_008.png")
    (root / "classes.txt").write_text("\n".join([*CLASSES, "bus"]))
    found = json.loads(cli("check", root, "--json", "--overlays", tmp_path / "sheet.png"))

    labels = np.ravel([Image.open(path) for path in (root / "masks" / "val").iterdir()])
    assert found["splits"]["val"]["class_pixels"] == np.bincount(labels, minlength=7).tolist()
    assert Image.open(tmp_path / "sheet.png").getcolors() is None  # many colours, so not blank
    text = cli("check", root)
    assert "Absent from train: bus" in text
    assert "train: 7 images" in text
    assert "Groups of related images: 12" in text

    (root / "masks/val/scene_009.png").unlink()
    assert "scene_009.png: has no mask" in cli("check", root, status=2)
    assert "val: 4 images" in cli("check", root, "data.skip_unpaired=true")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--data=absent", "doesn't exist"),
        ("absent.yaml", "no config file"),
        ("model.backbone=resnet81", "Did you mean 'resnet18'"),
        ("data.batch_size=99", "8 training images"),
        ("monitor=iou", "miou"),
        ("loss.class_weights=[1, 2]", "6 classes"),
        ("model.pretrained=true", "can't be downloaded.*model.pretrained=false"),
    ],
)
def test_a_mistake_is_a_short_message_and_leaves_the_folder_usable(
    tmp_path, scenes, cli, more, message
):
    command = train_command(scenes, tmp_path, more)
    assert cli(*command, status=2).startswith("error: ")
    with pytest.raises(fx.FastaiExtError, match=message):
        main([*command, "--debug"])
    assert not list(tmp_path.rglob("*.pth"))


def test_other_commands_explain_what_is_missing(tmp_path, run, cli):
    assert "is not a run" in cli("evaluate", tmp_path, status=2)
    assert "no 'test' split" in cli("evaluate", run, "--split=test", status=2)
    assert "no images" in cli("predict", run, tmp_path, "--out", tmp_path, status=2)
    assert "device" in cli("evaluate", run, "--device=gpu", status=2)
