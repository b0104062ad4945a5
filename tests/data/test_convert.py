import os

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.cli import main
from fastai_ext.data import convert
from fastai_ext.data.predicted import is_unchanged_prediction
from fastai_ext.inference.batch import predict_files
from fastai_ext.inference.outputs import plan_outputs
from tests.data.discover.test_own_layouts import nnunet
from tests.data.formats.test_readers import PUBLIC, write
from tests.learners import contents


def everything(dataset):
    """Return what must survive: classes, and by split and name the pixels and labels."""
    pairs = {
        (split, pair.name): (
            image.tolist(),
            torch.where(mask == dataset.ignore_index, -1, mask.long()).tolist(),
        )
        for split in dataset
        for pair, (image, mask) in zip(dataset[split].pairs, dataset[split], strict=True)
    }
    return dataset.classes, dataset.palette, pairs


def assert_reads_back(source, out, **options):
    dataset = fx.open_dataset(source, val_share=0, **options)
    convert.write_dataset(dataset, out)
    assert everything(fx.open_dataset(out, val_share=0)) == everything(dataset)


COLOURS = Image.fromarray(np.array([[(9, 0, 0), (0, 0, 0), (7, 7, 7)]], np.uint8))
SETS = {name: files for name, (files, _) in PUBLIC.items()} | {
    "channels": nnunet({"background": 0, "a": [1, 2], "ignore": 3}, channels=3),
    "colours": {
        "images/a.b.png": None,
        "masks/a.b.png": COLOURS,
        "class_dict.csv": "name,r,g,b\nred,9,0,0\nVoid,0,0,0\ngrey,7,7,7",
    },
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SETS)
def test_a_set_reads_back(tmp_path, name):
    assert_reads_back(write(tmp_path / "in", SETS[name]), tmp_path / "out")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [
        ["one"],
        ["paper", "ink"],
        ["1 euro", "2 euros", "3 euros"],
        ["void", "ignore", "__ignore__"],
        ["a, b", 'c "d"', " e;f\n"],
        ["Classes", "# x", "name", "7", "", "é", "e\u0301", "7"],
        [f"thing {label}" for label in range(300)],
    ],
)
def test_names_and_ignored_pixels_survive(tmp_path, names):
    last = len(names) - 1 if len(names) > 2 else 0
    mask = Image.fromarray(np.array([[0, last, 999]], np.uint16))
    write(tmp_path / "in", {"images/a.png": None, "masks/a.png": mask})
    assert_reads_back(tmp_path / "in", tmp_path / "out", classes=names, ignore_index=999)


@pytest.fixture
def source(tmp_path):
    files = {f"photos/{number}.jpg": None for number in range(5)}
    files |= {f"drawn/{number}.png": [1, 2, 3] for number in range(5)}
    return write(tmp_path / "in", files | {"classes.txt": "a\nb\nc"})


def test_the_command_takes_options_and_writes_plain_files(source, tmp_path):
    out, before = tmp_path / "out", contents(source)
    assert main(["convert", str(source), "--out", str(out), "data.first_label=1"]) == 0
    assert everything(fx.open_dataset(out)) == everything(fx.open_dataset(source, first_label=1))
    assert sorted(os.listdir(out)) == ["classes.txt", "images", "masks"]
    assert (out / "classes.txt").read_text() == "a\nb\nc\n"
    for image in out.glob("images/*/*"):
        assert image.read_bytes() == (source / "photos" / image.name).read_bytes()
    with Image.open(next(out.glob("masks/val/*"))) as mask:
        assert (mask.mode, np.array(mask).tolist()) == ("P", [[0, 1, 2]])
    assert contents(source) == before


