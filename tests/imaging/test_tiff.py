import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from fastai_ext import DataError
from fastai_ext.imaging.decoding import pack, read_image, read_mask
from fastai_ext.imaging.decoding.tiff import encode_geotiff, read_place

RNG = np.random.default_rng(0)
BANDS = RNG.integers(0, 4096, (20, 24, 5)).astype(np.uint16)
PHOTO = RNG.integers(0, 256, (20, 24, 3), np.uint8)
LABELS = RNG.integers(0, 4, (20, 24), np.uint8)
FIRST = BANDS.transpose(2, 0, 1)
PLACE = [(33550, 12, 3, (10.0, 10.0, 0.0)), (33922, 12, 6, (0.0, 0.0, 0.0, 5e5, 5e6, 0.0))]
PLACE += [(34735, 3, 8, (1, 1, 0, 1, 3072, 0, 1, 32631)), (34737, 2, 0, "WGS 84|")]
PLAIN = {"photometric": "minisblack", "metadata": None}


@pytest.fixture
def saved(tmp_path):
    def save(array, **options):
        tifffile.imwrite(tmp_path / "file.tif", array, **options)
        return tmp_path / "file.tif"

    return save


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (BANDS, {}),
        (BANDS, PLAIN | {"planarconfig": "contig", "compression": "lzw", "predictor": True}),
        (BANDS, PLAIN | {"planarconfig": "contig", "byteorder": ">", "bigtiff": True}),
        (BANDS, {"photometric": "rgb", "planarconfig": "contig", "extratags": PLACE}),
        (FIRST, PLAIN | {"planarconfig": "separate", "compression": "zstd", "tile": (16, 16)}),
        (FIRST, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (FIRST, {"ome": True, "metadata": {"axes": "CYX"}}),
        (FIRST, {"metadata": {"axes": "CYX"}}),
        (BANDS.astype(np.int32), {}),
    ],
)
def test_every_band_arrives_in_order(saved, array, options):
    np.testing.assert_allclose(read_image(saved(array, **options)), BANDS / 65535, rtol=1e-6)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in ("RGBA", "L", "LA", "P", "1", "CMYK")),
        *(("RGB", {"compression": name}) for name in ("tiff_lzw", "packbits", "jpeg")),
        *(("RGB", {"tiffinfo": {274: turn}}) for turn in range(1, 9)),
    ],
)
def test_a_tiff_of_bytes_is_what_pillow_shows(tmp_path, mode, options):
    image = Image.fromarray(np.dstack([PHOTO, PHOTO[::-1, :, 0]])).convert(mode)
    image.save(path := tmp_path / "misnamed.png", "TIFF", **options)
    with path.open("rb") as file:
        expected = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    np.testing.assert_array_equal(read_image(path), expected)


def test_an_uncompressed_file_that_pillow_converts_is_turned_upright(saved):
    inks = np.dstack([255 - PHOTO, 0 * LABELS])
    path = saved(inks, photometric="separated", metadata=None, extratags=[(274, 3, 1, 6)])
    np.testing.assert_array_equal(read_image(path), np.rot90(PHOTO, -1))


def test_a_fourth_band_that_its_writer_called_alpha_is_kept_unless_it_looks_it(saved):
    infrared = np.dstack([PHOTO, PHOTO[::-1, :, 0]])
    np.testing.assert_array_equal(read_image(saved(infrared)), infrared)
    cut_out = np.dstack([PHOTO, (LABELS == 0) * np.uint8(255)])
    np.testing.assert_array_equal(read_image(saved(cut_out)), PHOTO)


def test_overviews_and_validity_masks_are_passed_over(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "cloud.tif") as file:
        file.write(PHOTO, metadata=None)
        file.write(LABELS > 0, subfiletype=4, photometric="mask", metadata=None)
        file.write(PHOTO[::2, ::2], subfiletype=1, metadata=None)
    np.testing.assert_array_equal(read_image(path), PHOTO)


