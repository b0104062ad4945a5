"""Regions against scipy's, and the tables of objects and verdicts that `predict` writes."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy import ndimage

import fastai_ext as fx
from fastai_ext.imaging import regions as regions_module
from fastai_ext.imaging.card import VerdictRule
from fastai_ext.imaging.regions import find_regions
from fastai_ext.inference.batch import predict_files
from fastai_ext.inference.options import PredictOptions
from fastai_ext.inference.outputs import plan_outputs
from fastai_ext.inference.pixel_size import PixelSize
from tests.learners import read_rows

CLASSES = ["background", "=dent", "spot"]
PLAIN = fx.Preprocessing(mean=(0.5,) * 3, std=(0.1,) * 3)


def colour_predictor(classes=CLASSES, **options):
    """Each band is the logit of a class."""
    return fx.Predictor(torch.nn.Identity(), classes, preprocessing=PLAIN, **options)


def picture(labels):
    return 255 * np.eye(3, dtype=np.uint8)[labels]


def write(images, out, predictor=None, window=None, **options):
    plan = plan_outputs([images], out, 3, objects=True, **options)
    faults = predict_files(predictor or colour_predictor(), plan, PredictOptions(window=window))
    assert not list(faults)
    return read_rows(out / "objects.csv")


@pytest.mark.parametrize("shape", [(23, 31), (1, 9), (9, 1), (12, 2)])
def test_regions_are_scipys(shape, monkeypatch):
    monkeypatch.setattr(regions_module, "_PIXELS_AT_ONCE", 70)
    mask, values = np.random.choice([0, 1, 2, 255], shape), np.random.rand(*shape)
    expected = []
    for label in (1, 2):
        ids, _ = ndimage.label(mask == label, np.ones((3, 3)))
        for index, (rows, columns) in enumerate(ndimage.find_objects(ids), 1):
            box = columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start
            centre = ndimage.center_of_mass(own := ids == index)[::-1]
            expected.append((label, own.sum(), *box, *centre, values[own].mean()))
    found = find_regions(mask, np.array([False, True, True]))
    rows = zip(
        found.labels,
        found.pixels,
        *found.boxes(),
        *found.centres(),
        found.means(values),
        strict=True,
    )
    np.testing.assert_allclose(sorted(rows), sorted(expected))


def test_objects_are_whole_across_windows_and_have_their_area(tmp_path):
    labels = np.zeros((40, 50), int)
    labels[4:6, 5:45], labels[30, 30], labels[20, 8], labels[21, 9] = 1, 1, 2, 2
    Image.fromarray(picture(labels)).save(image := tmp_path / "a.png")
    size = PixelSize.parse("0.5mm")
    bar, pair = write(image, tmp_path / "out", window=16, min_area=2, pixel_size=size)
    assert list(bar.values())[:9] == [
        str(image),
        "'=dent",
        "80",
        "5",
        "4",
        "40",
        "2",
        "24.5",
        "4.5",
    ]
    assert (pair["class"], pair["pixels"], pair["area_mm2"]) == ("spot", "2", "0.5")


def test_a_predictor_lists_objects_from_its_own_least_area():
    image, predictor = np.random.randint(256, size=(9, 12, 3), dtype=np.uint8), colour_predictor()
    every, highest = predictor.objects(image), predictor.probabilities(image).max(0)
    total = sum(row["pixels"] * row["confidence"] for row in every)
    assert total == pytest.approx(highest[image.argmax(2) > 0].sum(), rel=1e-3)
    predictor.min_area = 3
    assert predictor.objects(image) == [row for row in every if row["pixels"] >= 3] != every
    assert predictor.objects(image, min_area=0) == every


@pytest.mark.parametrize(
    ("keys", "north", "area"),
    [
        ({1024: 1, 3072: 32633}, 5e6, 6),
        ({1024: 1, 3072: 2263, 3076: 9002}, 0, 6 * 0.3048**2),
        ({1024: 1, 3072: 3857}, 8399737.89, 6 / 4),  # at 60 degrees north
        ({1024: 2, 2048: 4326}, 50, None),
    ],
)
def test_a_map_in_lengths_gives_square_metres(tmp_path, keys, north, area, recwarn):
    directory = [1, 1, 0, len(keys), *(n for key, it in keys.items() for n in (key, 0, 1, it))]
    tags = {33550: ("d", (2, 3, 0)), 33922: ("d", (0, 0, 0, 9, north, 0)), 34735: ("H", directory)}
    extra = [(code, kind, len(values), values) for code, (kind, values) in tags.items()]
    tifffile.imwrite(tmp_path / "a.tif", picture(np.eye(8, dtype=int)), extratags=extra)
    [row] = write(tmp_path / "a.tif", tmp_path / "out")
    if area:
        assert float(row["area_m2"]) == pytest.approx(8 * area)
    else:
        assert "area_m2" not in row
        assert "get no area" in str(recwarn.pop().message)


@pytest.mark.parametrize("text", ["0.5", "0mm", "-1mm", "2 furlongs"])
def test_a_pixel_size_is_a_length(text):
    with pytest.raises(fx.InputError, match="such as 0.5mm"):
        PixelSize.parse(text)


def test_verdicts_and_objects_of_earlier_images_are_kept(tmp_path):
    predictor = colour_predictor()
    predictor.card = replace(predictor.card, verdict=VerdictRule(0.5, 0.05))
    for name, label in (("faulty", 2), ("sound", 0)):
        Image.fromarray(picture(label * np.eye(8, dtype=int))).save(tmp_path / f"{name}.png")
        rows = write(tmp_path / f"{name}.png", tmp_path / "out", predictor, verdicts=True)
    assert [row["image"] for row in rows] == [str(tmp_path / "faulty.png")]
    faulty, sound = read_rows(tmp_path / "out/verdicts.csv")
    assert (faulty["verdict"], sound["verdict"]) == ("reject", "accept")
    assert float(sound["score"]) == pytest.approx(2 / (2 + np.exp(10)), rel=1e-2)
