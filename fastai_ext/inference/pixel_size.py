"""How large a pixel is in the world: as the user says, or as a GeoTIFF does."""

import math
import re
from typing import NamedTuple, Self

import numpy as np

from fastai_ext.errors import InputError
from fastai_ext.imaging.decoding.tiff import Place

__all__ = ["PixelSize", "square_metres"]

_UNITS = ("nm", "um", "mm", "cm", "m", "km", "in", "ft")
_SCALE, _TIE_POINTS, _MATRIX, _KEYS = 33550, 33922, 34264, 34735
_MODEL_KEY, _SYSTEM_KEY, _UNIT_KEY, _GEOGRAPHIC = 1024, 3072, 3076, 2
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # in a metre, a foot and a survey foot
# A file may leave its unit to the system's EPSG code. These are UTM's zones, on four datums.
_UTM = {*range(32601, 32762), *range(25828, 25839), *range(26901, 26924), *range(28348, 28359)}
_MERCATOR, _EARTH_RADIUS = {3857, 3395}, 6378137


class PixelSize(NamedTuple):
    """The side of a square pixel, and its unit."""

    side: float
    unit: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a length such as "0.5mm", or raise an `InputError`."""
        spelt = re.sub("[\u00b5\u03bc]", "u", text.strip())  # the micro sign, and mu
        found = re.fullmatch(rf"(\d*\.?\d+(?:e-?\d\d?)?) ?({'|'.join(_UNITS)})", spelt)
        if not found or not float(found[1]):
            raise InputError(
                f"The pixel size {text!r} must be a length above 0 with its unit, such as 0.5mm. "
                f"The units are {', '.join(_UNITS)}."
            )
        return cls(float(found[1]), found[2])


def square_metres(place: Place) -> float | None:
    """Return the ground that a pixel covers, or None unless the map's unit is a known length."""
    tags = {tag[0]: np.ravel(tag[3]).tolist() for tag in place.tags}
    entries = tags.get(_KEYS, [])[4:]
    keys = dict(zip(entries[::4], entries[3::4], strict=False))
    system = keys.get(_SYSTEM_KEY)
    metres = _METRES.get(keys.get(_UNIT_KEY, 9001 if system in _UTM | _MERCATOR else 0))
    matrix, ties, scale = (tags.get(code, []) for code in (_MATRIX, _TIE_POINTS, _SCALE))
    if metres is None or keys.get(_MODEL_KEY) == _GEOGRAPHIC:
        return None
    if len(matrix) == 16:
        area, north = matrix[0] * matrix[5] - matrix[1] * matrix[4], matrix[7]
    elif len(scale) >= 2 and len(ties) >= 6:
        area, north = scale[0] * scale[1], ties[4]
    else:
        return None
    if system in _MERCATOR:  # whose metres are true only at the equator
        area *= 1 - math.tanh(north / _EARTH_RADIUS) ** 2
    return abs(area) * metres**2 if area and math.isfinite(area) else None
