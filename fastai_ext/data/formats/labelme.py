"""LabelMe's JSON file for each image, and the folders of img.png and label.png made from them."""

import base64
import io
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fastai_ext.base.tables import read_text
from fastai_ext.data.formats.annotated import (
    IGNORED,
    Annotations,
    ImageAnnotation,
    Shape,
    class_name,
    class_table,
    stated_size,
)
from fastai_ext.data.formats.image_finder import ImageFinder
from fastai_ext.data.formats.layout import Layout, Pairing
from fastai_ext.data.pair import Pair, file_key
from fastai_ext.data.predicted import has_signature
from fastai_ext.data.rasterize.drawing import floats
from fastai_ext.data.rasterize.index import reading
from fastai_ext.errors import DataError, Fault
from fastai_ext.imaging.decoding import RawMask, read_mask, rgb_pixels

__all__ = ["NAMES_FILE", "is_converted", "knows", "knows_converted", "read", "read_converted"]

NAMES_FILE = "label_names.txt"
_NO_AREA = ("point", "points", "line", "linestrip")


@dataclass(frozen=True)
class EmbeddedImage:
    """The picture within a LabelMe file."""

    path: Path

    def read(self) -> np.ndarray:
        with reading(self.path, "imageData"):
            content = base64.b64decode(json.loads(read_text(self.path))["imageData"])
            with Image.open(io.BytesIO(content)) as image:
                ImageOps.exif_transpose(image, in_place=True)
                return rgb_pixels(image)

    def cache_key(self) -> Sequence[object]:
        return file_key(self.path)


def knows(path: Path, sample: str) -> bool:
    """Return whether a file is LabelMe's, given a sample of its text."""
    keys = (r'"shapes"\s*:', r'"(imagePath|imageData|shape_type)"\s*:')
    return path.suffix.lower() == ".json" and all(re.search(key, sample) for key in keys)


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the files. An image without one may be empty or not yet done, so it is unpaired."""
    classes, all_predicted = {}, True
    for path in files:
        with reading(path):
            content = json.loads(read_text(path))
            if is_predicted := has_signature(ascii(content.get("comment")).encode()):
                classes.update({class_name(name): str(name) for name in content["classes"]})
            found.images.append(_annotation(path, content, found, is_predicted))
            all_predicted &= is_predicted
    if all_predicted:  # beside the user's own files, their numbering holds
        found.exact = classes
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
    image = image or finder.find(path.stem + PureWindowsPath(name).suffix, path, split)
    if image is None and content.get("imageData"):
        image, source = path, EmbeddedImage(path)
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


@dataclass(frozen=True)
class RenumberedMask:
    """A mask that numbers only its own classes. `values` has the set's number for each."""

    path: Path
    values: tuple[int, ...]
    dtype: type

    @property
    def name(self) -> str:
        return str(self.path)

    def read(self) -> RawMask:
        mask = read_mask(self.path)
        if mask.kind == "colour" or mask.values.min() < 0 or mask.values.max() >= len(self.values):
            finding = f"has values that the {len(self.values)} line(s) of {NAMES_FILE} don't name"
            raise DataError([Fault(self.name, finding, "Convert its JSON file again.")])
        return RawMask(np.array(self.values, self.dtype)[mask.values], "grey")

    def cache_key(self) -> Sequence[object]:
        return [*file_key(self.path), *self.values]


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
    dtype = np.uint8 if values[IGNORED] == 255 else np.int32
    splits, finder = dict[str, Pairing](), found.finder
    for path, labels in names.items():
        pairing = splits.setdefault(finder.split_of(path.parent) or "train", Pairing())
        image, numbers = path.with_name("img.png"), tuple(values[label] for label in labels)
        name = finder.pair_name(image).removesuffix("/img").removesuffix("_json")
        pairing.pairs.append(
            Pair(name, image, RenumberedMask(path.with_name("label.png"), numbers, dtype))
        )
    source = replace(found.source, name="LabelMe's converted folders")
    return Layout(source, finder.root, splits, table, ids_are_known=True)
