"""LabelMe's JSON file for each image, and the folders of img.png and label.png made from them."""

import base64
import io
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fastai_ext.base.tables import read_text
from fastai_ext.data.formats.annotated import (
    Annotations,
    ImageAnnotation,
    Shape,
    class_name,
    class_table,
    stated_size,
)
from fastai_ext.data.formats.image_finder import ImageFinder
from fastai_ext.data.formats.layout import Layout, Pairing
from fastai_ext.data.pair import Decoded, Pair
from fastai_ext.data.predicted import has_signature
from fastai_ext.data.rasterize.drawing import floats
from fastai_ext.data.rasterize.index import reading
from fastai_ext.errors import DataError, Fault
from fastai_ext.imaging.decoding import RawMask, read_mask, rgb_pixels

__all__ = ["NAMES_FILE", "is_converted", "knows", "knows_converted", "read", "read_converted"]

NAMES_FILE = "label_names.txt"
_NO_AREA = ("point", "points", "line", "linestrip")


def _embedded_image(path: Path) -> np.ndarray:
    with reading(path, "imageData"):
        content = base64.b64decode(json.loads(read_text(path))["imageData"])
        with Image.open(io.BytesIO(content)) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return rgb_pixels(image)


def knows(path: Path, sample: str) -> bool:
    """Return whether a file is LabelMe's, given a sample of its text."""
    keys = (r'"shapes"\s*:', r'"(imagePath|imageData|shape_type)"\s*:')
    return path.suffix.lower() == ".json" and all(re.search(key, sample) for key in keys)


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the files. An image without one may be empty or not yet done, so it is unpaired."""
    classes, all_predicted, overlapping = {}, True, False
    for path in files:
        with reading(path):
            content = json.loads(read_text(path))
            if is_predicted := has_signature(ascii(content.get("comment")).encode()):
                classes.update({class_name(name): str(name) for name in content["classes"]})
                overlapping |= content.get("overlapping") is True
            found.images.append(_annotation(path, content, found, is_predicted))
            all_predicted &= is_predicted
    if all_predicted:  # beside the user's own files, their numbering holds
        found.exact, found.overlapping = classes, overlapping
    return found.layout(files, lists_images=False)


def _image_outside(path: Path, name: str, finder: ImageFinder) -> Path | None:
    """Return the image that a prediction names, if it lies outside the data set's folder."""
    named = path.parent / PureWindowsPath(name).as_posix()
    if finder.images is not None or named.stem != path.stem or not os.path.isfile(named):
        return None
    image = Path(os.path.realpath(named.parent), named.name)
    return None if image.is_relative_to(os.path.realpath(finder.root)) else image


def _annotation(
    path: Path, content: Any, found: Annotations, is_predicted: bool
) -> ImageAnnotation:
    shapes = []
    for shape in content["shapes"]:
        kind = shape.get("shape_type") or "polygon"
        if kind in _NO_AREA or (kind == "polygon" and len(shape["points"]) < 3):
            found.skipped[kind] += 1
        else:
            drawing = _drawing(kind, shape)
            shapes.append(Shape(class_name(shape["label"]), *drawing, is_box=kind == "rectangle"))

    finder, name, source = found.finder, content.get("imagePath") or path.name, None
    split = finder.split_of(path)
    # Renaming both files leaves the old name inside, which may by now be another image's.
    image = _image_outside(path, name, finder) if is_predicted else None
    if image is None and PureWindowsPath(name).stem == path.stem:
        image = finder.find(name, path, split)
    suffix = PureWindowsPath(name).suffix
    if suffix.lower() == ".json" and not found.is_early:  # it was saved after being opened itself
        suffix = ""
    image = image or finder.find(path.stem + suffix, path, split)
    if image is None and content.get("imageData"):
        image, source = path, Decoded(path, _embedded_image)
    image = image or finder.find(name, path, split) or finder.find(path.stem, path, split)
    size = stated_size(content.get("imageHeight"), content.get("imageWidth"))
    return ImageAnnotation(path, name, image, split, shapes, size, source)


def _drawing(kind: str, shape: dict[str, Any]) -> tuple[str, Any]:
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if kind in ("polygon", "oriented_rectangle", "rotation"):
        return "pillow", ("polygon", floats(points))
    if kind == "rectangle":  # two corners, or all four as AnyLabeling saves them
        return "pillow", ("box", floats([np.min(points, 0), np.max(points, 0)]))
    if kind == "circle":
        (x, y), radius = points[0], math.dist(*points)
        return "pillow", ("ellipse", floats([x - radius, y - radius, x + radius, y + radius]))
    if kind == "mask":
        return "picture", (int(points[0][1]), int(points[0][0]), base64.b64decode(shape["mask"]))
    raise ValueError(f"the shape_type {kind!r} is unknown")


def _renumbered(path: Path, *values: int) -> RawMask:
    """Read a mask that numbers only its own classes. `values` has the set's number for each."""
    mask = read_mask(path)
    if mask.kind == "colour" or mask.values.min() < 0 or mask.values.max() >= len(values):
        finding = f"has values that the {len(values)} line(s) of {NAMES_FILE} don't name"
        raise DataError([Fault(str(path), finding, "Convert its JSON file again.")])
    return RawMask(
        np.array(values, np.uint8 if max(values) < 256 else np.int32)[mask.values], "grey"
    )


def is_converted(mask: Path) -> bool:
    """Return whether a mask is one whose numbers hold only for its own folder."""
    return mask.name == "label.png" and mask.with_name(NAMES_FILE).is_file()


def knows_converted(path: Path, sample: str) -> bool:
    """Return whether a file is the list of names in a converted folder."""
    return path.name == NAMES_FILE and path.with_name("label.png").exists()


def read_converted(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the folders of these lists of names, and number their classes alike."""
    names = {
        path: [class_name(line.strip() or "background") for line in read_text(path).splitlines()]
        for path in files
    }
    table, values = class_table([], set().union(*names.values()), f"the names in {NAMES_FILE}")
    splits, finder = dict[str, Pairing](), found.finder
    for path, labels in names.items():
        pairing = splits.setdefault(finder.split_of(path.parent) or "train", Pairing())
        image, numbers = path.with_name("img.png"), tuple(values[label] for label in labels)
        name = finder.pair_name(image).removesuffix("/img").removesuffix("_json")
        mask = Decoded(path.with_name("label.png"), _renumbered, numbers)
        pairing.pairs.append(Pair(name, image, mask))
    source = replace(found.source, name="LabelMe's converted folders")
    return Layout(source, finder.root, splits, table, ids_are_known=True, files=list(files))
