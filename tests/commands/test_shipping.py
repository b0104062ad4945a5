"""`audit` and `export` on a run that has learnt its data, whose masks count from 1."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import tifffile
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.fitting import pixel_type_of
from fastai_ext.runs.model import read_embedded_labels
from tests.commands.running import succeed
from tests.learners import contents, read_rows

ERASED, SHIFTED = "<b>3", "=7"


def write_spots(root, ground=1, spot=2):
    rng = np.random.default_rng(0)
    for index in range(16):
        name, (top, left) = {3: ERASED, 7: SHIFTED}.get(index, str(index)), rng.integers(4, 16, 2)
        inside = np.zeros((40, 48), bool)
        inside[top : top + 16, left : left + 16] = True
        image = (rng.integers(60, size=(40, 48, 3)) + 150 * inside[..., None]).astype(np.uint8)
        inside = np.roll(inside, 8 * (name == SHIFTED), 1) & (name != ERASED)
        for kind, pixels in (("images", image), ("masks", np.where(inside, spot, ground))):
            (folder := root / kind / ("train" if index < 12 else "val")).mkdir(0o777, True, True)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{name}.png")
    return root


def train(data, out, *settings):
    small = ["model.backbone=test_resnet", "model.pretrained=false", "model.width=8"]
    succeed(["train", "--data", data, "--out", out, *small, *settings])
    return out


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    return write_spots(tmp_path_factory.mktemp("shipping") / "spots")


@pytest.fixture(scope="module")
def run(spots):
    """A finished run. Don't change it."""
    labels = "data.first_label=1", "data.classes=[ground, <i>spot]"
    return train(
        spots, spots.parent / "run", *labels, "epochs=25", "data.min_batches=0", "validate_every=25"
    )


def test_the_audit_ranks_the_spoilt_masks_first(cli, run, spots, tmp_path):
    printed = cli("audit", run, "--out", tmp_path, "--top", 2)
    rows = read_rows(tmp_path / "audit.csv")
    assert len(rows) == 12
    assert {row["image"] for row in rows[:2]} == {ERASED, f"'{SHIFTED}"}
    [erased] = (row for row in rows if row["image"] == ERASED)
    assert (erased["label"], erased["predicted"]) == ("ground", "<i>spot")
    predictor = fx.Predictor.load(run / "predictor.safetensors")
    ground, spot = predictor.probabilities(spots / "images" / "train" / f"{ERASED}.png")
    assert float(erased["area"]) == pytest.approx((spot - ground >= 0.5).mean())
    assert erased["mask"] == str(spots / "masks" / "train" / f"{ERASED}.png")
    assert "ground -> <i>spot" in printed
    page = (tmp_path / "audit.html").read_text()
    assert page.count('src="data:image') == page.count("src=") == 8
    assert ("&lt;b&gt;3" in page, ERASED in page, "<i>spot" in page) == (True, False, False)


