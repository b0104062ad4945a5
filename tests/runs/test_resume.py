"""Resuming, lengthening, moving and repairing a run."""

import json
import os
import shutil
import sys
import warnings
from contextlib import chdir, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import fastai_ext as fx
from fastai_ext.base.files import write_text
from fastai_ext.data.synthetic import write_scenes
from fastai_ext.report import plots, score_files
from fastai_ext.runs.folder import RunFolder
from fastai_ext.runs.model import open_model
from fastai_ext.runs.resume import read_request
from tests.commands.running import succeed
from tests.learners import assert_same_weights, contents, read_rows, saved_weights
from tests.processes import FIXTURES

BEGIN = [
    *("train", "--out=run", "--data=data", "--epochs=2", "data.classes=data/classes.txt"),
    *("model.backbone=test_resnet", "model.pretrained=false", "model.width=4", "device=cpu"),
    *("data.batch_size=2", "model.weights=start.safetensors"),
    "callbacks=[{target: 'own_stopper.py:Stopper'}]",
]
STOPPER = """
import os
from fastai.callback import Callback

class Stopper(Callback):
    def on_batch_begin(self, epoch, **kwargs):
        if str(epoch) == os.environ.get("STOP_AT"):
            raise KeyboardInterrupt
"""
AGAIN = "train", "--out=run", "--trust"


