"""Know COCO drafts again, even after an editor has exported them without our comment.

An editor keeps little but labels and points. So the points carry the checksum: they lie on half
pixels, and each polygon's first six numbers are off by some hundredths, which changes no pixel.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from fastai_ext.base.tables import read_text

__all__ = ["COCO_NAME", "RECORD_KEY", "RECORD_NAME", "DraftRecord", "are_unchanged", "marked"]

COCO_NAME = "instances_default.json"  # as CVAT names it, and as Datumaro needs it named
RECORD_KEY = "fastai_ext"  # in the file's "info"
RECORD_NAME = ".drafts"  # a copy beside the file, for the export that takes its place
_MARKS = 6

Polygons = Sequence[tuple[str, np.ndarray]]  # an image's: the class, and x and y in turn


class DraftRecord(NamedTuple):
    """What COCO has no place for.

    Args:
        classes: The model's, with its background if it has one.
        overlapping: Whether a pixel may have several.
        images: For each image's name in the file, its path from the file's folder.
    """

    classes: list[str]
    overlapping: bool
    images: dict[str, str]

    @classmethod
    def of(cls, file: Path, info: Any = None) -> "DraftRecord | None":
        """Return the record in an annotation file's `info`, or else the one beside the file."""
        if isinstance(info, dict) and RECORD_KEY in info:
            return cls(**info[RECORD_KEY])
        copy = file.with_name(RECORD_NAME)
        return cls(**json.loads(read_text(copy))) if os.path.isfile(copy) else None

    def image(self, name: str, file: Path, root: Path) -> Path | None:
        """Return the image that `file` calls `name`, under whatever folders an editor has added."""
        parts = PureWindowsPath(name).parts
        for end in (name, *("/".join(parts[start:]) for start in range(len(parts)))):
            if end in self.images and os.path.isfile(path := file.parent / self.images[end]):
                path, real = Path(os.path.realpath(path.parent), path.name), os.path.realpath(root)
                return root / path.relative_to(real) if path.is_relative_to(real) else path
        return None


def _halves(numbers: np.ndarray) -> np.ndarray:
    return np.rint(numbers * 2)


def _hundredths(polygons: Polygons) -> np.ndarray:
    """Return the checksum of an image's polygons in any order, as digits from 1 to 9."""
    shapes = sorted((label, _halves(numbers).tolist()) for label, numbers in polygons)
    return (
        np.frombuffer(hashlib.shake_128(json.dumps(shapes).encode()).digest(_MARKS), "u1") % 9 + 1
    )


def marked(polygons: Polygons) -> list[np.ndarray]:
    """Return the numbers of an image's polygons, with their checksum in them."""
    offsets, results = _hundredths(polygons) / 100, []
    for _, numbers in polygons:
        first = numbers[:_MARKS]
        # A whole number may be the image's edge, and pycocotools rounds a half up.
        signs = np.where((first > 0) & (first % 1 == 0), -1, 1)
        results.append(np.concatenate([(first + signs * offsets).round(2), numbers[_MARKS:]]))
    return results


def are_unchanged(shapes: Iterable[Any], size: tuple[int, int] | None) -> bool:
    """Return whether the `Shape`s that were read for an image are just what `marked` returned."""
    polygons = []
    for shape in shapes:
        if shape.is_box:  # Label Studio's converter adds one for each polygon
            continue
        if shape.kind == "polygons":
            parts = [np.frombuffer(part) for part in shape.data]
        elif shape.kind == "scaled polygon" and size:
            parts = [(np.frombuffer(shape.data).reshape(-1, 2) * size[::-1]).ravel()]
        else:
            return False
        for numbers in parts:
            # Most sets never were drafts, which their first polygon shows.
            if not np.isfinite(numbers).all() or np.count_nonzero(_offsets(numbers)) != _MARKS:
                return False
            polygons.append((shape.label, numbers))
    checksum = _hundredths(polygons)
    found = [np.array_equal(_offsets(numbers[:_MARKS]), checksum) for _, numbers in polygons]
    return bool(found) and all(found)


def _offsets(numbers: np.ndarray) -> np.ndarray:
    return np.rint(100 * np.abs(numbers - _halves(numbers) / 2))
