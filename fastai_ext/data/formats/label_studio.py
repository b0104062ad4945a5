"""Label Studio's JSON and JSON-MIN exports."""

import base64
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from fastai_ext.base.tables import read_text
from fastai_ext.data.formats.annotated import (
    IGNORED,
    Annotations,
    ImageAnnotation,
    Shape,
    class_name,
    stated_size,
)
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.rasterize.drawing import Size, box_corners, ellipse_corners, floats
from fastai_ext.data.rasterize.index import reading
from fastai_ext.imaging.decoding import IMAGE_SUFFIXES

__all__ = ["knows", "read"]

_Record = dict[str, Any]
_GEOMETRY = {"rle", "points", "x", "vertices", "imageDataURL"}


def knows(path: Path, sample: str) -> bool:
    """Return whether a file is Label Studio's, given a sample of its text."""
    keys = r'"(original_width|from_name|was_cancelled|annotation_id|total_annotations)"\s*:'
    is_list = path.suffix.lower() == ".json" and sample.startswith("[")
    return is_list and re.search(keys, sample) is not None


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the tasks. One that was skipped, or has only predictions, is not annotated."""
    for path in files:
        with reading(path):
            tasks = json.loads(read_text(path))
            tasks = tasks if found.is_early else _full_tasks(tasks)
            if repeated := sum(len(_finished(task)) > 1 for task in tasks):
                text = "Each one's ground truth is used, or else its newest."
                message = f"{path}: {repeated} task(s) have several annotations. {text}"
                warnings.warn(message, stacklevel=2)
            for task in tasks:
                with reading(path, f"task {task.get('id')}"):
                    found.images.append(_annotation(path, task, found))
    return found.layout(files)


def _full_tasks(records: list[_Record]) -> list[_Record]:
    """Gather JSON-MIN's records by task. It has one for each annotation, or else an empty one."""
    tasks: dict[object, _Record] = {}
    for number, record in enumerate(records):
        if "data" in record or "annotation_id" not in record:
            tasks[number,] = record
            continue
        first: _Record = {"id": record.get("id"), "data": record, "annotations": []}
        task = tasks.setdefault((record.get("id"), _image_name(record)), first)
        if record["annotation_id"] not in (None, ""):
            task["annotations"].append(record | _finished(record)[0])
    return list(tasks.values())


def _finished(task: _Record) -> list[_Record]:
    """Return a task's annotations, in the full export's form."""
    if "data" not in task and "annotation_id" in task:  # JSON-MIN
        regions = (item for value in task.values() if isinstance(value, list) for item in value)
        return [{"result": [item | {"value": item} for item in regions if isinstance(item, dict)]}]
    notes = task.get("annotations") or task.get("completions") or []
    return [note for note in notes if not note.get("was_cancelled")]


def _image_name(data: _Record) -> str:
    """Return the path in a task's address: an upload's, a local file's or a URL's."""
    addresses = {key: value for key, value in data.items() if isinstance(value, str)}
    paths = {
        key: unquote(address.split("?d=")[-1].split("?")[0]) for key, address in addresses.items()
    }
    images = [
        path for path in paths.values() if os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES
    ]
    if "image" not in paths and len(images) != 1:
        raise ValueError(f"it names {len(images)} images, and must name one")
    return paths.get("image") or images[0]


def _annotation(path: Path, task: _Record, found: Annotations) -> ImageAnnotation:
    name, split = _image_name(task.get("data", task)), found.finder.split_named_by(path)
    image = found.find_upload(name, path, split)
    if not (notes := _finished(task)):
        return ImageAnnotation(path, name, image, split, None)
    note = max(
        reversed(notes),
        key=lambda note: (bool(note.get("ground_truth")), note.get("updated_at") or ""),
    )
    shapes, sizes = [], set()
    for result, label in _regions(note["result"]):
        size = stated_size(result.get("original_height"), result.get("original_width"))
        if shape := _shape(result["value"], label, size or (1, 1)):
            shapes.append(shape)
            found.unnamed_shapes += label == IGNORED and not shape.is_box
            sizes |= {size} if size else set()
        else:
            found.skipped[result.get("type", "keypoint")] += 1
    if len(sizes) > 1:
        raise ValueError("its shapes are drawn on images of different sizes")
    return ImageAnnotation(path, name, image, split, shapes, min(sizes, default=None))


def _regions(results: list[_Record]) -> Iterator[tuple[_Record, str]]:
    """Yield each region with its label, which may be in a second result of the same id."""
    regions: dict[object, tuple[_Record, list[str]]] = {}
    for number, result in enumerate(results):
        if _GEOMETRY & (value := result.get("value", {})).keys():
            _, labels = regions.setdefault(result.get("id") or (number,), (result, []))
            labels += [name for key in value if key.endswith("labels") for name in value[key]]
    for result, labels in regions.values():
        if len(set(labels)) > 1:
            raise ValueError(f"a region has the labels {labels}, and must have one")
        yield result, class_name(labels[0]) if labels else IGNORED


def _shape(value: _Record, label: str, size: Size) -> Shape | None:
    if "rle" in value:
        return Shape(label, "brush", bytes(list(value["rle"])))
    if "imageDataURL" in value:
        content = base64.b64decode(value["imageDataURL"].rpartition(",")[2])
        return Shape(label, "cutout", (None, content))
    if "points" in value:
        return Shape(label, "scaled polygon", floats(np.array(value["points"], float) / 100))
    if "x" not in value:
        raise ValueError("a region is neither a polygon, an ellipse nor a brush's mask")
    # Shapes are turned in pixels, and stored in percent.
    percent, degrees = np.array(size[::-1]) / 100, float(value.get("rotation") or 0)
    x, y = percent * (value["x"], value["y"])
    if "radiusX" in value:
        rx, ry = percent * (value["radiusX"], value["radiusY"])
        corners = ellipse_corners(x, y, rx, ry, degrees)
        return Shape(label, "scaled polygon", floats(corners / size[::-1]))
    if "height" not in value:
        return None
    width, height = percent * (value["width"], value["height"])
    corners = box_corners(0, 0, width, height, degrees)
    corners += (x, y) - corners[0]  # it is turned about that corner
    return Shape(IGNORED, "scaled polygon", floats(corners / size[::-1]), -1, is_box=True)
