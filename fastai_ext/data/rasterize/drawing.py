"""Draw shapes, each with the library and the rounding of the tool that made it.

Damaged run lengths raise `ValueError` before any pixel is made.
"""

import io
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw

from fastai_ext.base.limits import LONGEST_OUTLINE
from fastai_ext.data.pair import Piece

__all__ = [
    "Size",
    "box_corners",
    "draw",
    "ellipse_corners",
    "floats",
    "hidden",
    "integers",
    "may_cover",
    "pieces",
]

Size = tuple[int, int]  # height and width


class _Patch(NamedTuple):
    """A shape's pixels, in a window that lies within the image."""

    top: int
    left: int
    pixels: np.ndarray


_NOTHING = _Patch(0, 0, np.zeros((0, 0), bool))


def floats(numbers: Any) -> bytes:
    """Pack x and y in turn, from a flat list or a list of points."""
    values = np.array(numbers, np.float64)
    if values.size % 2 or values.shape[1:] not in ((), (2,)):
        raise ValueError("a shape's numbers aren't pairs of x and y")
    return values.tobytes()


def integers(numbers: Any) -> bytes:
    """Pack run lengths, which may be given as text."""
    return np.array(numbers, np.int64).tobytes()


def _turned(offsets: np.ndarray, x: float, y: float, degrees: float) -> np.ndarray:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return offsets @ np.array([[cos, sin], [-sin, cos]]) + (x, y)


def box_corners(
    left: float, top: float, right: float, bottom: float, degrees: float = 0
) -> np.ndarray:
    """Return the corners of a box that is turned clockwise about its centre."""
    offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (right - left, bottom - top) / 2
    return _turned(offsets, (left + right) / 2, (top + bottom) / 2, degrees)


def ellipse_corners(x: float, y: float, rx: float, ry: float, degrees: float) -> np.ndarray:
    """Return a polygon that follows an ellipse which is turned clockwise about its centre."""
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    return _turned(np.column_stack([rx * np.cos(angles), ry * np.sin(angles)]), x, y, degrees)


def _check_runs(runs: np.ndarray, area: int) -> None:
    """Raise unless the runs cover exactly `area` pixels."""
    if not len(runs) or runs.min() < 0 or runs.max() > area or runs.sum() != area:
        raise ValueError(f"the run lengths don't add up to {area} pixels")