def test_the_audit_replaces_only_its_own_files(cli, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    for _ in range(2):
        found = json.loads(cli("audit", copy, "--split", "val", "--json"))
    assert (found["split"], len(found["pairs"])) == ("val", 4)
    (table := copy / "audit.csv").write_text(table.read_text().replace("mask\n", "mask,notes\n"))
    before = contents(copy)
    assert "audit.csv is there already" in cli("audit", copy, status=2)
    assert "--top must be" in cli("audit", copy, "--out", tmp_path / "a", "--top=0", status=2)
    assert contents(copy) == before


def scores(cli, *arguments):
    return json.loads(cli("evaluate", *arguments, "--json"))


@pytest.mark.slow
def test_an_onnx_file_scores_as_its_run_does_at_the_tuned_threshold(cli, run, spots, tmp_path):
    best = scores(cli, run)["best_threshold"]
    file = tmp_path / "a.onnx"
    assert "tuned on val" in cli("export", run, file, "--threshold=tuned")
    shipped = scores(cli, file, "--data", spots)
    assert (shipped["threshold"], shipped["threshold_tuned_on"]) == (best["threshold"], "val")
    assert shipped["object"]["iou"] == pytest.approx(best["iou"], abs=2e-3)
    cli("predict", file, photo := spots / "images/val/12.png", "--out", tmp_path / "masks")
    [labels] = onnxruntime.InferenceSession(file).run(
        ["labels"], {"image": [np.array(Image.open(photo))]}
    )
    np.testing.assert_array_equal(Image.open(tmp_path / "masks/12.png"), labels[0])


@pytest.fixture(scope="module")
def parts(spots):
    """Other images than the run's, of which every second is sound."""
    root, rng = spots.parent / "parts", np.random.default_rng(1)
    for index in range(8):
        inside = np.zeros((40, 48), bool)
        inside[3 * index : 3 * index + 14, 30:44] = index % 2
        image = rng.integers(60, size=(40, 48, 3)) + 150 * inside[..., None]
        for kind, pixels in (("images", image), ("masks", 1 + inside)):
            (root / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(root / kind / f"{'abcdefgh'[index]}.png")
    return root


@pytest.mark.parametrize(
    "target", ["a.safetensors", pytest.param("a.onnx --int8", marks=pytest.mark.slow)]
)
@pytest.mark.filterwarnings("ignore:There are too few faulty")
def test_a_file_gives_the_verdicts_that_its_rule_was_chosen_for(cli, run, parts, tmp_path, target):
    name, *flags = target.split()
    export = "export", run, (file := tmp_path / name), *flags, "--max-miss-rate=0.05"
    assert "is sound. Add some" in cli(*export, status=2)
    assert not file.exists()
    assert "0 of 4 faulty images" in cli(*export, "--data", parts)
    found = scores(cli, file, "--data", parts)
    rates = found["verdicts"]
    assert (rates["miss_rate"], rates["false_reject_rate"], rates["chosen_on"]) == (0, 0, 8)
    assert "would take 59 unrelated" in found["caveats"][-1]
    assert (found["objects"]["found"], found["objects"]["missed"]) == (4, 0)

    cli("predict", file, parts / "images", "--out", tmp_path / "out", "--objects")
    rows = read_rows(tmp_path / "out/verdicts.csv")
    assert [row["verdict"] for row in rows] == ["accept", "reject"] * 4
    if flags:
        images = np.stack([Image.open(row["image"]) for row in rows])
        [rejects] = onnxruntime.InferenceSession(file).run(["reject"], {"image": images})
        assert rejects.tolist() == [False, True] * 4


def test_objects_go_by_the_files_least_area_unless_another_is_given(cli, run, parts, tmp_path):
    predictor = fx.Predictor.load(run / "predictor.safetensors")
    predictor.min_area = 2000
    command = "predict", predictor.save(tmp_path / "a"), parts / "images/b.png", "--out", tmp_path
    assert "under 2,000 pixels aren't listed" in cli(*command, "--objects")
    assert not read_rows(tmp_path / "objects.csv")
    cli(*command, "--objects", "--min-area=50", "--pixel-size=2um")
    [row] = read_rows(tmp_path / "objects.csv")
    assert float(row["area_um2"]) == 4 * int(row["pixels"])
    assert "Add --objects" in cli(*command, "--min-area=50", status=2)


def test_no_rule_is_chosen_on_what_one_of_several_models_was_trained_on(cli, run, spots, tmp_path):
    other = fx.Predictor.load(run / "predictor.safetensors")
    other.card = replace(other.card, trained_on=other.card.chosen_on)
    export = "export", run, other.save(tmp_path / "other.safetensors"), tmp_path / "a.safetensors"
    assert "No image is left to choose" in cli(*export, "--threshold=tuned", status=2)
    cli(*export)
    assert "trained on all of these" in cli("evaluate", export[-1], "--data", spots, status=2)


def test_a_threshold_that_is_given_is_not_called_tuned(cli, run, spots, tmp_path):
    cli("export", run, file := tmp_path / "a.safetensors", "--threshold=0.9")
    predictor, photo = fx.Predictor.load(file), spots / "images/val/12.png"
    assert (predictor.threshold, predictor.threshold_tuned_on) == (0.9, None)
    np.testing.assert_array_equal(
        predictor.predict(photo), predictor.probabilities(photo)[1] >= 0.9
    )
    assert "must be a probability" in cli("export", run, file, "--threshold=90", status=2)
    assert "no data to tune on" in cli("export", file, file, "--threshold=tuned", status=2)
    assert "--dtype is for an ONNX" in cli("export", run, file, "--dtype=uint8", status=2)


def test_a_file_keeps_the_ids_of_a_class_file_that_is_gone(cli, tmp_path):
    data = write_spots(tmp_path / "data", ground=90, spot=30)
    (table := tmp_path / "table.csv").write_text("id,name\n90,ground\n30,spot\n")
    run = train(data, tmp_path / "run", f"data.classes={table}", "epochs=1")
    cli("export", run, file := tmp_path / "a.safetensors")
    expected = scores(cli, run)["per_class"]
    table.unlink()
    assert scores(cli, file, "--data", data)["per_class"] == expected
    with safetensors.safe_open(file, "pt") as stored:
        assert str(tmp_path) not in stored.metadata()["fastai_ext"]
    # Annotation files number their classes themselves.
    cli("predict", file, data / "images/val", "--out", drawn := tmp_path / "drawn", "--polygons")
    assert "nobody has changed" in cli("evaluate", file, "--data", drawn, status=2)
    for path in drawn.glob("*.json"):  # a correction that draws the same
        content = json.loads(path.read_text())
        path.write_text(json.dumps(content | {"shapes": content["shapes"] * 2}))
    assert scores(cli, file, "--data", drawn)["pixel_acc"] == 1


@pytest.mark.parametrize(
    "carried",
    [
        {"settings": {"data.custom": {"target": "os:getcwd"}}},
        {"settings": {"data.first_label": "x"}},
        {"settings": []},
        {"settings": {}, "labels": {"classes": 1}},
        {"labels": None},
    ],
)
def test_label_options_name_no_code_and_are_checked(carried):
    with pytest.raises(fx.CheckpointError, match=r"label options in a\.onnx are damaged"):
        read_embedded_labels(carried, (), "a.onnx")


@pytest.mark.parametrize(
    ("suffix", "dtype", "expected"),
    [
        *((".tif", dtype, dtype) for dtype in ("uint16", "int16", "float32")),
        (".tif", "uint8", None),
        (".tif", "int32", None),
        (".npy", "float64", "float32"),
        (".png", "uint16", "uint16"),
    ],
)
def test_a_run_knows_how_its_images_are_stored(tmp_path, suffix, dtype, expected):
    save = {".tif": tifffile.imwrite, ".npy": np.save}.get(suffix, save_with_pillow)
    pixels = np.arange(64).reshape(8, 8)
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
    save(tmp_path / "images" / f"a{suffix}", pixels.astype(dtype))
    save_with_pillow(tmp_path / "masks" / "a.png", (pixels % 2).astype(np.uint8))
    split = fx.open_dataset(tmp_path, classes=["a", "b"], val_share=0)["train"]
    assert pixel_type_of(split) == expected


def save_with_pillow(path, pixels):
    Image.fromarray(pixels).save(path)
