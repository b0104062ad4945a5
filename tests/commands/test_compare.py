import json
import shutil
import statistics

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import fastai_ext as fx
from fastai_ext.config.plan import Plan
from fastai_ext.data.synthetic import write_scenes
from fastai_ext.runs.comparison import differing_keys, find_sets
from tests.commands.running import succeed

GROUP = "[0-9]$"
SMALL = [
    *("model.backbone=test_resnet", "model.pretrained=false", "model.width=8", "device=cpu"),
    *("--epochs=2", "data.batch_size=2", f"data.group={GROUP}"),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two folds of the configs a and b, on data of two classes. Don't change them."""
    root = tmp_path_factory.mktemp("folds")
    data = write_scenes(root / "data", train=9, val=5, height=32, width=32)
    for path in data.glob("masks/*/*.png"):
        Image.fromarray(np.uint8(np.array(Image.open(path)) == 0)).save(path)
    (data / "classes.txt").write_text("background\nsky\n")
    for name, fold in np.ndindex(2, 2):
        more = f"data.fold={fold + 1}/2", f"optimizer.lr={(0.01, 0.0001)[name]}"
        succeed(["train", "--data", data, "--out", root / f"{'ab'[name]}{fold + 1}", *SMALL, *more])
    return root


def object_iou(root, name):
    val = fx.open_dataset(root / "data", fold=f"{name[1]}/2", group=GROUP)["val"]
    predictor = fx.Predictor.load(root / name / "predictor.safetensors")
    truth, found = zip(*((mask, predictor.predict(image)) for image, mask in val), strict=True)
    return jaccard_score(np.ravel(truth), np.ravel(found))


def test_each_fold_is_scored_on_its_own_pairs_and_configs_are_paired(runs, cli, monkeypatch):
    monkeypatch.chdir(runs)
    names = ["a1", "b2", "a2", "b1"]
    found, iou = json.loads(cli("compare", *names, "--json")), {}
    for name, row in zip(names, found["runs"], strict=True):
        iou[name] = object_iou(runs, name)
        assert row["per_class"][1]["iou"] == pytest.approx(iou[name])
        assert row["baseline"] == f"a{name[1]}"
    assert found["runs"][0]["images"] + found["runs"][2]["images"] == 14
    assert [own["runs"] for own in found["sets"]] == [["a1", "a2"], ["b2", "b1"]]
    first, second = (own["per_class"][1] for own in found["sets"])
    assert first["iou_std"] == pytest.approx(statistics.stdev([iou["a1"], iou["a2"]]))
    assert second["gain"] == pytest.approx((iou["b1"] - iou["a1"] + iou["b2"] - iou["a2"]) / 2)
    assert list(found["differences"]) == ["data.fold", "optimizer.lr"]

    lines = [" ".join(line.split()) for line in cli("compare", *names).splitlines()]
    assert f"#1 a1, a2 {50 * (iou['a1'] + iou['a2']):.1f} {100 * first['iou_std']:.1f}" in lines
    assert "optimizer.lr 0.01 0.0001" in lines
    assert any(line.startswith("run fold images groups sky IoU gain") for line in lines)
    assert any(line.endswith("paired over 2 folds") for line in lines)


def test_a_fold_is_never_scored_on_what_it_trained_on(runs, tmp_path, cli):
    own = json.loads(cli("compare", runs / "a1", runs / "b2", "--json"))["runs"]
    assert (own[1]["gain"], own[1]["gain_interval"], own[1]["baseline"]) == (None, None, None)
    # A copy of the data without its splits is other data, and is scored whole.
    for path in runs.glob("data/*/*/*.png"):
        (tmp_path / path.parts[-3]).mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / path.parts[-3])
    copied = json.loads(cli("compare", runs / "a1", runs / "b2", "--data", tmp_path, "--json"))
    assert [row["miou"] for row in copied["runs"]] == [row["miou"] for row in own]
    refusal = cli("compare", runs / "a1", runs / "b1", "--set", "fold=2/2", status=2)
    assert "trained on all of these" in refusal


def test_a_name_that_looks_like_a_number_stays_text(runs, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in (("1e-3", "b1"), ("0.10", "a1")):
        shutil.copytree(runs / source, name)
    gain = object_iou(runs, "a1") - object_iou(runs, "b1")
    lines = [line.split() for line in cli("compare", "1e-3", "0.10").splitlines()]
    first, second = (
        next(line for line in lines if line[:1] == [name]) for name in ("1e-3", "0.10")
    )
    assert (len(first), second[2]) == (3, f"{100 * gain:+.1f}")


def test_an_exported_file_is_scored_on_the_first_runs_fold(runs, cli):
    found = json.loads(cli("compare", runs / "a2", runs / "a2/predictor.safetensors", "--json"))
    assert found["runs"][1]["gain_interval"] == [0, 0]
    assert (len(found["sets"]), found["differences"]) == (2, {})


def test_evaluate_and_the_report_draw_groups(runs, cli):
    val = fx.open_dataset(runs / "data", fold="1/2", group=GROUP)["val"]
    groups = len({pair.name[-1] for pair in val.pairs})
    assert f"over {groups} groups of {len(val)} val images" in cli("evaluate", runs / "a1")
    assert f"over {groups} groups" in (runs / "a1/report.html").read_text()


def test_sets_overlook_the_device_and_what_a_fold_took_from_its_pairs():
    def run(*settings, given=()):
        return Plan(fx.load_config(None, settings), dict(given), {})

    folds = [run(f"data.fold={k}/3", f"model.bn_momentum=0.0{k}") for k in (1, 2)]
    chosen = run("data.fold=3/3", "model.bn_momentum=0.5", given={"model.bn_momentum": 0.5})
    seed = run("data.fold=1/3", "model.bn_momentum=0.01", "seed=1", "device=cpu")
    assert find_sets([folds[0], None, chosen, folds[1], seed, folds[0]]) == [
        [0, 3, 4],
        [1],
        [2],
        [5],
    ]
    assert differing_keys([*folds, seed]) == ["data.fold", "device", "seed"]