def _alternate(runs: np.ndarray) -> np.ndarray:
    """Return the flat booleans of runs that are off and on in turn."""
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def _coco_runs(text: bytes) -> np.ndarray:
    """Return the runs in COCO's string, which pycocotools would read without any check."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] >= 32:
        raise ValueError("the run lengths aren't in COCO's code")
    # A number has five bits a letter, lowest first. A sixth bit says that it goes on.
    lasts = np.flatnonzero(codes < 32)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    letters = lasts - firsts + 1
    if letters.max() > 6:
        raise ValueError("a run is too long")
    places = np.arange(len(codes)) - np.repeat(firsts, letters)
    runs = np.add.reduceat((codes & 31) << 5 * places, firsts)
    runs -= (codes[lasts] >> 4) << 5 * letters  # the highest bit is the sign
    # From the fourth on, a number is the difference from the last run but one.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def _kaggle_runs(numbers: np.ndarray, area: int) -> np.ndarray:
    """Turn pairs of a start, counted from 1, and a length into runs that are off and on."""
    starts, lengths = numbers.reshape(-1, 2).T
    edges = np.column_stack([starts - 1, starts - 1 + lengths]).ravel()
    runs = np.diff(edges, prepend=0, append=area)
    if runs.min() < 0 or runs.max() > area:
        raise ValueError(f"the runs must be in order, apart, and within the pixels 1 to {area}")
    return runs


def _brush_alpha(packed: bytes, area: int) -> np.ndarray:
    """Return the flat alpha channel of Label Studio's brush, a stream of bits over RGBA values."""
    bits, place = (np.unpackbits(np.frombuffer(packed, np.uint8)) + 48).tobytes(), 0

    def take(width: int) -> int:
        nonlocal place
        place += width
        if place > len(bits):
            raise ValueError("the brush's run lengths are cut short")
        return int(bits[place - width : place], 2)

    total, value_width = take(32), take(5) + 1
    if total != 4 * area or value_width > 8:
        raise ValueError(f"the brush's run lengths aren't those of {area} pixels")
    length_widths = [take(4) + 1 for _ in range(4)]
    values: list[int] = []
    ends = [0]
    while (start := ends[-1]) < total:
        repeats = take(1)
        end = start + 1 + take(length_widths[take(2)])
        for stop in [end] if repeats else range(start + 1, end + 1):
            values.append(take(value_width))
            ends.append(stop)
    # Every fourth value is an alpha, so a run holds as many as it passes multiples of four.
    return np.repeat(np.array(values, np.uint8), np.diff(np.minimum(ends, total) // 4))


def _points(packed: bytes, size: Size) -> np.ndarray:
    """Unpack points, refusing those that would make a library allocate without bound."""
    points = np.frombuffer(packed).reshape(-1, 2)
    if not np.abs(points).max() <= 4 * max(size) + 1000:  # NaN fails too
        raise ValueError("a point lies far outside the image")
    if np.abs(points[1:] - points[:-1]).sum() > LONGEST_OUTLINE:
        raise ValueError(f"an outline is longer than {LONGEST_OUTLINE:,} pixels")
    return points


def _clipped(top: int, left: int, pixels: np.ndarray, size: Size) -> _Patch:
    rows = slice(max(-top, 0), max(size[0] - top, 0))
    columns = slice(max(-left, 0), max(size[1] - left, 0))
    return _Patch(max(top, 0), max(left, 0), pixels[rows, columns])


def _lines(runs: np.ndarray, length: int) -> tuple[int, np.ndarray]:
    """Return the first line that checked runs touch, and the pixels from it to the last."""
    runs = runs[: len(runs) // 2 * 2]
    if not len(runs):
        return 0, _NOTHING.pixels
    first, lead = divmod(int(runs[0]), length)
    trail = -int(runs.sum()) % length
    return first, _alternate(np.concatenate([[lead], runs[1:], [trail]])).reshape(-1, length)


def _trimmed(left: int, columns: np.ndarray) -> _Patch:
    """Cut `(W,H)` columns down to their shape, since all of an image's patches may be held."""
    if not columns.size:
        return _NOTHING
    top, first, height, width = cv2.boundingRect(columns.view(np.uint8))
    pixels = columns[first : first + width, top : top + height]
    return _Patch(top, left + first, pixels.T.astype(bool, order="C"))


def _polygons(parts: tuple[bytes, ...], size: Size) -> _Patch:
    from pycocotools import mask as coco

    # pycocotools would take two points for a box.
    outlines = [_points(part, size).ravel() for part in parts if len(part) >= 6 * 8]
    if not outlines:
        return _NOTHING
    encoded: Any = coco.merge(coco.frPyObjects(outlines, *size))
    # Its own decoder would fill a whole image for each polygon.
    return _trimmed(*_lines(_coco_runs(encoded["counts"]), size[0]))


def _scaled_polygon(packed: bytes, size: Size) -> _Patch:
    return _polygons(((_points(packed, size) * size[::-1]).tobytes(),), size)


def _coco_run_lengths(data: tuple[Size, bytes, bool], size: Size) -> _Patch:
    stated, counts, is_text = data
    if stated != size:
        raise ValueError(f"the run lengths are for {stated[1]}x{stated[0]} pixels")
    runs = _coco_runs(counts) if is_text else np.frombuffer(counts, np.int64)
    _check_runs(runs, math.prod(size))
    return _trimmed(*_lines(runs, size[0]))


def _yolo_polygon(packed: bytes, size: Size) -> _Patch:
    fractions = _points(packed, size).astype(np.float32)
    points = (fractions * np.array(size[::-1], np.float32)).astype(np.int32)
    return _filled(points, [], size)


def _filled(points: np.ndarray, holes: list[np.ndarray], size: Size) -> _Patch:
    corner = points.min(0).clip(0)
    width, height = np.minimum(points.max(0) + 1, size[::-1]) - corner
    if min(width, height) <= 0:
        return _NOTHING
    pixels = cv2.fillPoly(np.zeros((height, width), np.uint8), [points - corner], (1,))
    for hole in holes:
        cv2.fillPoly(pixels, [hole - corner], (0,))
    return _Patch(int(corner[1]), int(corner[0]), pixels.view(bool))


def _pillow_shape(data: tuple[str, bytes], size: Size) -> _Patch:
    method, points = data[0], _points(data[1], size)
    # Only rows are cut from the top: a shift along them would change Pillow's rounding.
    top = max(int(points[:, 1].min()), 0)
    width, bottom = np.minimum(points.max(0).astype(int) + 2, size[::-1]).tolist()
    if width <= 0 or bottom <= top:
        return _NOTHING
    canvas = Image.new("L", (width, bottom - top))
    pen = ImageDraw.Draw(canvas)
    pens: dict[str, Any] = {"polygon": pen.polygon, "box": pen.rectangle, "ellipse": pen.ellipse}
    pens[method]((points - (0, top)).ravel().tolist(), outline=1, fill=1)
    return _Patch(top, 0, np.asarray(canvas).view(bool))


def _check_window(height: int, width: int, size: Size) -> None:
    if not (0 < height <= 2 * size[0] and 0 < width <= 2 * size[1]):
        raise ValueError(f"a mask of {width}x{height} pixels doesn't fit the image")


def _picture(data: tuple[int, int, bytes], size: Size) -> _Patch:
    top, left, content = data
    with Image.open(io.BytesIO(content), formats=["PNG"]) as picture:
        _check_window(picture.height, picture.width, size)
        return _clipped(top, left, np.asarray(picture.convert("L")) > 0, size)


def _cutout(data: tuple[tuple[int, int] | None, bytes], size: Size) -> _Patch:
    """Draw what is opaque in a PNG, or else bright. One without a corner covers the image."""
    corner, content = data
    with Image.open(io.BytesIO(content), formats=["PNG"]) as picture:
        _check_window(picture.height, picture.width, size)
        if corner is None and picture.size != size[::-1]:
            raise ValueError(f"a mask of {picture.width}x{picture.height} isn't the image's size")
        band = "A" if picture.has_transparency_data else "L"
        levels = np.asarray(picture.convert("LA").getchannel(band))
    return _clipped(*corner or (0, 0), levels > levels.max() // 2, size)


def _rings(rings: tuple[bytes, ...], size: Size) -> _Patch:
    """Fill an outline of whole pixels with OpenCV, and clear the holes that follow it."""
    outline, *holes = (_points(ring, size).round().astype(np.int32) for ring in rings)
    return _filled(outline, holes, size)


def _window_runs(data: tuple[int, int, int, int, bytes], size: Size) -> _Patch:
    top, left, height, width, packed = data
    _check_window(height, width, size)
    _check_runs(runs := np.frombuffer(packed, np.int64), height * width)
    return _clipped(top, left, _alternate(runs).reshape(height, width), size)


def _brush(packed: bytes, size: Size) -> _Patch:
    alpha = _brush_alpha(packed, math.prod(size)).reshape(size)
    return _Patch(0, 0, alpha > alpha.max() // 2)  # a stroke's rim is soft


def _column_runs(packed: bytes, size: Size) -> _Patch:
    left, columns = _lines(_kaggle_runs(np.frombuffer(packed, np.int64), math.prod(size)), size[0])
    return _Patch(0, left, columns.T)


def _row_runs(packed: bytes, size: Size) -> _Patch:
    top, rows = _lines(_kaggle_runs(np.frombuffer(packed, np.int64), math.prod(size)), size[1])
    return _Patch(top, 0, rows)


def _everything(_: None, size: Size) -> _Patch:
    return _Patch(0, 0, np.ones(size, bool))


_KINDS: dict[str, Callable[[Any, Size], _Patch]] = {
    "polygons": _polygons,
    "scaled polygon": _scaled_polygon,
    "coco runs": _coco_run_lengths,
    "yolo polygon": _yolo_polygon,
    "pillow": _pillow_shape,
    "picture": _picture,
    "cutout": _cutout,
    "rings": _rings,
    "window runs": _window_runs,
    "brush": _brush,
    "column runs": _column_runs,
    "row runs": _row_runs,
    "everything": _everything,
}


def draw(
    shapes: Iterable[tuple[int, str, Any, int]], size: Size, dtype: type, *, by_area: bool
) -> np.ndarray:
    """Draw shapes on a background of 0.

    Args:
        shapes: The value, kind, data and layer of each. A higher layer covers a lower one.
        size: The mask's height and width.
        dtype: The mask's type.
        by_area: Within a layer the smaller shape is on top, and not the later one.

    Raises:
        ValueError: A shape is damaged.
    """
    patches: Iterable[tuple[int, int, _Patch]] = (
        (layer, value, _KINDS[kind](data, size))
        for value, kind, data, layer in sorted(shapes, key=lambda shape: shape[3])
    )
    if by_area:
        patches = sorted(patches, key=lambda each: (each[0], -np.count_nonzero(each[2].pixels)))
    mask: np.ndarray = np.zeros(size, dtype)
    for _, value, (top, left, pixels) in patches:
        mask[top : top + pixels.shape[0], left : left + pixels.shape[1]][pixels] = value
    return mask


def pieces(shapes: Iterable[tuple[int, str, Any, int]], size: Size) -> list[Piece]:
    """Draw each shape by itself. A table's run lengths are whole masks, and no outlines."""
    return [
        Piece(value, *_KINDS[kind](data, size), is_outline=kind not in ("column runs", "row runs"))
        for value, kind, data, _ in shapes
        if kind != "everything"
    ]


def hidden(shapes: Iterable[tuple[int, str, Any, int]], mask: np.ndarray) -> list[int]:
    """Return the value of each shape that has no pixel of that value in the finished mask."""
    values = []
    for value, kind, data, _ in shapes:
        top, left, pixels = _KINDS[kind](data, (len(mask), mask.shape[1]))
        window = mask[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        values += [value] * (value not in window[pixels])
    return values


def may_cover(shapes: Iterable[tuple[int, str, Any, int]]) -> bool:
    """Return whether an outline's box holds that of an earlier one, of another value."""
    outlines = {"pillow": 1, "polygons": 0, "rings": 0, "scaled polygon": None}
    values, boxes = [], []
    for value, kind, data, _ in sorted(shapes, key=lambda shape: shape[3]):
        if kind in outlines and (
            packed := data if outlines[kind] is None else data[outlines[kind]]
        ):
            points = np.frombuffer(packed).reshape(-1, 2)
            values.append(value)
            boxes.append([*-points.min(0), *points.max(0)])
    own, sides = np.array(values), np.array(boxes)
    return any(
        ((sides[:later] <= sides[later]).all(1) & (own[:later] != own[later])).any()
        for later in range(1, len(own))
    )
