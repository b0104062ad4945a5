"""Find an image's place on the map: in a GeoTIFF, a JPEG 2000 file or a world file beside it."""

import math
import os
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import ExifTags, JpegImagePlugin

from fastai_ext.errors import DataError
from fastai_ext.imaging.decoding.pixels import first_bytes, refusal
from fastai_ext.imaging.decoding.tiff import Place, read_place

__all__ = ["companions", "find_place", "has_unread_place"]

_JP2_START, _JPEG_START = b"\0\0\0\x0cjP  ", b"\xff\xd8"
_GEOJP2 = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")  # the id of a box with a GeoTIFF
_BOX_SAMPLE = 2**16  # bytes; a place takes far fewer
_MATRIX, _KEYS, _KEY_TEXT = 34264, 34735, 34737
_TEXT, _SHORT, _DOUBLE = 2, 3, 12
_MODEL_KEY, _CITATION_KEY, _USER_DEFINED = 1024, 3073, 32767


def find_place(image: Path) -> Place:
    """Return where an image lies on the map, as a GeoTIFF's tags. Most images have none.

    Raises:
        DataError: The image or its world file can't be read.
    """
    if (place := read_place(image)).tags:
        return place
    for box in _jp2_boxes(image):
        if box.startswith(b"uuid" + _GEOJP2):
            return _embedded_place(image, box[4 + len(_GEOJP2) :])
    if (world := _world_file(image)) is None:
        return place
    tags = [_matrix(world), *_coordinate_system(_beside(image, ".prj"))]
    return Place(tags, _jpeg_orientation(image) or place.orientation)


def has_unread_place(image: Path, place: Place) -> bool:
    """Return whether `place` lacks what GML, GDAL's .aux.xml or MapInfo's .tab say of an image."""
    if any(tag[0] == _KEYS for tag in place.tags):
        return False
    aux = _beside(image, f"{image.suffix}.aux.xml")
    text = aux.read_bytes() if aux else b""
    return (
        any(word in text for word in (b"<GeoTransform", b"<SRS", b"<GCPList"))
        or _beside(image, ".tab") is not None
        or any(b"gml.data" in box[:32] for box in _jp2_boxes(image))
    )


def companions(image: Path) -> list[Path]:
    """Return the files beside an image that may tell its place."""
    others = (_beside(image, ending) for ending in (".prj", ".tab", f"{image.suffix}.aux.xml"))
    return [path for path in (_world_file(image), *others) if path]


def _beside(image: Path, *endings: str) -> Path | None:
    stem = os.path.splitext(image)[0]
    names = (stem + own for ending in endings for own in (ending, ending.lower(), ending.upper()))
    return next((Path(name) for name in dict.fromkeys(names) if os.path.isfile(name)), None)


def _world_file(image: Path) -> Path | None:
    """For a.jpg, that is a.jgw, a.jpgw or a.wld."""
    return _beside(image, f"{image.suffix[:2]}{image.suffix[-1:]}w", f"{image.suffix}w", ".wld")


def _matrix(world: Path) -> tuple:
    try:
        a, d, b, e, x, y = map(float, world.read_text("utf-8-sig").replace(",", ".").split()[:6])
        if not math.isfinite(a + b + d + e + x + y):
            raise ValueError("not all are finite")
    except (OSError, ValueError) as error:
        finding = f"is no world file of six numbers ({error})."
        raise refusal(world, finding, "Correct it, or remove it.") from error
    # A world file places the first pixel's centre, and a GeoTIFF its corner.
    rows = (a, b, 0, x - (a + b) / 2), (d, e, 0, y - (d + e) / 2), (0, 0, 0, 0), (0, 0, 0, 1)
    return _MATRIX, _DOUBLE, 16, sum(rows, ()), True


def _coordinate_system(prj: Path | None) -> list[tuple]:
    """Quote a .prj file's text, as ArcGIS and GDAL do for a system that has no code."""
    if prj is None:
        return []
    text = b"ESRI PE String = " + prj.read_bytes().removeprefix(b"\xef\xbb\xbf").strip() + b"|"
    keys = 1, 1, 0, 2, _MODEL_KEY, 0, 1, _USER_DEFINED, _CITATION_KEY, _KEY_TEXT, len(text), 0
    return [(_KEYS, _SHORT, len(keys), keys, True), (_KEY_TEXT, _TEXT, 0, text, True)]


def _jpeg_orientation(image: Path) -> int | None:
    """A world file describes the rows as they are stored."""
    if first_bytes(image, 2) != _JPEG_START:
        return None
    try:
        with JpegImagePlugin.JpegImageFile(image) as photo:  # `Image.open` limits the size
            return photo.getexif().get(ExifTags.Base.Orientation)
    except (OSError, SyntaxError) as error:
        raise refusal(image, f"can't be decoded ({error})") from error


def _jp2_boxes(image: Path) -> Iterator[bytes]:
    """Yield the type and the first bytes of each of a JPEG 2000 file's outer boxes."""
    if first_bytes(image, len(_JP2_START)) != _JP2_START:
        return
    with image.open("rb") as file:
        start, end = 0, os.path.getsize(image)
        while start + 16 <= end:
            file.seek(start)
            length, kind = struct.unpack(">I4s", file.read(8))
            if length == 1:  # it needs 64 bits
                [length] = struct.unpack(">Q", file.read(8))
            if length < 8:  # the last box, which is the picture, need not say its length
                return
            start += length
            yield kind + file.read(max(min(start - file.tell(), _BOX_SAMPLE), 0))


def _embedded_place(image: Path, geotiff: bytes) -> Place:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, image.name)).write_bytes(geotiff)
        try:
            return Place(read_place(path).tags, 1)
        except DataError as error:
            raise refusal(image, "has a damaged place on the map.", "Save it again.") from error
