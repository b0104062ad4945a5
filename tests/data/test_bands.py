"""Alpha, depth, no-data and places on the map are settled for a whole set."""

import pickle

import numpy as np
import pytest
import tifffile

import fastai_ext as fx
from fastai_ext.data.dataset import open_manifest
from fastai_ext.data.manifest import DataOptions
from fastai_ext.data.migrations import open_early_run
from fastai_ext.imaging.decoding import read_no_data
from fastai_ext.imaging.preprocessing import as_tensor
from tests.imaging.test_tiff import LABELS, PHOTO, PLACE, PLAIN, RNG

OPAQUE = np.full(LABELS.shape, 255, np.uint8)
CUT_OUT = OPAQUE * (LABELS > 0)
BRIGHT = RNG.integers(150, 400, LABELS.shape).clip(0, 255).astype(np.uint8)
GLARE = RNG.integers(200, 900, LABELS.shape).clip(0, 255).astype(np.uint8)
NO_DATA = (42113, 2, 0, "0")


def write(root, images, mask_options=PLAIN, **options):
    for kind in ("images", "masks"):
        (root / kind).mkdir(exist_ok=True)
    for number, image in enumerate(images):
        tifffile.imwrite(root / f"images/{number}.tif", image, **options)
        tifffile.imwrite(root / f"masks/{number}.tif", LABELS, **mask_options)
    (root / "classes.txt").write_text("a\nb\nc\nd")
    return root


def opened(root):
    return fx.open_dataset(root, val_share=0)


def early(root):
    dataset = open_early_run(root, DataOptions(val_share=0), classes=None, labels=None)
    return open_manifest(dataset.manifest, root)


def with_bands(*bands):
    return [PHOTO if band is None else np.dstack([PHOTO, band]) for band in bands]


@pytest.mark.parametrize(
    ("fourth", "bands"),
    [([BRIGHT, OPAQUE, GLARE], 4), ([OPAQUE, CUT_OUT, GLARE], 3), ([GLARE, None], 3)],
)
def test_the_set_says_whether_a_band_is_alpha_and_its_model_reads_alike(tmp_path, fourth, bands):
    split = opened(write(tmp_path, images := with_bands(*fourth)))["train"]
    steps = fx.Preprocessing().for_bands(bands)
    for (image, _), pair, stored in zip(split, split.pairs, images, strict=True):
        np.testing.assert_array_equal(image.permute(1, 2, 0), stored[..., :bands])
        np.testing.assert_array_equal(steps.read(pair.image), stored[..., :bands])


@pytest.mark.parametrize("fourth", [[GLARE, OPAQUE], [BRIGHT, CUT_OUT]])
def test_a_band_that_may_be_either_is_refused_with_a_remedy_that_works(tmp_path, fourth):
    with pytest.raises(fx.DataError, match=r"(?s)0\.tif: has a last band.*extrasamples=\[0\]"):
        opened(write(tmp_path, with_bands(*fourth)))
    write(tmp_path, with_bands(*fourth), photometric="rgb", extrasamples=[0])
    assert opened(tmp_path)["train"].bands == 4


@pytest.mark.parametrize("factor", [np.uint16(1), np.uint16(16), np.uint16(257), np.float32(1)])
def test_bytes_beside_deep_images_look_the_same_to_the_model(tmp_path, factor):
    dataset = opened(
        write(tmp_path, [PHOTO, PHOTO.astype(factor.dtype) * factor], photometric="rgb")
    )
    steps = fx.segmentation_bunch(dataset, bs=1, num_workers=0).preprocessing
    shallow, deep = (steps.stretch(image) for image, _ in dataset["train"])
    as_given = steps.stretch(as_tensor(PHOTO))
    for seen in (shallow, deep, as_given):
        np.testing.assert_allclose(seen.permute(1, 2, 0), PHOTO / 255, atol=0.005)


@pytest.mark.parametrize(
    "images",
    [[PHOTO, PHOTO + np.uint16(30000)], [PHOTO * np.uint16(16), PHOTO * np.float32(16)]],
)
def test_depths_that_no_scale_reconciles_are_refused(tmp_path, images):
    with pytest.raises(fx.DataError, match="on another scale"):
        opened(write(tmp_path, images, photometric="rgb"))


