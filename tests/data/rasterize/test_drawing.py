"""Run lengths round-trip, and shapes have the pixels that their tools' libraries give them."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco

from fastai_ext.data.rasterize.drawing import draw, floats, integers
from tests.data.annotated import alternating, brush, starts_and_lengths

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools' own


def drawn(kind, data, size):
    return draw([(1, kind, data, 0)], size, np.uint8, by_area=True)


def random_masks():
    rng = np.random.default_rng(0)
    for _ in range(40):
        coarse = rng.random(rng.integers(1, 9, 2)) < rng.choice([0, 0.1, 0.5, 0.9, 1])
        yield coarse.repeat(rng.integers(1, 6), 0).repeat(rng.integers(1, 6), 1)


def coco_text(mask):
    return coco.encode(np.asfortranarray(mask, np.uint8))["counts"]


ENCODERS = {
    "COCO's list": ("coco runs", lambda m: (m.shape, integers(alternating(m.ravel("F"))), False)),
    "COCO's text": ("coco runs", lambda m: (m.shape, coco_text(m), True)),
    "CVAT": ("window runs", lambda m: (0, 0, *m.shape, integers(alternating(m.ravel())))),
    "Label Studio": ("brush", lambda m: bytes(brush(m * 255))),
    "Kaggle": ("column runs", lambda m: integers(starts_and_lengths(m.ravel("F")).split())),
    "Kaggle by rows": ("row runs", lambda m: integers(starts_and_lengths(m.ravel()).split())),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_random_masks_survive_run_lengths(name):
    kind, encode = ENCODERS[name]
    for mask in random_masks():
        np.testing.assert_array_equal(drawn(kind, encode(mask), mask.shape), mask)


def random_polygons():
    """They cross themselves and the image's borders, and some lie outside it."""
    rng = np.random.default_rng(1)
    for _ in range(150):
        yield (rng.uniform(-20, 70, 2) + rng.uniform(-25, 25, (rng.integers(3, 9), 2))).round(1)


def test_polygons_are_those_of_pycocotools():
    for points in random_polygons():
        parts = [points.ravel().tolist(), (points[::-1] + 7).ravel().tolist()]
        expected = coco.decode(coco.frPyObjects(parts, 40, 50)).any(2)
        found = drawn("polygons", tuple(map(floats, parts)), (40, 50))
        np.testing.assert_array_equal(found, expected)


def test_yolo_polygons_are_those_of_opencv():
    for points in random_polygons():
        fractions = (points / (50, 40)).astype(np.float32)
        whole = (fractions * np.float32([50, 40])).astype(np.int32)
        expected = cv2.fillPoly(np.zeros((40, 50), np.uint8), [whole], 1)
        np.testing.assert_array_equal(drawn("yolo polygon", floats(fractions), (40, 50)), expected)


@pytest.mark.parametrize("method", ["polygon", "rectangle", "ellipse"])
def test_labelme_shapes_are_those_of_pillow(method):
    for own in random_polygons():
        points = own if method == "polygon" else np.array([own.min(0), own.max(0)])
        expected = Image.new("L", (50, 40))
        getattr(ImageDraw.Draw(expected), method)(points.ravel().tolist(), outline=1, fill=1)
        found = drawn("pillow", (method.replace("rectangle", "box"), floats(points)), (40, 50))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("polygons", (floats([0, 0, 1e9, 5, 3, 3]),)),
        ("polygons", (floats([0, 0, np.nan, 5, 3, 3]),)),
        ("polygons", (floats([0, 0, 900, 900] * 3000),)),
        ("coco runs", ((4, 5), integers([5, 2**32 + 15]), False)),
        ("coco runs", ((4, 5), integers([25, -5]), False)),
        ("coco runs", ((4, 5), b"5o", True)),
        ("coco runs", ((4, 5), b"55", True)),
        ("coco runs", ((5, 4), integers([5, 15]), False)),
        ("window runs", (0, 0, 10**6, 10**6, integers([0, 10**12]))),
        ("brush", b"\xff" * 20),
        ("column runs", integers([0, 3])),
        ("column runs", integers([5, 3, 2, 1])),
        ("column runs", integers([19, 3])),
    ],
)
def test_what_cannot_fit_the_image_is_refused(kind, data):
    with pytest.raises(ValueError, match="run|point|outline|mask"):
        drawn(kind, data, (4, 5))
