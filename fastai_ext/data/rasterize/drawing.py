"""Draw shapes, each with the library and the rounding of the tool that made it."""

import io
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw

from fastai_ext.base.limits import LONGEST_OUTLINE
from fastai_ext.data.rasterize.runs import (
    alternate,
    brush_alpha,
    check_runs,
    coco_runs,
    kaggle_runs,
)

__all__ = ["Size", "box_corners", "draw", "ellipse_corners", "floats", "integers"]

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
    return first, alternate(np.concatenate([[lead], runs[1:], [trail]])).reshape(-1, length)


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
    return _trimmed(*_lines(coco_runs(encoded["counts"]), size[0]))


def _scaled_polygon(packed: bytes, size: Size) -> _Patch:
    return _polygons(((_points(packed, size) * size[::-1]).tobytes(),), size)


def _coco_run_lengths(data: tuple[Size, bytes, bool], size: Size) -> _Patch:
    from pycocotools import mask as coco

    own_size, counts, is_text = data
    if own_size != size:
        raise ValueError(f"the run lengths are for {own_size[1]}x{own_size[0]} pixels")
    runs = coco_runs(counts) if is_text else np.frombuffer(counts, np.int64)
    check_runs(runs, math.prod(size))
    encoded: Any = {"size": list(size), "counts": counts if is_text else runs}
    if not is_text:
        encoded = coco.frPyObjects(encoded, *size)
    return _trimmed(0, coco.decode(encoded).T)


def _yolo_polygon(packed: bytes, size: Size) -> _Patch:
    fractions = _points(packed, size).astype(np.float32)
    points = (fractions * np.array(size[::-1], np.float32)).astype(np.int32)
    corner = points.min(0).clip(0)
    width, height = np.minimum(points.max(0) + 1, size[::-1]) - corner
    if min(width, height) <= 0:
        return _NOTHING
    pixels = cv2.fillPoly(np.zeros((height, width), np.uint8), [points - corner], (1,))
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


def _window_runs(data: tuple[int, int, int, int, bytes], size: Size) -> _Patch:
    top, left, height, width, packed = data
    _check_window(height, width, size)
    check_runs(runs := np.frombuffer(packed, np.int64), height * width)
    return _clipped(top, left, alternate(runs).reshape(height, width), size)


def _brush(packed: bytes, size: Size) -> _Patch:
    alpha = brush_alpha(packed, math.prod(size)).reshape(size)
    return _Patch(0, 0, alpha > alpha.max() // 2)  # a stroke's rim is soft


def _column_runs(packed: bytes, size: Size) -> _Patch:
    left, columns = _lines(kaggle_runs(np.frombuffer(packed, np.int64), math.prod(size)), size[0])
    return _Patch(0, left, columns.T)


def _row_runs(packed: bytes, size: Size) -> _Patch:
    top, rows = _lines(kaggle_runs(np.frombuffer(packed, np.int64), math.prod(size)), size[1])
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
        patches = sorted(patches, key=lambda own: (own[0], -np.count_nonzero(own[2].pixels)))
    mask: np.ndarray = np.zeros(size, dtype)
    for _, value, (top, left, pixels) in patches:
        mask[top : top + pixels.shape[0], left : left + pixels.shape[1]][pixels] = value
    return mask
