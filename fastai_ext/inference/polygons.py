"""Outline a mask as LabelMe's JSON, which draws the same mask again, pixel for pixel."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from fastai_ext.data.classes import background_of
from fastai_ext.data.formats.annotated import IGNORED, class_name
from fastai_ext.data.listing import PREDICTION_SIGNATURE
from fastai_ext.data.predicted import shapes_note, sign
from fastai_ext.data.scan import count_values

__all__ = ["encode_polygons"]

_LABELME_VERSION = "5.0.0"  # of the file's form; older programs refuse a file without one


class _Region(NamedTuple):
    label: int
    box_area: int
    outline: np.ndarray  # `(points, 2)`, through the outermost pixels


def _regions(mask: np.ndarray) -> Iterator[_Region]:
    """Yield the outer outline of each region.

    Pixels that touch only at a corner are apart. Otherwise two regions could cross, and neither
    could be drawn over the other.
    """
    for label in count_values(mask)[0].tolist():
        inside = (mask == label).view(np.uint8)
        x, y, width, height = cv2.boundingRect(inside)
        inside = inside[y : y + height, x : x + width]
        _, ids, boxes, _ = cv2.connectedComponentsWithStats(inside, connectivity=4)
        for index, (left, top, width, height, _) in enumerate(boxes[1:].tolist(), 1):
            own = (ids[top : top + height, left : left + width] == index).view(np.uint8)
            [outline], _ = cv2.findContours(
                own, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(x + left, y + top)
            )
            yield _Region(label, width * height, outline[:, 0])


def _in_drawing_order(mask: np.ndarray, blanks: Collection[int | None]) -> Iterator[_Region]:
    """Yield each region before those within it, since a polygon can't have a hole.

    The labels in `blanks` are drawn only where they are such a hole.
    """
    covered = np.zeros(mask.shape, np.uint8)
    for region in sorted(_regions(mask), key=lambda region: -region.box_area):
        x, y = region.outline[0]
        if region.label not in blanks or covered[y, x]:
            cv2.fillPoly(covered, [region.outline], (1,))
            yield region


def _points(outline: np.ndarray) -> list[list[float]]:
    """Give a dot or a straight line the three points of a polygon, within its last pixel."""
    points = outline.tolist()
    x, y = points[-1]
    return points if len(points) > 2 else [*points, [x + 0.4, y], [x, y + 0.4]]


def _labels(classes: Sequence[object]) -> list[str]:
    """Return the classes' names, with the id added to any that a reader couldn't tell apart."""
    labels, taken = [], {IGNORED}
    for index, label in enumerate(map(str, classes)):
        while not label.strip() or class_name(label) in taken:
            label += f" ({index})"
        labels.append(label)
        taken.add(class_name(label))
    return labels


def encode_polygons(
    mask: np.ndarray, classes: Sequence[str], image: Path, path: Path, *, note: str = ""
) -> bytes:
    """Return the LabelMe file of `(H,W)` class ids, which will lie at `path` and name `image`.

    A value beyond the classes is no-data. `note` is added to the file's comment.
    """
    labels = _labels(classes)
    blanks = background_of(labels), max(len(labels), int(mask.max()))
    shapes: list[dict[str, Any]] = [
        {
            "label": labels[region.label] if region.label < len(labels) else IGNORED,
            "points": _points(region.outline),
            "group_id": None,
            "shape_type": "polygon",
            "flags": {},
        }
        for region in _in_drawing_order(mask, blanks)
    ]
    # The system follows ".." from where a folder really is, whatever link led there.
    image_folder, folder = (os.path.realpath(own.parent) for own in (image, path))
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        image_folder = os.path.relpath(image_folder, folder)
    content: dict[str, Any] = {
        "comment": PREDICTION_SIGNATURE + shapes_note(shapes) + note,
        "version": _LABELME_VERSION,
        "flags": {},
        "imagePath": Path(image_folder, image.name).as_posix(),
        "imageData": None,
        "imageHeight": mask.shape[0],
        "imageWidth": mask.shape[1],
        "shapes": shapes,
        "classes": labels,
    }
    return sign(json.dumps(content).encode())
