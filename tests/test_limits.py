import re
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.base import limits
from fastai_ext.imaging.decoding import read_image

PREDICTOR = fx.Predictor(torch.nn.Identity(), ["r", "g", "b"])
PIXELS = np.zeros((4, 4, 3), np.uint8)


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    stated = {int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", page)}
    values = {name: getattr(limits, name) for name in limits.__all__}
    values["LABEL_VALUES"] = limits.LABEL_VALUES[-1]
    assert [name for name, value in values.items() if value not in stated] == []


@pytest.mark.parametrize(
    "work",
    [
        lambda: PREDICTOR.predict(PIXELS, size=16_385),
        lambda: PREDICTOR.predict(PIXELS, window=16_385),
        lambda: PREDICTOR.predict(PIXELS, scales=[1, 17]),
        lambda: PREDICTOR.predict(PIXELS, size=1000, scales=[9]),
        lambda: fx.Augmentation(crop=(8, 16_385)),
        lambda: fx.Augmentation(scale=(1, 17)),
        lambda: fx.Preprocessing(size=16_385),
    ],
)
def test_sizes_and_scales_past_their_limit_are_refused(work):
    with pytest.raises(fx.InputError, match=r"limit|up to"):
        work()


@pytest.mark.parametrize(
    "options",
    [
        {"classes": [f"c{number}" for number in range(32_768)]},
        {"classes": ["a", "b" * 1001]},
        {"label_map": {1: 10**12}},
        {"ignore_index": 2**31},
    ],
)
def test_classes_and_labels_past_their_limit_are_refused(tmp_path, options):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
        Image.new("L", (4, 4), 1).save(tmp_path / kind / "a.png")
    with pytest.raises(fx.InputError, match=r"over the limit|32 bits"):
        fx.open_dataset(tmp_path, **options)


@pytest.mark.parametrize(("line", "count"), [("a\n", 40_000), ("a", 2**24 + 1)])
def test_a_huge_class_file_is_refused_before_it_is_parsed(tmp_path, scenes, line, count):
    (tmp_path / "big.txt").write_text(line * count)
    with pytest.raises(fx.DataError, match=r"big\.txt: (has more lines|is over the limit)"):
        fx.open_dataset(scenes, classes=tmp_path / "big.txt")


def test_too_many_bands_are_refused(tmp_path):
    bands = np.zeros((2, 2, 4097), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(fx.DataError, match="4,097 bands"):
        read_image(tmp_path / "a.tif")


def test_a_thin_validation_image_is_named_before_training():
    pairs = [
        (torch.zeros(3, *shape, dtype=torch.uint8), torch.zeros(shape, dtype=torch.long))
        for shape in ((8, 8), (1, 1200))
    ]
    dataset = fx.SegmentationData({"train": pairs, "val": pairs}, ["a"])
    with pytest.raises(fx.DataError, match="image 1: is 1200x1, and would be enlarged"):
        fx.segmentation_bunch(dataset, bs=1, size=512)
