import gzip
import struct
import zlib

import numpy as np
import pytest

from fastai_ext import DataError
from fastai_ext.imaging.decoding import read_image, read_mask

BANDS = np.random.default_rng(0).normal(size=(9, 12, 5)).astype(np.float32)


@pytest.mark.parametrize(
    "array", [BANDS, BANDS.transpose(2, 0, 1), np.asfortranarray(BANDS), BANDS[None].astype(">f8")]
)
def test_an_array_has_its_bands_first_or_last(tmp_path, array):
    np.save(path := tmp_path / "image.npy", array)
    np.testing.assert_array_equal(read_image(path), BANDS)


def test_an_array_is_a_mask_and_its_nan_is_unlabelled(tmp_path):
    np.save(path := tmp_path / "mask.npy", np.array([[0, 2, np.nan], [300, 1, 1]])[..., None])
    assert read_mask(path).values.tolist() == [[0, 2, -1], [300, 1, 1]]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[{}]]), "not an array of numbers"),
        (np.zeros((20, 24, 24)), "stack of slices"),
        (np.zeros((2, 8, 8, 3)), "stack of slices"),
        (np.zeros((8, 8), complex), "complex128"),
        (np.zeros(8), r"shape \(8,\)"),
    ],
)
def test_other_arrays_are_refused(tmp_path, array, message):
    np.save(path := tmp_path / "image.npy", array)
    with pytest.raises(DataError, match=message):
        read_image(path)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("IM0001", bytes(128) + b"DICM" + bytes(99), "DICOM"),
        ("dual.dcm", b"II*\0" + bytes(124) + b"DICM" + bytes(99), "DICOM"),
        ("brain.NII.gz", gzip.compress(bytes(400), mtime=0), "NIfTI"),
        ("photo.jpg", b"\0\0\0\x18ftypheic" + bytes(4) + b"mif1heic", "HEIC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"is a {kind} file"):
        read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("bits", "row", "labels"), [(4, b"\x01\x3f", [0, 1, 3, 15]), (2, b"\x1b", [0, 1, 2, 3])]
)
def test_a_grey_png_of_few_bits_holds_its_stored_values(tmp_path, bits, row, labels):
    header = struct.pack(">IIB4x", 4, 1, bits)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
    framed = [
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    ]
    (path := tmp_path / "mask.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert read_mask(path).values.tolist() == [labels]
