"""Compare where two GeoTIFFs lie on the map."""

from pathlib import Path
from typing import Any

import numpy as np

from fastai_ext.imaging.decoding.tiff import read_place

__all__ = ["displacement"]

_SCALE, _TIE_POINTS, _MATRIX, _KEYS = 33550, 33922, 34264, 34735
_PROJECTED, _GEOGRAPHIC, _USER_DEFINED = 3072, 2048, 32767
_TOLERANCE = 0.75  # pixels. Tools disagree by a half on whether a pixel is a point or an area


def _tags(path: Path) -> dict[int, Any]:
    return {tag[0]: tag[3] for tag in read_place(path).tags}


def _to_map(tags: dict[int, Any]) -> np.ndarray | None:
    """Return the 3x3 matrix from a column and a row to the map, if the tags give a real one."""
    matrix, ties, scale = (np.ravel(tags.get(code, ())) for code in (_MATRIX, _TIE_POINTS, _SCALE))
    if len(matrix) == 16:
        to_map = matrix.reshape(4, 4)[np.ix_([0, 1, 3], [0, 1, 3])]
    elif len(ties) == 6 and len(scale) >= 2:
        (column, row, _, x, y, _), wide, high = ties, scale[0], scale[1]
        to_map = np.array([[wide, 0, x - column * wide], [0, -high, y + row * high], [0, 0, 1]])
    else:
        return None
    is_placeholder = np.array_equal(np.abs(to_map), np.eye(3))  # what GDAL gives a plain image
    is_real = np.isfinite(to_map).all() and np.linalg.det(to_map) and not is_placeholder
    return to_map if is_real else None


def _epsg_code(tags: dict[int, Any]) -> int | None:
    entries = np.ravel(tags.get(_KEYS, ())).tolist()[4:]
    keys = dict(zip(entries[::4], entries[3::4], strict=False))
    code = keys.get(_PROJECTED, keys.get(_GEOGRAPHIC))
    return code if code and code != _USER_DEFINED else None


def displacement(image: Path, mask: Path, shape: tuple[int, int]) -> str | None:
    """Say how a mask lies elsewhere than its image of the same shape, if both have a place."""
    image_tags = _tags(image)
    if (of_image := _to_map(image_tags)) is None:
        return None
    mask_tags = _tags(mask)
    if (of_mask := _to_map(mask_tags)) is None:
        return None
    codes = _epsg_code(mask_tags), _epsg_code(image_tags)
    if all(codes) and codes[0] != codes[1]:
        return f"is in EPSG:{codes[0]}, but its image is in EPSG:{codes[1]}"
    height, width = shape
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    distance = np.abs(np.linalg.solve(of_image, of_mask @ corners) - corners).max()
    if distance <= _TOLERANCE:
        return None
    return f"lies elsewhere on the map than its image, by {distance:,.0f} pixel(s)"
