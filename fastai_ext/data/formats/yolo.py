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
from fastai_ext.data.listing import list_files, list_pictures
from fastai_ext.data.manifest import name_within
from fastai_ext.data.pair import file_hash, file_key
from fastai_ext.data.rasterize.drawing import box_corners, floats
from fastai_ext.data.rasterize.index import reading
from fastai_ext.data.words import says_other
from fastai_ext.errors import DataError, Fault, some

__all__ = [
    "LABEL_LINE",
    "annotation",
    "check_backgrounds",
    "knows",
    "listed_images",
    "names_in",
    "read",
]

LABEL_LINE = re.compile(r"\d+(\.0*)?([ \t]+-?([01](\.\d*)?|\d?\.\d+e-\d+|\de-\d+|\.\d+)){4,}(\s|$)")
_MOST_UNNAMED = 10_000  # classes


def knows(path: Path, sample: str) -> bool:
    """Return whether a file describes a YOLO set, given a sample of its text."""
    keys = (r"(?m)^\W*(names|nc)\W*:", r"(?im)^\W*(train|val|valid|training|validation)\W*:")
    return path.suffix.lower() in (".yaml", ".yml") and all(re.search(key, sample) for key in keys)


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the splits of a data.yaml. An image with no text file shows only background."""
    path, *others = files
    if others:
        finding = f"and {some(others)} each describe a set"
        raise DataError([Fault(str(path), finding, "Pass one of these files as the data set.")])
    with reading(path):
        content, names = _content(path), names_in(path)
        if not names:
            raise ValueError("it has neither names nor nc")
        found.declared += names.values()
        for key, entries in content.items():
            if (split := split_name(key)) and entries not in ("", "null", "~", "None"):
                for entry in entries if isinstance(entries, list) else [entries]:
                    for image in _images(path, content.get("path", ""), entry, split, found):
                        found.images.append(annotation(image, _label_file(image), split, names))
    if not found.is_early:
        check_backgrounds(found, {entry.file for entry in found.images})
    return found.layout(files, by_area=True)


def _content(path: Path) -> Any:
    try:
        # As text, so that the classes "no" and "010" keep their names.
        return yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


def names_in(path: Path) -> dict[int, str]:
    """Return the classes that a YAML file names or counts, if it does."""
    if not isinstance(content := _content(path), dict):
        return {}
    if "kpt_shape" in content:
        remedy = "Segmentation needs polygons. Export the set with them."
        raise DataError([Fault(str(path), "describes boxes and keypoints", remedy)])
    if not (names := content.get("names")):
        if (count := int(content.get("nc", 0))) > _MOST_UNNAMED:
            raise ValueError(f"nc is {count}")
        names = [f"class {number}" for number in range(count)]
    if isinstance(names, str):
        raise ValueError("names is neither a list nor a mapping")
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    return dict(sorted((int(number), class_name(name)) for number, name in numbered))


def _located(folder: Path, base: str, entry: str, *, is_early: bool) -> Path | None:
    """Follow a path, or else the longest end of it that is in `folder`: sets are often moved."""
    base, entry = base.replace("\\", "/"), entry.replace("\\", "/")
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    ends = [parts[start:] for start in range(len(parts))]
    stated = [folder / base / entry, folder.parent / base / entry] if base else [folder / entry]
    moved = [folder.joinpath(*end) for end in ends if split_in(*end) == split_in(*parts)]
    # Roboflow writes ../train/images for the folder beside the file.
    places = [*moved[:1], *stated, *moved] if entry.startswith("../") else [*stated, *moved]
    if not is_early:  # a copy of a set still names the original's place
        home = os.path.join(os.path.abspath(folder), "")
        places.sort(key=lambda place: not os.path.join(os.path.abspath(place), "").startswith(home))
    return next((Path(os.path.normpath(place)) for place in places if os.path.exists(place)), None)


def _images(path: Path, base: str, entry: str, split: str, found: Annotations) -> list[Path]:
    place = _located(path.parent, base, entry, is_early=found.is_early)
    if place is None:
        finding = f"puts the {split} images in {entry}, which isn't there"
        if split == "train":
            raise DataError([Fault(str(path), finding, "Give the path from this file's folder.")])
        warnings.warn(f"{path} {finding}.", stacklevel=2)
        return []
    if place.is_dir():
        return [image for image in list_pictures(place) if found.finder.is_chosen(image)]
    return listed_images(place, split, found)


def listed_images(path: Path, split: str, found: Annotations) -> list[Path]:
    """Return the images that a text file lists."""
    images = []
    for line in filter(None, map(str.strip, read_text(path).splitlines())):
        image = _located(path.parent, "", line, is_early=found.is_early)
        if (image := image or found.finder.find(line, path, split)) is None:
            finding = f"lists {line[:200]}, which isn't there"
            raise DataError([Fault(str(path), finding, "Give paths from this list's folder.")])
        images.append(image)
    found.class_files.append(path)
    return images


def _label_file(image: Path) -> Path | None:
    """Return the text file in the `labels` twin of the last `images` folder, or else beside it."""
    beside = image.with_suffix(".txt")
    before, found, after = f"/{beside.as_posix()}".rpartition("/images/")
    twins = [Path(f"{before}/labels/{after}"[1:])] if found else []
    return next((path for path in [*twins, beside] if path.is_file()), None)


def annotation(
    image: Path | None, file: Path | None, split: str | None, names: dict[int, str] | None
) -> ImageAnnotation:
    """Read an image's text file. Without `names`, a shape's label is its number.

    Where there is no text file, the annotation's `file` is the image.
    """
    shapes, own = [], file or image or Path()
    for number, line in enumerate(read_text(file).rstrip("\x1a").splitlines() if file else (), 1):
        if words := line.split():
            with reading(file, f"line {number}"):
                shapes.append(_shape(words, names))
    return ImageAnnotation(own, image.name if image else own.stem, image, split, shapes)


def check_backgrounds(found: Annotations, read: set[Path]) -> None:
    """Don't take images without a text file for background, where theirs may be astray.

    That is so if a text file has no image, or if the image is a copy of one that has shapes.
    """
    bare = {entry.file for entry in found.images if entry.file == entry.image}
    if not bare:
        return
    strays = _strays(found.finder, read - bare, {image.stem.lower() for image in bare})
    copies = _copies(bare, [entry.image for entry in found.images if entry.image and entry.shapes])
    doubted = bare if strays else set(copies)
    found.images = [it._replace(shapes=None) if it.file in doubted else it for it in found.images]
    if copies:
        found.warnings.append(
            f"{len(copies)} image(s) have no text file, but are copies of images with shapes, so "
            f"they are left out: {some(copies, 3)}."
        )
    remedy = (
        "Name it as its image is, in that image's folder of labels, or remove it. To leave out the "
        "images that have no text file, set skip_unpaired=True."
    )
    lacking = some((image.name for image in sorted(bare)), 3)
    finding = f"belongs to no image, and there is no text file for {lacking}"
    found.faults += [Fault(str(it), finding, remedy) for it in strays if not found.skip_unpaired]


def _strays(finder: ImageFinder, read: set[Path], bare: set[str]) -> list[Path]:
    """Return the unread files of shapes that have no image, or the name of one with no file."""
    folders, images = {os.path.abspath(path.parent) for path in read}, list_pictures(finder.root)
    owned = {os.path.abspath(file) for file in [*read, *map(_label_file, images)] if file}
    return [
        path
        for path in list_files(finder.root, {".txt"})
        if os.path.abspath(path) not in owned
        and (
            os.path.abspath(path.parent) in folders
            or (path.stem.lower() in bare and not says_other(name_within(finder.root, path.parent)))
        )
        and LABEL_LINE.match(read_text(path).lstrip())
    ]


def _copies(bare: set[Path], labelled: list[Path]) -> list[Path]:
    """Return the `bare` images that have the same bytes as a labelled one."""
    sizes = {path: file_key(path).size for path in [*bare, *labelled]}
    shared = {sizes[path] for path in bare} & {sizes[path] for path in labelled} - {-1}
    originals = {file_hash(path) for path in labelled if sizes[path] in shared}
    return [it for it in sorted(bare) if sizes[it] in shared and file_hash(it) in originals]


def _shape(words: list[str], names: dict[int, str] | None) -> Shape:
    number, numbers = float(words[0]), np.array(words[1:], np.float64)
    if names is None and number.is_integer() and 0 <= number < _MOST_UNNAMED:
        names = {int(number): str(int(number))}
    if not names or number not in names:
        raise ValueError(f"the class {words[0]} has no name in the YAML file")
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError("a class must be followed by pairs of x and y")
    if not -0.5 <= numbers.min() <= numbers.max() <= 1.5:
        raise ValueError("x and y must be fractions of the image's width and height")
    if len(numbers) > 4:
        return Shape(names[int(number)], "yolo polygon", floats(numbers))
    corners = box_corners(*(numbers[:2] - numbers[2:] / 2), *(numbers[:2] + numbers[2:] / 2))
    return Shape(IGNORED, "scaled polygon", floats(corners), -1, is_box=True)
