"""The VGG Image Annotator (VIA), versions 1 and 2: a project, or its export as JSON or CSV."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastai_ext.base.tables import plain, read_rows, read_text
from fastai_ext.data.formats.annotated import IGNORED, Annotations, Shape, class_name
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.rasterize.drawing import ellipse_corners, floats
from fastai_ext.data.rasterize.index import reading
from fastai_ext.errors import DataError, Fault, some

__all__ = ["knows", "read"]

_Region = tuple[dict[str, Any], dict[str, list[str]]]  # a shape, and each attribute's values
_CLASS_ATTRIBUTES = ("class", "classes", "classname", "label", "labels", "category", "type", "name")


def knows(path: Path, sample: str) -> bool:
    """Return whether a file is VIA's, given a sample of its text."""
    keys = {
        ".json": ('"shape_attributes"', '"_via_img_metadata"', '"file_attributes"'),
        ".csv": ("region_shape_attributes",),
    }
    return any(key in sample for key in keys.get(path.suffix.lower(), ()))


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the files. The attribute that holds a region's class has whatever name its user gave."""
    images: dict[tuple[Path, str], list[_Region]] = {}
    for path in files:
        with reading(path):
            own = _from_csv(path) if path.suffix.lower() == ".csv" else _from_json(path)
        images |= {(path, name): regions for name, regions in own.items()}
    attribute = _class_attribute([region for own in images.values() for region in own], files)
    for (path, name), regions in images.items():
        shapes = []
        with reading(path, name):
            for shape, values in regions:
                labels = ["object"] if attribute is None else values.get(attribute, [IGNORED])
                if len(labels) > 1:
                    raise ValueError(f"a region has the labels {labels}, and must have one")
                if drawing := _drawing(shape):
                    is_box = shape["name"] == "rect"
                    shapes.append(Shape(class_name(labels[0]), "pillow", drawing, is_box=is_box))
                    found.unnamed_shapes += attribute is not None and attribute not in values
                else:
                    found.skipped[shape["name"]] += 1
            found.add(path, name, found.finder.split_named_by(path), shapes, None)
    return found.layout(files)


def _from_json(path: Path) -> dict[str, list[_Region]]:
    content, images = json.loads(read_text(path)), defaultdict[str, list[_Region]](list)
    entries = content.get("_via_img_metadata", content)
    about = content.get("_via_attributes", {}).get("region", {})
    for entry in entries.values():
        regions = entry["regions"]  # version 1 numbers them in a mapping
        images[entry["filename"]] += [
            (region["shape_attributes"], _values(region.get("region_attributes") or {}, about))
            for region in (regions.values() if isinstance(regions, dict) else regions)
        ]
    return images


def _from_csv(path: Path) -> dict[str, list[_Region]]:
    rows, images = iter(read_rows(path)), dict[str, list[_Region]]()
    headers = ([*map(plain, row.cells)] for row in rows)
    header = next((cells for cells in headers if "regionshapeattributes" in cells), [])
    for number, _, cells in rows:
        with reading(path, f"line {number}"):
            fields = dict(zip(header, cells, strict=False))
            regions = images.setdefault(fields["filename"], [])
            if shape := json.loads(fields["regionshapeattributes"] or "{}"):
                regions.append((shape, _values(json.loads(fields["regionattributes"]), {})))
    return images


def _values(attributes: dict[str, Any], about: dict[str, Any]) -> dict[str, list[str]]:
    """Return what is filled in: a text, or the ticked boxes. A numbered option gives its text."""
    filled = {}
    for name, value in attributes.items():
        chosen = [key for key in value if value[key]] if isinstance(value, dict) else [value]
        options = about.get(name, {}).get("options", {})
        texts = (str(item).strip() for item in chosen if item is not None)
        filled[name] = [(text.isdecimal() and options.get(text)) or text for text in texts if text]
    return {name: values for name, values in filled.items() if values}


def _class_attribute(regions: list[_Region], files: Sequence[Path]) -> str | None:
    names = sorted({name for _, values in regions for name in values})
    usual = [name for word in _CLASS_ATTRIBUTES for name in names if plain(name) == word]
    if len(names) > 1 and not usual:
        finding = f"has attributes that could each be a region's class: {some(names)}"
        remedy = 'Rename the right one to "class", in VIA or in the file.'
        raise DataError([Fault(some(files, 3), finding, remedy)])
    return next(iter(usual or names), None)


def _drawing(shape: dict[str, Any]) -> tuple[str, bytes] | None:
    kind = shape["name"]
    if kind in ("polygon", "polyline"):
        points = list(zip(shape["all_points_x"], shape["all_points_y"], strict=True))
        has_area = len(points) > 2 and (kind == "polygon" or points[0] == points[-1])
        return ("polygon", floats(points)) if has_area else None
    if kind == "rect":
        x, y = shape["x"], shape["y"]
        return "box", floats(
            [x, y, x + max(shape["width"] - 1, 0), y + max(shape["height"] - 1, 0)]
        )
    if kind in ("circle", "ellipse"):
        rx, ry = (shape["r"],) * 2 if kind == "circle" else (shape["rx"], shape["ry"])
        degrees = math.degrees(shape.get("theta", 0))
        corners = ellipse_corners(shape["cx"], shape["cy"], rx, ry, degrees)
        return "polygon", floats(corners.round())
    if kind != "point":
        raise ValueError(f"the shape {kind!r} is unknown")
    return None
