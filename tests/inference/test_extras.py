"""The confidence maps, polygons and areas that `predict` writes beside the masks."""

import csv
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, PngImagePlugin

import fastai_ext as fx
from fastai_ext.cli import main
from fastai_ext.data.pair import Pair
from fastai_ext.data.predicted import is_unchanged_prediction
from fastai_ext.inference.batch import predict_files
from fastai_ext.inference.drafts import encode_labelme
from fastai_ext.inference.options import PredictOptions
from fastai_ext.inference.outputs import plan_outputs
from tests.learners import contents

CLASSES = ["sky", "=road", "car"]


def predict(images, out, predictor=None, overlays=False, **options):
    predictor = predictor or fx.Predictor(torch.nn.Identity(), CLASSES)
    extras = {"overlays": overlays, "confidence": True, "polygons": True, "areas": True}
    plan = plan_outputs([images], out, 3, **extras)
    return list(predict_files(predictor, plan, PredictOptions(**options)))


def photos(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.fromarray(np.random.randint(256, size=(9, 12, 3), dtype=np.uint8)).save(folder / name)
    return folder


def save_as_labelme_does(path, change=lambda shapes: shapes):
    content = json.loads(path.read_text())
    others = {key: content.pop(key) for key in ("comment", "classes")}
    path.write_text(json.dumps(content | {"shapes": change(content["shapes"])} | others, indent=2))


def masks_in(root, **options):
    split = fx.open_dataset(root, val_share=0, **options)["train"]
    return {pair.image.stem: split[index][1].numpy() for index, pair in enumerate(split.pairs)}


def awkward_masks(n_classes):
    rows, columns = np.indices((21, 21))
    rings = np.maximum(abs(rows - 10), abs(columns - 10))
    lines = (rows == columns) | (rows == 3) | ((rows == 20) & (columns == 0))
    yield from (rings % 2, rings // 2 % 3, (abs(rows - 10) + abs(columns - 10)) % 3, 2 * lines)
    yield from ((rows + columns) % 2, 0 * rows, np.ones((1, 1), int), np.arange(3)[None])
    for share in (0.3, 0.5, 0.7, 1):
        yield np.random.randint(1, n_classes, (21, 30)) * (np.random.rand(21, 30) < share)


@pytest.mark.parametrize(
    "classes",
    [
        ["_background_", "zebra", "ant", "never drawn"],
        ["zebra", "ant", "caf\udce9"],
        ["crack", "BG", "moss"],
        [f"c{300 - index}" for index in range(300)],
    ],
)
def test_polygons_read_back_as_the_same_ids_and_classes(tmp_path, classes):
    masks = dict(enumerate(awkward_masks(3 if len(classes) == 4 else len(classes))))
    for name, mask in masks.items():
        Image.new("RGB", mask.shape[::-1]).save(image := tmp_path / f"{name}.png")
        path = image.with_suffix(".json")
        path.write_bytes(encode_labelme(mask, classes, image, path))
    assert fx.open_dataset(tmp_path, val_share=0).classes == classes
    found = masks_in(tmp_path)
    for name, mask in masks.items():
        assert (found[str(name)] == mask).mean() >= 0.95


def test_classes_of_one_name_keep_their_ids(tmp_path):
    image, mask = photos(tmp_path, "a.png") / "a.png", np.arange(108).reshape(9, 12) // 27
    path = tmp_path / "a.json"
    path.write_bytes(encode_labelme(mask, ["door", "door ", "", "__ignore__"], image, path))
    np.testing.assert_array_equal(masks_in(tmp_path)["a"], mask)


def test_labelme_and_training_find_the_images_from_a_linked_folder(tmp_path):
    images = photos(tmp_path / "photos" / "day", "a.jpg").parent
    photos(images / "night", "a.jpg")
    (tmp_path / "far/away").mkdir(parents=True)
    (out := tmp_path / "out").symlink_to(tmp_path / "far/away")
    assert predict(images, out) == []
    split = fx.open_dataset(out, val_share=0)["train"]
    for index, name in enumerate(("day", "night")):
        content = json.loads((out / name / "a.json").read_text())
        assert (out / name / content["imagePath"]).samefile(images / name / "a.jpg")
        assert split.pairs[index].image == images / name / "a.jpg"
        drawn = Image.new("L", (content["imageWidth"], content["imageHeight"]), 255)
        for shape in content["shapes"]:  # as LabelMe draws them
            points = list(map(tuple, shape["points"]))
            ImageDraw.Draw(drawn).polygon(points, CLASSES.index(shape["label"]))
        assert np.equal(drawn, Image.open(out / name / "a.png")).mean() >= 0.95
        np.testing.assert_array_equal(drawn, split[index][1])


@pytest.mark.parametrize("out", ["images", "labels", "review"])
def test_corrections_are_trained_on_and_never_overwritten(tmp_path, out):
    images, out = photos(tmp_path / "images", "a.jpg", "b.jpg"), tmp_path / out
    predict(images, out, overlays=True)
    predicted = {name: np.array(Image.open(out / f"{name}.png")) for name in "ab"}
    half = {"label": "car", "points": [[0, 0], [11, 0], [11, 3], [0, 3]], "shape_type": "polygon"}
    save_as_labelme_does(out / "a.json", lambda shapes: [half])
    found = masks_in(tmp_path)
    assert found["a"][:, 0].tolist() == [2] * 4 + [255] * 5  # this model has no background
    assert (found["b"] == predicted["b"]).mean() >= 0.95
    before = contents(out)
    with pytest.raises(fx.InputError, match=r"a\.json is there already, and was edited"):
        predict(images, out)
    assert contents(out) == before


def test_a_correction_during_the_prediction_is_kept(tmp_path):
    images = photos(tmp_path, "a.jpg")
    predict(images, tmp_path)
    plan = plan_outputs([images], tmp_path, 3, polygons=True)
    save_as_labelme_does(tmp_path / "a.json")
    [fault] = predict_files(fx.Predictor(torch.nn.Identity(), CLASSES), plan)
    assert "a.json, which was edited" in fault.finding


def test_uncorrected_predictions_join_the_users_own_annotations_only_on_request(tmp_path):
    photos(tmp_path / "own", "a.jpg")
    shapes = [{"label": "car", "points": [[0, 0], [5, 0], [0, 5]]}]
    (tmp_path / "own/a.json").write_text(json.dumps({"imagePath": "a.jpg", "shapes": shapes}))
    predict(photos(tmp_path / "new", "b.jpg", "c.jpg"), tmp_path / "review")
    save_as_labelme_does(tmp_path / "review/b.json")
    with pytest.warns(UserWarning, match=r"1 uncorrected prediction.*c\.json"):
        assert masks_in(tmp_path, skip_unpaired=True).keys() == {"a", "b"}
    assert masks_in(tmp_path, masks="*.json").keys() == {"a", "b", "c"}


@pytest.mark.filterwarnings("error")
def test_only_the_masks_are_pseudo_labels_and_no_output_is_an_image(tmp_path):
    images = photos(tmp_path / "images", "a.jpg", "b.jpg")
    predictor = fx.Predictor(torch.nn.Identity(), ["rle", "class", "car"])  # as Kaggle's headings
    for out in (images, tmp_path / "masks"):
        predict(images, out, predictor, overlays=True)
    assert [*plan_outputs([tmp_path], tmp_path / "out", 3).images] == [
        (images / f"{n}.jpg",) for n in "ab"
    ]
    found = masks_in(tmp_path, classes=predictor.classes)
    np.testing.assert_array_equal(found["b"], Image.open(tmp_path / "masks/b.png"))
    assert fx.open_dataset(images, val_share=0).layout == "LabelMe"


@pytest.mark.parametrize("options", [{}, {"flip": True, "window": 4}])
def test_confidence_is_the_probability_of_the_chosen_class(tmp_path, options):
    model = torch.nn.Conv2d(3, 2, 1)
    predictor = fx.Predictor(model, ["road", "crack"], threshold=0.3)
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    predict(photos(tmp_path / "in", "a.png"), tmp_path, predictor, **options)
    passes = len(calls)
    road, crack = predictor.probabilities(tmp_path / "in/a.png", **options)
    assert len(calls) == 2 * passes
    np.testing.assert_array_equal(Image.open(tmp_path / "a.png"), crack >= 0.3)
    expected = 255 * np.where(crack >= 0.3, crack, road)
    assert expected.min() < 127
    np.testing.assert_allclose(Image.open(tmp_path / "a.confidence.png"), expected, atol=0.501)


def test_the_command_counts_areas_past_a_bad_image_and_clears_its_leftovers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "=in", "a.png", os.fsdecode(b"caf\xe9.png"))
    (tmp_path / "=in/b.png").write_text("no image")
    model = fx.UPerNet(3, backbone="test_resnet", width=8, pretrained=False)
    fx.Predictor(model, CLASSES).save("model.safetensors")
    (out := tmp_path / "out").mkdir()
    for name in ("a.json", "a.confidence.png", "areas.csv"):
        (out / f".{name}.1.partial").touch()
    command = "predict model.safetensors =in --out out --confidence --polygons --areas"
    assert [main(command.split()) for _ in range(2)] == [1, 1]
    header, first, second = csv.reader((out / "areas.csv").read_text().splitlines())
    assert header == ["image", "width", "height", "sky", "'=road", "car"]
    counts = np.bincount(np.ravel(Image.open(out / "a.png")), minlength=3)
    assert first == ["'=in/a.png", "12", "9", *map(str, counts)]
    assert second[0] == r"'=in/caf\xe9.png"
    assert not list(out.glob(".*.partial"))


@pytest.mark.parametrize("name", ["a.json", "a.confidence.png", "areas.csv"])
def test_the_users_file_stands_in_the_way_only_of_its_own_option(tmp_path, name):
    images, out = photos(tmp_path / "in", "a.jpg"), photos(tmp_path / "out")
    (out / name).write_text("mine")
    with pytest.raises(fx.InputError, match=f"{name} is there already, and isn't"):
        predict(images, out)
    assert os.listdir(out) == [name]
    plan = plan_outputs([images], out, 3)
    assert not list(predict_files(fx.Predictor(torch.nn.Identity(), CLASSES), plan))


def test_an_edited_table_is_kept(tmp_path):
    predict(photos(tmp_path, "a.jpg"), tmp_path)
    with (tmp_path / "areas.csv").open("a") as file:
        file.write("total\n")
    with pytest.raises(fx.InputError, match=r"areas\.csv is there already, and was edited"):
        predict(tmp_path, tmp_path)


def test_files_of_another_image_of_the_same_name_are_kept(tmp_path):
    monday, tuesday = (photos(tmp_path / day, "a.png") for day in ("monday", "tuesday"))
    predict(monday, out := tmp_path / "out", overlays=True)
    predictor, before = fx.Predictor(torch.nn.Identity(), CLASSES), contents(out)
    for name in ("a.png", "a.json", "a.overlay.jpg", "a.confidence.png"):
        [fault] = predict_files(predictor, plan_outputs([tuesday], out, 3))
        assert name in fault.finding
        assert contents(out) == before
        (out / name).unlink()
        before = contents(out)
    assert predict(tuesday, out) == []
    assert [row[0] for row in areas_in(out)] == ["image", str(tuesday / "a.png")]


def areas_in(folder):
    return [*csv.reader((folder / "areas.csv").read_text().splitlines())]


def test_a_newer_model_replaces_the_files_of_the_same_pixels_and_keeps_other_rows(tmp_path):
    first, second = photos(tmp_path / "first", "a.png"), photos(tmp_path / "second", "b.png")
    for images in (first, second):
        predict(images, out := tmp_path / "out")
    kept, moved = areas_in(out)[2], shutil.move(first, tmp_path / "moved")
    newer = torch.nn.Conv2d(3, 3, 1)
    newer.bias.data = torch.tensor([0.0, 0, 100])
    assert predict(moved, out, fx.Predictor(newer, CLASSES)) == []
    assert areas_in(out)[1:] == [kept, [str(moved / "a.png"), "12", "9", "0", "0", "108"]]

    before, renamed = contents(out), fx.Predictor(newer, "xyz")
    with pytest.raises(fx.InputError, match="a model of other classes"):
        predict(moved, out, renamed)
    assert contents(out) == before
    assert predict(shutil.copytree(second, moved, dirs_exist_ok=True), out, renamed) == []
    assert [row[-1] for row in areas_in(out)] == ["z", "108", "108"]


def test_predictions_into_one_folder_at_once_lose_nothing(tmp_path):
    names, out = [f"{number}.png" for number in range(6)], tmp_path / "out"
    folders = [photos(tmp_path / own, *names, f"{own}.png") for own in "abc"]
    with ThreadPoolExecutor(3) as pool:
        refused = [
            fault.file for faults in pool.map(predict, folders, [out] * 3) for fault in faults
        ]
    predicted = {str(path) for folder in folders for path in folder.iterdir()} - set(refused)
    assert sorted(map(os.path.basename, predicted)) == [*names, "a.png", "b.png", "c.png"]
    assert {row[0] for row in areas_in(out)[1:]} == predicted
    for path in predicted:
        expected = fx.Predictor(torch.nn.Identity(), CLASSES).predict(path)
        np.testing.assert_array_equal(Image.open(out / os.path.basename(path)), expected)


def test_a_prediction_is_unchanged_until_its_labels_are(tmp_path):
    predict(photos(tmp_path / "in", "a.jpg"), tmp_path)
    image, mask, draft = tmp_path / "in/a.jpg", tmp_path / "a.png", tmp_path / "a.json"
    painted, outlined = Pair("a", image, mask), Pair("a", image, None, annotation=draft)
    assert is_unchanged_prediction(painted)
    assert is_unchanged_prediction(outlined)

    def as_floats(shapes):
        return [it | {"points": np.float64(it["points"]).tolist(), "mask": None} for it in shapes]

    save_as_labelme_does(draft, as_floats)
    assert is_unchanged_prediction(outlined)
    save_as_labelme_does(draft, lambda shapes: shapes[1:])
    assert not is_unchanged_prediction(outlined)

    picture = Image.open(mask)
    ours, first_release = picture.info["Comment"], "predicted by fastai_ext"
    for comment, change, expected in [
        (ours, 0, 1),
        (ours, 1, 0),
        (first_release, 0, 1),
        ("", 0, 0),
    ]:
        (text := PngImagePlugin.PngInfo()).add_text("Comment", comment)
        picture.putpixel((0, 0), picture.getpixel((0, 0)) + change)
        picture.save(mask, pnginfo=text, compress_level=0)
        assert is_unchanged_prediction(painted) == expected