@pytest.mark.parametrize("kind", ["bytes", "deep", "nan", "alpha", "validity mask"])
def test_pixels_without_data_have_no_label(tmp_path, kind):
    gap = np.indices(LABELS.shape)[1] < 5
    image = PHOTO.clip(1) * ~gap[..., None]
    image[0, -1, 0] = 0  # one dark band is no gap
    image = {
        "deep": image * np.uint16(9),
        "nan": np.where(gap[..., None], np.nan, image),
        "alpha": np.dstack([image, OPAQUE * ~gap]),
    }.get(kind, image)
    tags = [*PLACE, *[NO_DATA] * (kind in ("bytes", "deep"))]
    write(tmp_path, [image], photometric="rgb", metadata=None, extratags=tags)
    path = tmp_path / "images/0.tif"
    if kind == "validity mask":
        tifffile.imwrite(path, ~gap, subfiletype=4, photometric="mask", metadata=None, append=True)
    np.testing.assert_array_equal(read_no_data(path), gap)
    for _ in ("scanned", "remembered"):
        split = opened(tmp_path)["train"]
        np.testing.assert_array_equal(split[0][1], np.where(gap, 255, LABELS))
        np.testing.assert_array_equal(split.class_pixels(), np.bincount(LABELS[~gap]))
    np.testing.assert_array_equal(early(tmp_path)["train"][0][1], LABELS)


def test_the_strips_of_one_image_keep_their_own_no_data(tmp_path):
    image = np.ones((4, 600), np.uint8)
    image[:, 470:490] = 0
    write(tmp_path, [image], extratags=[NO_DATA])
    tifffile.imwrite(tmp_path / "masks/0.tif", np.ones_like(image))
    dataset = fx.open_dataset(tmp_path)
    labels = np.hstack([dataset[name][0][1] for name in ("train", "val")])
    np.testing.assert_array_equal(labels == 255, image == 0)


def moved(code, values):
    return [tag for tag in PLACE if tag[0] != code[0]] + [(*code, len(values), values)]


MATRIX = (10, 0, 0, 5e5, 0, -10, 0, 5e6, 0, 0, 0, 0, 0, 0, 0, 1)


@pytest.mark.parametrize(
    ("tags", "finding"),
    [
        (moved((33922, 12), (0, 0, 0, 5e5 + 30, 5e6, 0)), "by 3 pixel"),
        (moved((33550, 12), (20, 20, 0)), "by 24 pixel"),
        (moved((34735, 3), (1, 1, 0, 1, 3072, 0, 1, 32632)), "is in EPSG:32632"),
        (moved((33922, 12), (2, 1, 0, 5e5 + 25, 5e6 - 15, 0)), None),
        ([(34264, 12, 16, MATRIX)], None),
        ([], None),
    ],
)
def test_a_mask_must_lie_where_its_image_does(tmp_path, tags, finding):
    write(tmp_path, [PHOTO], {"extratags": tags}, extratags=PLACE)
    if finding:
        with pytest.raises(fx.DataError, match=rf"masks.0\.tif: .*{finding}"):
            opened(tmp_path)
    assert len((early if finding else opened)(tmp_path)["train"]) == 1


def test_deep_white_at_zero_is_inverted_except_for_earlier_runs_and_exports(tmp_path):
    counts = PHOTO[..., 0] * np.uint16(257)
    write(tmp_path, [counts], photometric="miniswhite")
    np.testing.assert_allclose(opened(tmp_path)["train"][0][0][0], 1 - counts / 65535, atol=1e-6)
    np.testing.assert_allclose(early(tmp_path)["train"][0][0][0], counts / 65535, atol=1e-6)
    steps = fx.Preprocessing()
    del vars(steps)["early_tiffs"]
    pixels = pickle.loads(pickle.dumps(steps)).read(tmp_path / "images/0.tif")
    np.testing.assert_allclose(pixels[..., 0], counts / 65535, atol=1e-6)
