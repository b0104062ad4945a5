"""The masks of images that have a place on the map, or pixels with no data."""

import csv
import io
import json
import struct

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageDraw

import fastai_ext as fx
from fastai_ext.inference.batch import predict_files
from fastai_ext.inference.outputs import plan_outputs

PLACE = [(33550, "d", 3, (2.0, 2.0, 0.0), True), (33922, "d", 6, (0, 0, 0, 500.0, 900.0, 0), True)]
PIXELS = np.random.default_rng(0).integers(1, 256, (9, 12, 3), np.uint8)


def predict(image, classes="abc", **options):
    model = torch.nn.Conv2d(3, len(classes), 1)
    model.bias.data[1] = 100
    plan = plan_outputs([image], image.parent / "out", 3, **options)
    return list(predict_files(fx.Predictor(model, classes), plan))


def tags_of(path):
    with tifffile.TiffFile(path) as file:
        return {tag.code: tag.value for tag in file.pages.first.tags}


@pytest.mark.parametrize(("count", "value"), [(3, 255), (256, 65535)])
def test_no_data_is_marked_and_is_in_no_area_polygon_or_confidence(tmp_path, count, value):
    pixels, out = PIXELS.copy(), tmp_path / "out"
    pixels[:, :4] = pixels[3:6, 7:10] = 0
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[*PLACE, (42113, "s", 0, "0", True)])
    classes, has_data = [f"c{label}" for label in range(count)], pixels.any(2)
    for _ in range(2):
        extras = dict.fromkeys(["overlays", "confidence", "polygons", "areas"], True)
        assert predict(tmp_path / "a.tif", classes, **extras) == []
    for mask in (Image.open(out / "a.png"), tifffile.imread(out / "a.tif")):
        np.testing.assert_array_equal(mask, np.where(has_data, 1, value))
    assert Image.open(out / "a.png").info["transparency"] == value
    assert tags_of(out / "a.tif")[42113] == str(value)
    np.testing.assert_array_equal(Image.open(out / "a.confidence.png"), 255 * has_data)
    [row] = csv.DictReader((out / "areas.csv").read_text().splitlines())
    assert sum(int(row[name]) for name in classes) == int(row["c1"]) == 9 * 8 - 9
    drawn, shapes = Image.new("1", (12, 9)), json.loads((out / "a.json").read_text())["shapes"]
    assert [shape["label"] for shape in shapes] == ["c1"]
    for shape in shapes:
        ImageDraw.Draw(drawn).polygon(list(map(tuple, shape["points"])), shape["label"] == "c1")
    np.testing.assert_array_equal(drawn, has_data)


def jpeg_2000(path, box):
    Image.fromarray(PIXELS).save(path)
    start = (content := path.read_bytes()).index(b"jp2c") - 4
    path.write_bytes(content[:start] + struct.pack(">I", len(box) + 4) + box + content[start:])
    return path


def test_a_jpeg_2000_keeps_its_place(tmp_path):
    tifffile.imwrite(place := io.BytesIO(), np.zeros((1, 1), np.uint8), extratags=PLACE)
    box = b"uuid" + bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03") + place.getvalue()
    assert predict(jpeg_2000(tmp_path / "a.jp2", box)) == []
    tags = tags_of(tmp_path / "out/a.tif")
    assert [tags[code] for code, *_ in PLACE] == [tag[3] for tag in PLACE]


@pytest.mark.parametrize("names", ["a.jpg a.jgw", "a.PNG a.PGW", "a.tif a.tifw", "a.bmp a.wld"])
def test_a_world_file_places_the_mask(tmp_path, names):
    image, world = (tmp_path / name for name in names.split())
    Image.fromarray(PIXELS).save(image)
    world.write_text("2\n0.5\n1\n-3\n501.5\n898.75\n")  # the centre of the first pixel
    (tmp_path / "a.prj").write_text('GEOGCS["x"]\n')
    assert predict(image) == []
    tags = tags_of(tmp_path / "out/a.tif")
    assert np.ravel(tags[34264])[:8].tolist() == [2, 1, 0, 500, 0.5, -3, 0, 900]
    assert tags[34737] == 'ESRI PE String = GEOGCS["x"]|'

    world.write_text("2\n0\n")
    [fault] = predict(image)
    assert (fault.file, "six numbers" in fault.finding) == (str(world), True)


def test_a_place_that_cannot_be_kept_is_named(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "b.png")
    (tmp_path / "b.png.aux.xml").write_text("<PAMDataset><SRS>x</SRS></PAMDataset>")
    for image in (jpeg_2000(tmp_path / "a.jp2", b"asoc\0\0\0\x10lbl gml.data"), tmp_path / "b.png"):
        with pytest.warns(UserWarning, match=f"won't get their position.*{image.name}"):
            assert predict(image) == []