@pytest.mark.parametrize(
    ("dtype", "filler"), [(np.int16, "-9999"), (np.float32, "-3.4028234663852886e+38")]
)
def test_no_data_becomes_nan(saved, dtype, filler):
    heights = np.where(LABELS == 0, float(filler), -5).astype(dtype)
    image = read_image(saved(heights, extratags=[(42113, 2, 0, filler)]))
    np.testing.assert_array_equal(np.isnan(image[..., 2]), LABELS == 0)
    assert np.nanmax(image) == np.float32(-5 / 65535 if dtype is np.int16 else -5)


@pytest.mark.parametrize("options", [{}, PLAIN, {"imagej": True, "metadata": {"axes": "ZYX"}}])
@pytest.mark.parametrize("read", [read_image, read_mask])
def test_a_stack_is_refused_as_one(saved, options, read):
    with pytest.raises(DataError, match="file.tif: is a stack of 5 slices or pages"):
        read(saved(FIRST, **options))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *((dtype, {}) for dtype in (np.int8, np.int64, np.uint64, np.float16, np.float64)),
        (np.uint8, {"photometric": "miniswhite"}),
        (np.uint8, {"bitspersample": 4}),
        (np.uint8, {"extratags": [(42113, 2, 0, "0")]}),
    ],
)
def test_the_stored_value_is_the_label(saved, dtype, options):
    try:
        path = saved(LABELS.astype(dtype), **options)
    except NotImplementedError:
        pytest.skip("this imagecodecs can't write packed bits")
    np.testing.assert_array_equal(read_mask(path).values, LABELS)


def test_a_geotiff_masks_alpha_is_no_label(saved):
    samples = np.dstack([LABELS, np.full_like(LABELS, 255)])
    path = saved(samples, extrasamples=[2], extratags=PLACE, **PLAIN)
    np.testing.assert_array_equal(read_mask(path).values, LABELS)


def test_true_is_the_object(saved):
    mask = read_mask(saved(LABELS == 1))
    assert mask.bilevel
    np.testing.assert_array_equal(mask.values, (LABELS == 1) * 255)


def test_a_palette_mask_has_its_indices_and_colours(tmp_path):
    image = Image.fromarray(LABELS)
    image.putpalette(PHOTO[0, :4].tobytes())
    image.save(path := tmp_path / "mask.tif")
    mask = read_mask(path)
    np.testing.assert_array_equal(mask.values, LABELS)
    np.testing.assert_array_equal(mask.palette[:4], pack(PHOTO[0, :4]))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (LABELS.astype(np.int64) << 32, "beyond 32 bits"),
        (np.eye(4, dtype=np.uint8)[LABELS], "one for each class"),
        (np.eye(3, dtype=np.uint8)[LABELS % 3], "one for each class"),
        (np.eye(5, dtype=np.uint8)[LABELS] * 255, "one for each class"),
    ],
)
def test_what_holds_no_ids_is_refused(saved, array, message):
    with pytest.raises(DataError, match=message):
        read_mask(saved(array))


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_file_cut_short_is_refused(saved, compression):
    content = (path := saved(PHOTO, compression=compression)).read_bytes()
    for length in range(0, len(content), 37):
        path.write_bytes(content[:length])
        with pytest.raises(DataError):
            read_image(path)


@pytest.mark.parametrize("turn", range(1, 9))
def test_a_mask_lies_where_its_geotiff_does(saved, tmp_path, turn):
    source = saved(LABELS, extratags=[*PLACE, (274, 3, 1, turn)])
    content = encode_geotiff(read_mask(source).values, read_place(source), [(1, 2, 3)] * 4, "")
    (tmp_path / "mask.tif").write_bytes(content)
    with tifffile.TiffFile(tmp_path / "mask.tif") as file:
        np.testing.assert_array_equal(file.asarray(), LABELS)
        assert [file.pages[0].tags[code].value for code, *_ in PLACE] == [tag[3] for tag in PLACE]
