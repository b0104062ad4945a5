"""CVAT's XML for images."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from fastai_ext.base.tables import read_text
from fastai_ext.data.formats.annotated import Annotations, Shape, class_name, stated_size
from fastai_ext.data.formats.image_finder import split_in
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.rasterize.drawing import box_corners, ellipse_corners, floats, integers
from fastai_ext.data.rasterize.index import reading
from fastai_ext.errors import DataError, Fault

__all__ = ["knows", "read"]

_NO_AREA = ("polyline", "points", "skeleton", "cuboid")


def knows(path: Path, sample: str) -> bool:
    """Return whether a file is CVAT's, given a sample of its text."""
    start = re.search(r"(?s)<annotations>.*?<(meta|image|track)\b", sample[:4096])
    return path.suffix.lower() == ".xml" and start is not None


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the files. An image's split is its subset, or else its file's or its folder's."""
    for path in files:
        with reading(path):
            _read_file(path, found)
    return found.layout(files)


def _read_file(path: Path, found: Annotations) -> None:
    if "<!ENTITY" in (text := read_text(path)):  # they can expand without bound
        raise ValueError("it declares entities, which CVAT never does")
    root = ElementTree.fromstring(text.lstrip())
    if root.find("track") is not None:
        remedy = 'Export the task as "CVAT for images".'
        raise DataError([Fault(str(path), "has the tracks of a video", remedy)])
    for label in root.iterfind("meta/*/labels/label"):
        if label.findtext("type") not in ("tag", *_NO_AREA):
            found.declared.append(class_name(label.findtext("name")))
    for image in root.iterfind("image"):
        name, shapes = image.attrib["name"], []
        with reading(path, name):
            for element in image:
                if element.tag in _NO_AREA:
                    found.skipped[element.tag] += 1
                elif element.tag != "tag":
                    shapes.append(_shape(element.tag, element.attrib))
        split = split_in(image.get("subset", "")) or found.finder.split_named_by(path)
        size = stated_size(image.get("height"), image.get("width"))
        found.add(path, name, split, shapes, size)


def _shape(tag: str, fields: dict[str, str]) -> Shape:
    label, layer = class_name(fields["label"]), int(fields.get("z_order", 0))
    degrees = float(fields.get("rotation", 0))
    if tag == "mask":
        window = (int(float(fields[key])) for key in ("top", "left", "height", "width"))
        return Shape(label, "window runs", (*window, integers(fields["rle"].split(","))), layer)
    if tag == "polygon":
        points = floats([point.split(",") for point in fields["points"].strip(";").split(";")])
    elif tag == "box":
        left, top, right, bottom = (float(fields[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
        points = floats(box_corners(left, top, right, bottom, degrees))
    elif tag == "ellipse":
        x, y, rx, ry = (float(fields[key]) for key in ("cx", "cy", "rx", "ry"))
        points = floats(ellipse_corners(x, y, rx, ry, degrees))
    else:
        raise ValueError(f"the shape <{tag}> is unknown")
    return Shape(label, "polygons", (points,), layer, is_box=tag == "box")