@pytest.fixture(scope="module", autouse=True)
def _quick_results():
    """Charts are most of a tiny run's time, and other tests look at them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots, "plot_predictions", lambda *args, **options: Figure((1, 1)))
        patch.setattr(score_files, "render_report", lambda title, rates, **more: json.dumps(rates))
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory, _quick_results):
    """A project with a finished run, whose starting weights are gone, as is its first place."""
    root = tmp_path_factory.mktemp("finished")
    write_scenes(root / "first" / "data", train=6, val=2, height=32, width=32)
    with chdir(root / "first"):
        Path("own_stopper.py").write_text(STOPPER)
        fx.Predictor(fx.UPerNet(6, "test_resnet", width=4), list("abcdef")).save(
            "start.safetensors"
        )
        succeed(BEGIN)
        Path("start.safetensors").unlink()
    return (root / "first").rename(root / "project")


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    """Work in a copy of that project, which has been told of its place."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "project"))
    monkeypatch.delitem(sys.modules, "own_stopper", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    succeed(AGAIN)
    return Path.cwd()


def weights(folder="run"):
    return open_model(Path(folder), "cpu")[0].model.state_dict()


def test_a_moved_project_is_lengthened_from_anywhere_with_one_interruption(
    project, cli, monkeypatch
):
    rows, rates = (
        Path("run/train.csv").read_bytes(),
        json.loads(Path("run/report.html").read_text()),
    )
    shutil.copytree("run", "unbroken")
    cli("train", "--out=unbroken", "--epochs=4", "--trust")
    monkeypatch.setenv("STOP_AT", "3")
    cli(*AGAIN, "--epochs=4", status=130)
    assert not any(path.exists() for path in RunFolder(Path("run")).results)
    assert "3 of its 4 epochs" in cli(*AGAIN, "--epochs=3", status=2)

    monkeypatch.delenv("STOP_AT")
    monkeypatch.chdir("data/images")
    cli("train", "--out=../../run", "keep=1", "--trust")
    monkeypatch.chdir(project)
    assert Path("run/train.csv").read_bytes().startswith(rows)
    assert_same_weights(
        *(saved_weights(f"{n}/checkpoints/train_3.pth") for n in ("run", "unbroken"))
    )
    assert_same_weights(weights(), saved_weights("run/checkpoints/train.pth"))
    longer = json.loads(Path("run/report.html").read_text())
    assert (len(longer), longer[:6]) == (12, rates)
    assert "4 of its 4 epochs" in cli(*BEGIN, status=2)
    assert not Path("run/train.previous").exists()


def test_no_moment_of_lengthening_looks_finished_with_stale_results(project, monkeypatch):
    """Look at the folder as a kill before each rename or deletion would leave it."""
    seen = []

    def looking(change):
        def look_and_change(*args, **options):
            folder = RunFolder(Path("run"))
            with warnings.catch_warnings(action="ignore"):
                asked = read_request(folder.path, None, [], True).config.epochs
            rates = json.loads(folder.report.read_text()) if folder.report.exists() else []
            present = [path.exists() for path in folder.results]
            seen.append((asked, len(rates) // 3, all(present), any(present)))
            if any(present):
                assert len(read_rows("run/train.csv")) == asked
            return change(*args, **options)

        return look_and_change

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, looking(getattr(os, name)))
        succeed([*AGAIN, "--epochs=3"])
    assert {state[:3] for state in seen} == {
        (2, 2, True),
        (2, 0, False),
        (3, 0, False),
        (3, 3, True),
    }


def test_only_what_leaves_the_run_the_same_may_be_overridden(project, cli):
    cli(*BEGIN)  # which notes where the starting weights would be now
    before = contents("run")
    for same in (
        ["data.size=32"],
        ["data.workers=0", "--data=data"],
        ["data.size=auto", "keep=all", "trackers=[tensorboard]", "compile=true", "data.cache_mb=1"],
        ["run/config.yaml"],
        BEGIN[1:],
    ):
        assert "is finished" in cli(*AGAIN, *same)
    assert "optimizer.lr: 0.01 -> 1.0\nChoose" in cli(*AGAIN, "optimizer.lr=1", status=2)
    assert "callbacks: " in cli(*AGAIN, "callbacks=[{target: 'other.py:Stopper'}]", status=2)
    assert contents("run") == before

    text = Path("run/config.yaml").read_text()
    for edited in (text.replace("flip: 0.5", "flip: 0.4"), text + "[mine"):
        Path("run/config.yaml").write_text(edited)
        assert "delete" in cli(*AGAIN, status=2)
    Path("run/config.yaml").write_text(text.replace("epochs: 2", "epochs: 3  # mine"))
    cli(*AGAIN)
    assert len(read_rows("run/train.csv")) == 3
    assert "# mine" in Path("run/train.previous/1/config.yaml").read_text()


def test_a_run_that_died_in_its_first_epoch_needs_only_its_folder(project, cli, monkeypatch):
    monkeypatch.setenv("STOP_AT", "0")
    cli(*BEGIN, "--out=new", "model.weights=null", "--epochs=1", status=130)
    monkeypatch.delenv("STOP_AT")
    cli("train", "--out=new", "--trust")
    assert len(read_rows("new/train.csv")) == 1


def test_moved_data_goes_on_with_changed_pairs_but_other_data_does_not(project, cli, capsys):
    moved = Path("data").rename(os.fsdecode(b"[caf\xe9\x1b]"))
    assert "add --data" in cli(*AGAIN, status=2)
    assert "--data DIR" in cli("evaluate", "run", status=2)
    shutil.copytree(moved, "other")
    for path in Path("other/images").rglob("*.png"):
        ImageOps.invert(Image.open(path)).save(path)
    assert "on other data" in cli(
        *AGAIN, "--data=other", "data.classes=other/classes.txt", status=2
    )

    for kind in ("images", "masks"):
        (moved / kind / "train/scene_000.png").rename(moved / kind / "val/scene_000.png")
    succeed([*AGAIN, f"--data={moved}", f"data.classes=./{moved}/classes.txt", "--epochs=3"])
    out, err = capsys.readouterr()
    assert r"[caf\xe9\x1b]: 6 classes; 5 train" in out
    assert "(1 removed)" in err
    assert "1 val image(s) are left out, since the model was trained on them" in out
    succeed(AGAIN)
    succeed(["evaluate", "run"])
    out, err = capsys.readouterr()
    assert ("1 image(s) that the model was trained on are left out" in out, err) == (True, "")


def cut(path):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: len(content) // 2])


def flip(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        {"config.yaml": cut, "checkpoints/pairs.json": cut},
        {"run.json": cut},
        {"config.yaml": os.unlink},
        {"predictor.safetensors": flip, "checkpoints/train.pth": cut, "train.csv": cut},
        {"report.html": cut, "class_scores.csv": os.unlink, "predictions.png": flip},
    ],
)
def test_damaged_files_are_named_done_without_and_rebuilt(project, capsys, damage):
    before, model = contents("run"), weights()
    for name, harm in damage.items():
        harm(f"run/{name}")
    succeed(["export", "run", "model.safetensors"])
    assert_same_weights(weights("model.safetensors"), model)
    capsys.readouterr()
    succeed(AGAIN)
    warned = capsys.readouterr().err
    assert all(f"run/{name} is " in warned for name in damage)

    after = contents("run")
    assert before.keys() <= after.keys()
    changed = {Path(name).name for name in before if before[name] != after[name]}
    assert changed <= {"run.json", "train.log", "train.pth"}
    succeed(AGAIN)
    assert (capsys.readouterr().err, contents("run")) == ("", after)


def test_a_finished_run_without_checkpoints_is_never_trained_over(project, cli):
    shutil.rmtree("run/checkpoints")
    Path("run/report.html").unlink()
    predictor = Path("run/predictor.safetensors").read_bytes()
    assert "is finished" in cli(*AGAIN)
    assert "model.weights=run" in cli(*AGAIN, "--epochs=3", status=2)
    assert Path("run/predictor.safetensors").read_bytes() == predictor


def test_an_early_run_goes_on_from_its_folder_and_its_remedies_work(tmp_path, monkeypatch, cli):
    for name in ("scenes", "interrupted"):
        shutil.copytree(FIXTURES / "release_1" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    config = Path("interrupted/config.yaml")
    text = config.read_text()
    config.write_text(text[: text.index("loss:")])  # it still parses
    assert "config.yaml is missing or damaged" in cli("train", "--out=interrupted", status=2)
    config.unlink()
    shutil.copy(FIXTURES / "release_1/interrupted/config.yaml", "same.yaml")
    command = "train", "same.yaml", "--data=scenes", "--out=interrupted"
    assert "lr" in cli(*command, "optimizer.lr=1", status=2)
    assert not config.exists()

    config.write_text(text)
    cut("interrupted/run.json")
    assert "run.json had the run's classes" in cli("evaluate", "interrupted", status=2)
    cli("train", "--out=interrupted")
    expected = json.loads((FIXTURES / "release_1/expected.json").read_text())["train"]
    losses = [float(row["train_loss"]) for row in read_rows("interrupted/train.csv")]
    assert losses == pytest.approx([row[0] for row in expected], rel=5e-3)


def test_the_users_files_are_kept_and_our_leftovers_are_not(project, cli):
    for name in ("class_scores.csv", "predictions.png", "checkpoints/pairs.json"):
        write_text(mine := Path("mine", name), "mine")
        assert f"has a {name}" in cli(*BEGIN, "--out=mine", status=2)
        mine.unlink()
    Path("mine.safetensors").write_text("mine")
    assert "there already" in cli("export", "run", "mine.safetensors", status=2)
    Path("find_lr.png").write_text("mine")
    assert "there already" in cli("find-lr", "--data=data", status=2)
    write_text("demo/synthetic_scenes/classes.txt", "mine")
    assert "the demo's scenes" in cli("demo", "--out=demo", status=2)

    for name in ("run/.run.json.7", "run/.results.partial/.report.html.7", ".m.7", "run/.mine.7"):
        write_text(f"{name}.partial", "")
    Path("run/predictions.png").write_text("mine")
    for command in (AGAIN, ["export", "run", "m"], ["export", "run", "m"]):
        cli(*command)
    assert Path("run/train.previous/1/predictions.png").read_text() == "mine"
    assert list(Path().rglob("*.partial")) == [Path("run/.mine.7.partial")]


RECORDS = ["config.yaml", "run.json", "checkpoints/pairs.json"]
MODELS = ["predictor.safetensors", "checkpoints/train.pth", "checkpoints/train_1.pth"]


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(
        st.sampled_from(RECORDS + MODELS),
        st.tuples(
            st.randoms(use_true_random=False), st.sampled_from([None, b"", b"7", b'"', b"\xff"])
        ),
        min_size=1,
        max_size=3,
    )
)
def test_a_mangled_run_gives_its_own_model_and_config_or_says_why_not(project, damage):
    sound = {name: Path("run", name).read_bytes() for name in damage}
    config = fx.load_config("run/config.yaml")
    for name, (random, junk) in damage.items():
        place = random.randrange(len(content := sound[name]))
        rest = junk + content[place + 1 :] if junk else b""
        Path("run", name).write_bytes(content[:place] + rest)
        if junk is None:
            Path("run", name).unlink()
    folder, found = Path("run"), None
    with warnings.catch_warnings(record=True, action="always") as told:
        with suppress(fx.FastaiExtError):
            found = open_model(folder, "cpu", trust=True)[0].model.state_dict()
        with suppress(fx.FastaiExtError):
            request = read_request(folder, None, [], True)
            assert request.config == config or told
            request.open_data()
    for name, content in sound.items():
        Path("run", name).write_bytes(content)
    if found is not None or len(damage) == 1:
        assert_same_weights(found, saved_weights("run/checkpoints/train.pth"))


def test_find_lr_leaves_a_run_alone_and_can_be_repeated(project, cli):
    before = contents("run")
    found = json.loads(
        cli("find-lr", "--out=run", "--trust", "--steps=20", "--json", "model.weights=null")
    )
    assert found["rates"][0] < found["suggested"] < found["rates"][-1]
    assert Image.open(found["curve"]).format == "PNG"
    assert "--steps must" in cli(
        "find-lr", "--out=run", "--trust", "--steps=1", status=2
    )  # and not the file
    Path(found["curve"]).unlink()
    assert contents("run") == before
