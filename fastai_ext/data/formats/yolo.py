"""YOLO's polygons: a text file for each image, and a data.yaml that names splits and classes."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fastai_ext.base.tables import read_text
from fastai_ext.data.formats.annotated import (
    IGNORED,
    Annotations,
    ImageAnnotation,
    Shape,
    class_name,
)
from fastai_ext.data.formats.image_finder import ImageFinder, split_in
from fastai_ext.data.formats.layout import Layout, split_name
from fastai_ext.data.listing import list_images
from fastai_ext.data.rasterize.drawing import box_corners, floats
from fastai_ext.data.rasterize.index import reading
from fastai_ext.errors import DataError, Fault, some

__all__ = ["knows", "read"]


def knows(path: Path, sample: str) -> bool:
    """Return whether a file describes a YOLO set, given a sample of its text."""
    keys = (r"(?m)^\W*(names|nc)\W*:", r"(?m)^\W*(train|val|valid)\W*:")
    return path.suffix.lower() in (".yaml", ".yml") and all(re.search(key, sample) for key in keys)


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the splits of a data.yaml. An image with no text file shows only background."""
    path, *others = files
    if others:
        finding = f"and {some(others)} each describe a set"
        raise DataError([Fault(str(path), finding, "Pass one of these files as the data set.")])
    with reading(path):
        try:
            # As text, so that the classes "no" and "010" keep their names.
            content = yaml.load(read_text(path), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        if "kpt_shape" in content:
            remedy = "Segmentation needs polygons. Export the set with them."
            raise DataError([Fault(str(path), "describes boxes and keypoints", remedy)])
        names = _names(content)
        found.declared += names.values()
        for key, entries in content.items():
            if (split := split_name(key)) and entries not in ("", "null", "~", "None"):
                for entry in entries if isinstance(entries, list) else [entries]:
                    images = _images(path, content.get("path", ""), entry, split, found.finder)
                    found.images += _annotations(images, split, names)
    return found.layout(files, by_area=True)


def _names(content: dict[str, Any]) -> dict[int, str]:
    if not (names := content.get("names")):
        if (count := int(content["nc"])) > 10_000:
            raise ValueError(f"nc is {count}")
        names = [f"class {number}" for number in range(count)]
    if isinstance(names, str):
        raise ValueError("names is neither a list nor a mapping")
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    return dict(sorted((int(number), class_name(name)) for number, name in numbered))


def _located(folder: Path, base: str, entry: str) -> Path | None:
    """Follow a path, or else the longest end of it that is in `folder`: sets are often moved."""
    base, entry = base.replace("\\", "/"), entry.replace("\\", "/")
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    ends = [parts[start:] for start in range(len(parts))]
    stated = [folder / base / entry, folder.parent / base / entry] if base else [folder / entry]
    moved = [folder.joinpath(*end) for end in ends if split_in(*end) == split_in(*parts)]
    # Roboflow writes ../train/images for the folder beside the file.
    places = [*moved[:1], *stated, *moved] if entry.startswith("../") else [*stated, *moved]
    return next((Path(os.path.normpath(place)) for place in places if os.path.exists(place)), None)


def _images(path: Path, base: str, entry: str, split: str, finder: ImageFinder) -> list[Path]:
    place = _located(path.parent, base, entry)
    if place is None:
        finding = f"puts the {split} images in {entry}, which isn't there"
        if split == "train":
            raise DataError([Fault(str(path), finding, "Give the path from this file's folder.")])
        warnings.warn(f"{path} {finding}.", stacklevel=2)
        return []
    if place.is_dir():
        return [image for image in list_images(place) if finder.is_chosen(image)]
    images = []
    for line in filter(None, map(str.strip, read_text(place).splitlines())):
        if (image := _located(place.parent, "", line) or finder.find(line, place, split)) is None:
            finding = f"lists {line[:200]}, which isn't there"
            raise DataError([Fault(str(place), finding, "Give paths from this list's folder.")])
        images.append(image)
    return images


def _label_file(image: Path) -> Path:
    """Return the text file in the `labels` twin of the last `images` folder, or else beside it."""
    beside = image.with_suffix(".txt")
    before, found, after = f"/{beside.as_posix()}".rpartition("/images/")
    twin = Path(f"{before}/labels/{after}"[1:])
    return twin if found and twin.is_file() else beside


def _annotations(images: list[Path], split: str, names: dict[int, str]) -> list[ImageAnnotation]:
    annotations = []
    for image in images:
        shapes, file = [], _label_file(image)
        if file.is_file():
            for number, line in enumerate(read_text(file).rstrip("\x1a").splitlines(), 1):
                if words := line.split():
                    with reading(file, f"line {number}"):
                        shapes.append(_shape(words, names))
        annotations.append(ImageAnnotation(file, image.name, image, split, shapes))
    return annotations


def _shape(words: list[str], names: dict[int, str]) -> Shape:
    number, numbers = float(words[0]), np.array(words[1:], np.float64)
    if number not in names:
        raise ValueError(f"the class {words[0]} has no name in the YAML file")
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError("a class must be followed by pairs of x and y")
    if not -0.5 <= numbers.min() <= numbers.max() <= 1.5:
        raise ValueError("x and y must be fractions of the image's width and height")
    if len(numbers) > 4:
        return Shape(names[int(number)], "yolo polygon", floats(numbers))
    corners = box_corners(*(numbers[:2] - numbers[2:] / 2), *(numbers[:2] + numbers[2:] / 2))
    return Shape(IGNORED, "scaled polygon", floats(corners), -1, is_box=True)
