"""The scores of a run with two classes, and the files of `evaluate --out`."""

import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image
from sklearn import metrics as sk

import fastai_ext as fx
from fastai_ext import evaluate
from fastai_ext.commands.evaluate import score_table
from fastai_ext.report.page import render_report
from tests.commands.running import succeed
from tests.commands.test_commands import train_command
from tests.learners import contents, read_rows
from tests.metrics.test_boundary import boundary_scores

METRICS = "metrics=[average_precision, tuned_threshold, tuned_dice, boundary_f1/=road]"
SETTINGS = METRICS, "boundary_tolerance=3", "--epochs=10", "validate_every=5"


@pytest.fixture(scope="module")
def roads(tmp_path_factory, scenes):
    """The object comes first, some pixels are ignored, and a test split repeats val."""
    root = shutil.copytree(scenes, tmp_path_factory.mktemp("two") / "roads")
    (root / "classes.txt").write_text("=road\nbackground\n")
    for path in (root / "masks").rglob("*.png"):
        mask = np.array(Image.open(path))
        mask = (mask != mask[-1, 0]).astype(np.uint8)
        mask[20:, :5] = 255
        Image.fromarray(mask).save(path)
    for kind in ("images", "masks"):
        shutil.copytree(root / kind / "val", root / kind / "test")
    return root


@pytest.fixture(scope="module")
def run(roads):
    """A finished run. Don't change it."""
    succeed(train_command(roads, out := roads.parent / "run", *SETTINGS, "precision=fp32"))
    return out


@pytest.fixture(scope="module")
def seen(roads, run):
    """The validation masks, and the probability of the object at each of their pixels."""
    predictor, pairs = (
        fx.Predictor.load(run / "predictor.safetensors"),
        fx.open_dataset(roads)["val"],
    )
    masks, maps = zip(*((m.numpy(), predictor.probabilities(i)[0]) for i, m in pairs), strict=True)
    return np.stack(masks), np.stack(maps)


def object_scores(masks, maps, threshold=0.5):
    pixels = masks[masks != 255] == 0, maps[masks != 255] >= threshold
    scores = sk.jaccard_score, sk.f1_score, sk.precision_score, sk.recall_score
    names = "iou", "dice", "precision", "recall"
    return {name: score(*pixels) for name, score in zip(names, scores, strict=True)}


def test_the_object_leads_and_its_scores_match_sklearn(run, seen, cli):
    (masks, maps), scores = seen, json.loads(cli("evaluate", run, "--json"))
    found, best, expected = scores["object"], scores["best_threshold"], object_scores(*seen)
    expected["boundary_f1"] = boundary_scores(maps < 0.5, masks, 2, 3)[2][0]
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    for key in ("iou", "dice"):
        assert found[f"{key}_interval"][0] < found[key] < found[f"{key}_interval"][1]
    exact = sk.average_precision_score(masks[masks != 255] == 0, maps[masks != 255])
    assert abs(scores["average_precision"] - exact) <= scores["average_precision_error"] < 0.01
    assert (best.pop("tuned_on"), best["iou"] > found["iou"]) == ("val", True)
    threshold = best.pop("threshold")
    assert best == pytest.approx(object_scores(masks, maps, threshold))

    text, page = cli("evaluate", run), (run / "report.html").read_text()
    assert next(line for line in text.splitlines() if "IoU" in line).startswith(
        f"=road IoU {100 * found['iou']:.1f} (95% interval"
    )
    assert f"best threshold {threshold}, tuned on val: IoU" in text
    assert page.index("=road IoU") < page.index("=road Dice") < page.index("mIoU")
    assert f"{threshold} <mark>tuned on val" in page


def test_the_best_epoch_is_the_objects_and_its_columns_agree_with_evaluate(run, cli):
    assert yaml.safe_load((run / "config.yaml").read_text())["monitor"] == "iou/=road"
    row = max(read_rows(run / "train.csv")[4::5], key=lambda row: float(row["iou/=road"]))
    scores = json.loads(cli("evaluate", run, "--json"))
    expected = {
        "iou/=road": scores["object"]["iou"],
        "boundary_f1/=road": scores["object"]["boundary_f1"],
        "average_precision": scores["average_precision"],
        "tuned_dice": scores["best_threshold"]["dice"],
    }
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected, abs=5e-3)


