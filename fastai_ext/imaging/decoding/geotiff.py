"""Write a mask that lies on the map where its GeoTIFF does."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastai_ext.imaging.decoding.files import is_tiff
from fastai_ext.imaging.decoding.tiff import opened, orientation_of, upright

__all__ = ["Place", "encode_geotiff", "read_place"]

# Pixel scale, tie points, matrix, the three tags of the coordinate system, and a sensor's RPCs.
_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_ORIENTATION, _SHORT = 274, 3


class Place(NamedTuple):
    """A GeoTIFF's position, as tifffile's `extratags`, and the orientation of its rows."""

    tags: list[tuple]
    orientation: int


def read_place(path: Path) -> Place:
    """Return where an image lies on the map. Only a GeoTIFF's place has tags.

    Raises:
        DataError: The file can't be read.
    """
    if not is_tiff(path):
        return Place([], 1)
    with opened(path) as file:
        page = file.pages.first
        found = [page.tags[code] for code in _TAGS if code in page.tags]
        tags = [
            (tag.code, tag.dtype, tag.count, own.encode() if isinstance(own, str) else own, True)
            for tag in found
            for own in [tag.value]
        ]
        return Place(tags, orientation_of(page))


def encode_geotiff(
    mask: np.ndarray, place: Place, palette: list[tuple[int, int, int]], description: str
) -> bytes:
    """Return a GeoTIFF of upright `(H,W)` ids: with a palette, or 16-bit past 256 classes."""
    import tifffile

    colours = None
    if mask.dtype == np.uint8:
        colours = np.zeros((3, 256), np.uint16)
        colours[:, : len(palette)] = np.transpose(palette[:256]) * 257
    # The tags describe the rows as they are stored. Only the quarter turns don't undo themselves.
    stored = upright(mask, {6: 8, 8: 6}.get(place.orientation, place.orientation))
    tifffile.imwrite(
        buffer := io.BytesIO(),
        stored.astype(np.uint16) if colours is None else stored,
        colormap=colours,
        compression="zlib",
        description=description,
        metadata=None,
        extratags=[*place.tags, (_ORIENTATION, _SHORT, 1, place.orientation, True)],
    )
    return buffer.getvalue()
