"""Outline each region of a mask with one polygon, of few enough points to edit.

A polygon can't have a hole. So a cut of no width leads to each, as is usual in COCO's files.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw

__all__ = ["AROUND_PIXELS", "THROUGH_PIXELS", "Convention", "Outline", "outline_regions"]

_MOST_ERROR = 0.05  # the pixels that a polygon adds or lacks, as a share of its region's
_LOOSEST, _TIGHTEST = 1.5, 0.3  # pixels by which it may stray
_USUAL_DIAGONAL = 600  # in a larger image, it may stray further
_FEW_POINTS = 12  # a ring with no more is left exact

_Point = tuple[float, ...]


class Outline(NamedTuple):
    """A region's polygon, as `(points, 2)` of x and y, and its number of pixels."""

    points: np.ndarray
    area: int


class Convention(NamedTuple):
    """Where a format's outlines run, which follows from how its tools fill them.

    Args:
        rings: Returns every step of a region's outer outline, and then of each of its holes.
        count_wrong: Returns the number of pixels in which a polygon differs from a region.
        centre: The x of the middle of the first column of pixels.
    """

    rings: Callable[[np.ndarray], list[np.ndarray]]
    count_wrong: Callable[[np.ndarray, np.ndarray], int]
    centre: float


def _rings_through(region: np.ndarray) -> list[np.ndarray]:
    rings, links = cv2.findContours(region, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    return [rings[place][:, 0] for place in np.argsort(links[0, :, 3], kind="stable")]


def _rings_around(region: np.ndarray) -> list[np.ndarray]:
    """Join the middles of the pixels' outer edges, which makes a slope of a flight of stairs."""
    rings = []
    for doubled in _rings_through(region.repeat(2, 0).repeat(2, 1)):
        corners = (doubled + 1) // 2
        corners = corners[(corners != np.roll(corners, 1, 0)).any(1)]
        steps = corners - np.roll(corners, 1, 0)
        goes_on = (steps == np.roll(steps, -1, 0)).all(1)
        is_sharp = ~goes_on & np.roll(goes_on, 1) & np.roll(goes_on, -1)  # as a box's corner is
        points = np.stack([corners - steps / 2, corners], 1)
        rings.append(points[np.column_stack([np.ones_like(is_sharp), is_sharp])])
    return rings


def _wrong_in_labelme(points: np.ndarray, region: np.ndarray) -> int:
    canvas = Image.new("L", (region.shape[1], len(region)))
    ImageDraw.Draw(canvas).polygon(points.ravel().tolist(), fill=1, outline=1)
    return int(np.count_nonzero(np.asarray(canvas) != region))


def _wrong_in_coco(points: np.ndarray, region: np.ndarray) -> int:
    from pycocotools import mask as coco

    polygons: Any = [points.ravel().tolist()]
    both: Any = [*coco.frPyObjects(polygons, *region.shape), coco.encode(np.asfortranarray(region))]
    return int(coco.area(coco.merge(both))) - int(coco.area(coco.merge(both, intersect=True)))


THROUGH_PIXELS = Convention(_rings_through, _wrong_in_labelme, 0)  # LabelMe's
AROUND_PIXELS = Convention(_rings_around, _wrong_in_coco, 0.5)  # COCO's


def outline_regions(mask: np.ndarray, convention: Convention) -> Iterator[Outline]:
    """Yield the outline of each 8-connected region of `(H,W)` booleans."""
    loosest = _LOOSEST * max(math.hypot(*mask.shape) / _USUAL_DIAGONAL, 1)
    x, y, width, height = cv2.boundingRect(inside := np.ascontiguousarray(mask).view(np.uint8))
    if not width:
        return
    _, ids, boxes, _ = cv2.connectedComponentsWithStats(inside[y : y + height, x : x + width])
    for index, (left, top, width, height, area) in enumerate(boxes[1:].tolist(), 1):
        region = (ids[top : top + height, left : left + width] == index).view(np.uint8)
        points = _polygon(region, convention, loosest, _MOST_ERROR * area)
        yield Outline(points + np.array([x + left, y + top]), area)


def _polygon(
    region: np.ndarray, convention: Convention, tolerance: float, most_wrong: float
) -> np.ndarray:
    """Tighten the `tolerance` until the polygon is true enough. That of a thin region is exact."""
    outer, *holes = convention.rings(region)
    cuts: dict[_Point, list[int]] = defaultdict(list)  # the rings that are reached from a point
    rings = [outer]
    for hole in holes:
        ring, end = _cut(hole, region, convention.centre)
        cuts[end].append(len(rings))
        rings.append(ring)
    kept = {*cuts, *(tuple(ring[0].tolist()) for ring in rings[1:])}
    rings = [_corners(ring, kept) for ring in rings]
    while tolerance >= _TIGHTEST and max(map(len, rings)) > _FEW_POINTS:
        points = _joined([_thinned(ring, cuts, tolerance) for ring in rings], cuts)
        if convention.count_wrong(points, region) <= most_wrong:
            return points
        tolerance *= 0.8
    return _joined(rings, cuts)


def _cut(hole: np.ndarray, region: np.ndarray, centre: float) -> tuple[np.ndarray, _Point]:
    """Begin a hole's ring at its top, and return it with the point straight above, on another."""
    start = np.where(hole[:, 0] % 1 == centre, hole[:, 1], np.inf).argmin()
    x, y = map(int, hole[start])
    gaps = np.flatnonzero(region[:y, x] == 0)
    return np.roll(hole, -start, 0), (x + centre, int(gaps[-1]) + 1 if len(gaps) else 0)


def _corners(ring: np.ndarray, kept: Collection[_Point]) -> np.ndarray:
    """Drop the points that lie on a straight line, but for those to be `kept`."""
    steps = np.sign(ring - np.roll(ring, 1, 0))
    is_needed = (steps != np.roll(steps, -1, 0)).any(1)
    if kept:
        is_needed |= [tuple(point) in kept for point in ring.tolist()]
    return ring[is_needed] if len(ring) > 1 else ring


def _thinned(ring: np.ndarray, kept: Collection[_Point], tolerance: float) -> np.ndarray:
    """Simplify a ring between the points to be `kept`, by Douglas and Peucker's method."""
    if len(ring) <= _FEW_POINTS:
        return ring
    closed = np.concatenate([ring, ring[:1]]).astype(np.float32)
    # A narrow hole would vanish, at little cost to the region around it.
    width = 2 * cv2.contourArea(closed) / cv2.arcLength(closed, False)
    tolerance = min(tolerance, max(width / 4, 2 * _TIGHTEST))
    points = [*map(tuple, ring.tolist())]
    ends = points[0], points[np.abs(ring - ring[0]).sum(1).argmax()]
    firsts = {point: place for place, point in reversed([*enumerate(points)])}
    stops = sorted(place for point, place in firsts.items() if point in kept or point in ends)
    arcs = (closed[start : stop + 1] for start, stop in pairwise([*stops, len(ring)]))
    return np.concatenate([cv2.approxPolyDP(arc, tolerance, False)[:-1, 0] for arc in arcs])


def _joined(rings: list[np.ndarray], cuts: dict[_Point, list[int]]) -> np.ndarray:
    """Go round the first ring, and at each cut round its hole and back."""
    unused, points = dict(cuts), []
    ahead: list[Any] = rings[0].tolist()[::-1]
    while ahead:
        points.append(point := ahead.pop())
        for hole in unused.pop(tuple(point), ()):
            ring = rings[hole].tolist()
            ahead += [point, ring[0], *ring[::-1]]
    x, y = points[-1]
    # A dot or a straight line gets the three points of a polygon, within its last pixel.
    return np.array(points if len(points) > 2 else [*points, [x + 0.4, y], [x, y + 0.4]], float)