@pytest.mark.parametrize("out", ["in", "in/new", "link/new", "taken", "taken/classes.txt"])
def test_nothing_of_the_users_is_touched(source, tmp_path, out, capsys):
    (write(tmp_path, {"taken/classes.txt": "mine"}) / "link").symlink_to(source / "drawn")
    before = contents(tmp_path)
    assert main(["convert", str(source), "first_label=1", "--out", str(tmp_path / out)]) == 2
    assert "Choose another" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_list_cannot_lead_out_of_the_folder(source, tmp_path):
    line = "../in/photos/0.jpg ../in/drawn/{}.png\n"
    listed = write(tmp_path / "lists", {"pairs.txt": line.format(0) + line.format(1)})
    options = {"classes": list("abcd"), "val_share": 0}
    convert.write_dataset(fx.open_dataset(listed, **options), tmp_path / "out")
    names = [pair.name for pair in fx.open_dataset(tmp_path / "out", **options)["train"].pairs]
    assert sorted(names) == ["in/photos/0", "in/photos/0-2"]


def test_a_killed_conversion_is_no_set_and_can_be_repeated(source, tmp_path, monkeypatch):
    def killed(*args):
        raise KeyboardInterrupt

    dataset, out = fx.open_dataset(source, first_label=1), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(convert, "_write_classes", killed)
        patch.setattr(convert.shutil, "rmtree", lambda path: None)  # a kill tidies nothing
        with pytest.raises(KeyboardInterrupt):
            convert.write_dataset(dataset, out)
    for folder in (out, *out.iterdir()):
        with pytest.raises(fx.DataError, match="holds no images"):
            fx.open_dataset(folder)
    convert.write_dataset(dataset, out)
    assert everything(fx.open_dataset(out)) == everything(dataset)


def test_a_second_conversion_is_refused_and_spoils_nothing(source, tmp_path, monkeypatch):
    dataset, out = fx.open_dataset(source, first_label=1), tmp_path / "out"
    write_classes = convert._write_classes

    def interrupted(*args):
        with pytest.raises(fx.InputError, match="Another process is writing"):
            convert.write_dataset(dataset, out)
        write_classes(*args)

    monkeypatch.setattr(convert, "_write_classes", interrupted)
    convert.write_dataset(dataset, out)
    assert everything(fx.open_dataset(out)) == everything(dataset)


@pytest.mark.parametrize("count", [3, 300])
def test_predictions_stay_predictions_and_world_files_come_along(tmp_path, count):
    files = {"images/a.png": None, "images/b.png": None, "masks/b.png": [0, 1, 2]}
    source = write(tmp_path / "in", files | {"images/b.pgw": "1 0 0 -1 5 5", "images/b.prj": "x"})
    classes = [f"c{label}" for label in range(count)]
    plan = plan_outputs([source / "images/a.png"], source / "masks", 3)
    assert not list(predict_files(fx.Predictor(torch.nn.Conv2d(3, count, 1), classes), plan))
    convert.write_dataset(fx.open_dataset(source, classes=classes, val_share=0), tmp_path / "out")
    pairs = fx.open_dataset(tmp_path / "out", val_share=0)["train"].pairs
    assert {pair.name: is_unchanged_prediction(pair) for pair in pairs} == {"a": True, "b": False}
    assert sorted(os.listdir(tmp_path / "out/images/train")) == ["a.png", "b.pgw", "b.png", "b.prj"]


def test_the_parts_of_a_map_keep_their_no_data(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 256, (40, 600, 3), np.uint8)
    pixels[:10] = 0
    source = write(tmp_path / "in", {"masks/a.png": Image.fromarray(pixels[..., 0] % 3)})
    (source / "images").mkdir()
    tags = [(33922, "d", 6, (0, 0, 0, 5, 9, 0), True), (42113, "s", 0, "0", True)]
    tifffile.imwrite(source / "images/a.tif", pixels, extratags=tags)
    with pytest.warns(UserWarning, match="no place on the map"):
        convert.write_dataset(fx.open_dataset(source, classes=list("abc")), tmp_path / "out")
    for split in ("train", "val"):
        [mask] = map(np.array, map(Image.open, (tmp_path / "out/masks" / split).iterdir()))
        assert (mask == 255).mean(1).tolist() == [1] * 10 + [0] * 30