def test_the_same_command_goes_on_and_an_earlier_run_keeps_its_columns(tmp_path, roads, run, cli):
    assert "is finished" in cli(*train_command(roads, run, *SETTINGS))
    # Earlier releases stored `monitor: miou` without having been told it, and had no later keys.
    stored = yaml.safe_load((run / "config.yaml").read_text()) | {"monitor": "miou", "epochs": 1}
    del stored["metrics"], stored["boundary_tolerance"]
    (file := tmp_path / "old.yaml").write_text(yaml.safe_dump(stored))
    cli("train", file, "--out", old := tmp_path / "old")
    record = json.loads((old / "run.json").read_text())
    (old / "run.json").write_text(json.dumps(record | {"settings": {}}))
    cli("train", "--out", old, "--epochs=2")
    assert list(read_rows(old / "train.csv")[1])[3:] == [
        *("miou", "pixel_acc", "mean_acc", "data_time_s", "time")
    ]


def test_a_test_split_is_never_tuned_on(tmp_path, run, cli):
    scores = json.loads(cli("evaluate", run, "--split=test", "--json", "--out", tmp_path))
    assert (scores["best_threshold"], scores["average_precision"] > 0) == (None, True)
    assert "tuned" not in score_table(scores) + (tmp_path / "report.html").read_text()


def test_a_stored_threshold_is_used_and_marked(roads, run, seen):
    predictor = fx.Predictor.load(run / "predictor.safetensors")
    pairs = fx.open_dataset(roads)["val"]
    predictor.threshold = threshold = evaluate(predictor, pairs).best_threshold
    predictor.threshold_tuned_on = "val"
    evaluation = evaluate(predictor, pairs, split="test")
    scores = evaluation.as_dict()
    assert scores["object"]["iou"] == pytest.approx(object_scores(*seen, threshold)["iou"])
    assert f"threshold, {threshold}, tuned on val" in score_table(scores).splitlines()[0]
    page = render_report("", evaluation=evaluation, examples={})
    assert f"threshold, {threshold}, <mark>tuned on val" in page


def test_out_has_a_row_for_each_image_and_replaces_only_its_own(tmp_path, roads, run, seen, cli):
    out = tmp_path / "new" / "scores"
    command = "evaluate", run / "predictor.safetensors", "--data", roads, "--out", out
    cli(*command, "--split=train")
    assert "image_scores.csv" in cli(*command, "--tolerance=1")
    assert "Training" not in (out / "report.html").read_text()
    rows = read_rows(out / "image_scores.csv")
    assert [row["image"] for row in rows] == [f"scene_{n:03}" for n in range(8, 13)]
    for row, mask, chances in zip(rows, *seen, strict=True):
        expected = object_scores(mask, chances)
        expected["boundary_f1"] = boundary_scores([chances < 0.5], [mask], 2, 1)[2][0]
        assert {key: float(row[f"{key}/=road"]) for key in expected} == pytest.approx(expected)

    table = out / "image_scores.csv"
    table.write_text(table.read_text().replace("\n", ",my notes\n", 1))
    shutil.copy(run / "report.html", tmp_path)
    before = contents(tmp_path) | contents(run)
    for folder, message in [
        (out, "image_scores.csv is there already"),
        (tmp_path, "report.html is there already"),
        (run, "is a run"),
        (table / "below", "is no folder"),
    ]:
        assert message in cli("evaluate", run, "--out", folder, status=2)
    assert contents(tmp_path) | contents(run) == before


def test_a_configs_learner_has_only_the_columns_that_it_asks_for(tmp_path, roads):
    def columns(*settings):
        small = "model.backbone=test_resnet", "model.pretrained=false", f"data.path={roads}"
        learn = fx.build_learner(fx.load_config(None, [*small, *settings]), tmp_path)
        return learn.callbacks[0].metric_names[3:]

    own = "callbacks=[{target: 'fastai_ext:ImagesPerSecond'}]"
    assert columns() == ["iou/=road"]
    assert (
        columns("monitor=miou")
        == columns(own, "monitor=mean_dice")
        == columns(own, "monitor=val/f1")
        == []
    )
    assert columns("monitor=Dice_road") == columns(own, "monitor=dice/road") == ["dice/=road"]
    assert columns("metrics=[miou, iou]", "monitor=iou/=road") == ["iou/=road", "iou/background"]
    for setting in ("monitor=iou/raod", "monitor=dice", "metrics=[f2]"):
        with pytest.raises(fx.ConfigError, match="average_precision.*one of =road, background"):
            columns(setting)
