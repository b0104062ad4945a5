"""The labels that a run stores."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import fastai_ext as fx
from fastai_ext.config.data import open_data
from fastai_ext.config.plan import Plan
from fastai_ext.imaging.card import ImageSet
from fastai_ext.runs.folder import RunFolder
from fastai_ext.runs.run import Run
from fastai_ext.runs.writer import record_start
from tests.data.cases import with_palette
from tests.data.formats.test_readers import write
from tests.processes import FIXTURES
from tests.release import programs


def begin(root, files):
    """Return the folder of a run that has begun on one pair in each split."""
    write(root / "data", {"images/train/a.png": None, "images/val/a.png": None, **files})
    folder, config = RunFolder(root / "run"), fx.load_config(None, [f"data.path={root / 'data'}"])
    record_start(folder, None, Plan(config, {}, {}), open_data(config), ImageSet())
    folder.fit.best.touch()
    return folder


def reopened(folder, *settings):
    run = Run.open(folder.path)
    return run.open_data(run.config_with(settings))


def val_labels(folder, *settings):
    return reopened(folder, *settings)["val"][0][1][0].tolist()


def as_format_1(folder, **entries):
    record = json.loads(folder.record.read_text())
    kept = {key: record[key] for key in ("classes", "palette", "starts", "settings", "config")}
    folder.record.write_text(json.dumps({"format": 1, **kept, **entries}))


@pytest.fixture
def run(tmp_path):
    masks = {"masks/train/a.png": [0, 255, 0], "masks/val/a.png": [255, 0, 0]}
    return begin(tmp_path, {"classes.txt": "paper\nink", **masks})


def test_new_masks_change_no_meaning_but_an_option_does(tmp_path, run):
    write(tmp_path / "data", {"masks/train/a.png": [0, 1, 255]})  # 255 now looks unlabelled
    assert val_labels(run) == val_labels(run, "data.skip_unpaired=true") == [1, 0, 0]
    assert val_labels(run, "data.ignore_index=255") == [255, 0, 0]
    assert val_labels(run, "data.threshold=1") == [1, 0, 0]
    assert reopened(run, "data.threshold=1")["train"][0][1][0].tolist() == [0, 1, 1]


def test_a_value_with_no_stored_meaning_is_named(tmp_path, run):
    write(tmp_path / "data", {"masks/val/a.png": [255, 17, 0]})
    with pytest.raises(fx.DataError, match=r"(?s)a.png: has the value 17.*ignore_index"):
        val_labels(run)
    assert val_labels(run, "data.ignore_index=17") == [1, 255, 0]
    assert val_labels(run, "data.label_map={17: 1}") == [1, 1, 0]


def test_colours_are_stored_and_apply_to_a_later_palette(tmp_path):
    colours = np.array([(0, 0, 0), (9, 0, 0), (0, 7, 0)], np.uint8)
    masks = {f"masks/{split}/a.png": Image.fromarray(colours[None]) for split in ("train", "val")}
    run = begin(tmp_path, {"classes.txt": "a,0,0,0\nb,9,0,0\nc,0,7,0", **masks})
    assert val_labels(run) == [0, 1, 2]
    reordered = with_palette(np.array([[0, 1, 2]]), colours[::-1])
    write(tmp_path / "data", {"masks/val/a.png": reordered})
    assert val_labels(run) == [2, 1, 0]


def test_an_edited_class_file_is_read_again(tmp_path, run):
    write(tmp_path / "data", {"classes.txt": "255,paper\n0,ink"})
    with pytest.warns(UserWarning, match="classes.txt has changed"):
        assert reopened(run).classes == ["ink", "paper"]


@pytest.mark.parametrize(
    "damage",
    [lambda labels: [], lambda labels: labels | {"ids": {"0": 5}}, lambda labels: {"ids": {}}],
)
def test_damaged_labels_are_named_and_the_remedy_works(run, damage):
    as_format_1(run, labels=damage(Run.open(run.path).record.manifest.labels.to_json()))
    with pytest.raises(fx.CheckpointError, match='run.json are damaged.*delete its "labels"'):
        val_labels(run)
    as_format_1(run)
    assert val_labels(run) == [1, 0, 0]


def test_an_old_run_gains_a_manifest_which_the_commands_then_use(tmp_path, monkeypatch):
    for name in ("scenes", "interrupted"):
        shutil.copytree(FIXTURES / "release_1" / name, tmp_path / name)
    shutil.copy(FIXTURES / "release_1" / "settings.txt", tmp_path)
    monkeypatch.chdir(tmp_path)
    losses = programs.train("interrupted")
    monkeypatch.setattr("fastai_ext.data.dataset.discover", None)  # guessing again would fail
    monkeypatch.setattr("fastai_ext.runs.run.open_early_run", None)
    assert programs.train("interrupted") == losses
    assert programs.evaluate("interrupted")["images"] == 4


@pytest.mark.parametrize(
    ("text", "as_first_released"),
    [
        ("background\n1 euro\n2 euros", ["euro", "euros"]),
        ("names:\n0: sky\n1: road", ["0", "1"]),
        ("Street survey\nName\nsky\nroad\ncar", ["Street survey", "Name", "sky", "road", "car"]),
    ],
)
def test_a_run_without_stored_labels_keeps_its_reading_of_a_list(tmp_path, text, as_first_released):
    masks = {f"masks/{split}/a.png": [1, 1, 1] for split in ("train", "val")}
    run = begin(tmp_path, {"classes.txt": text, **masks})
    assert reopened(run).classes != as_first_released
    as_format_1(run, classes=as_first_released)
    assert reopened(run).classes == as_first_released


def test_an_edit_to_the_runs_config_counts_as_an_option(run):
    text = run.config.read_text()
    run.config.write_text(text.replace("ignore_index: null", "ignore_index: 255"))
    with pytest.warns(UserWarning, match="config.yaml has been changed .data.ignore_index"):
        assert val_labels(run) == [255, 0, 0]


def test_naming_the_runs_classes_switches_off_no_rule(tmp_path):
    white = Image.fromarray(np.array([[True, False, False]]))
    masks = {"masks/train/a.png": [0, 1, 0], "masks/val/a.png": white}
    run = begin(tmp_path, {"classes.txt": "paper\nink", **masks})
    as_format_1(run)
    dataset = reopened(run)
    assert dataset["val"][0][1].tolist() == [[1, 0, 0]]


def test_an_unknown_architecture_is_named(run):
    with pytest.raises(fx.ConfigError, match="can't be 'fpn'. Allowed: auto, upernet, unet"):
        fx.build_learner(Run.open(run.path).config_with(["model.architecture=fpn"]))
