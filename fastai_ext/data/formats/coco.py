"""COCO's JSON: polygons and run lengths, in one file or in one for each split."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastai_ext.base.tables import read_text
from fastai_ext.data.drafts import DraftRecord
from fastai_ext.data.formats.annotated import IGNORED, Annotations, Shape, class_name, stated_size
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.rasterize.drawing import box_corners, floats, integers
from fastai_ext.data.rasterize.index import reading
from fastai_ext.errors import DataError, Fault, some

__all__ = ["knows", "read"]

_BOXES, _CROWDS, _OBJECTS = range(3)  # layers, from the bottom


def knows(path: Path, sample: str) -> bool:
    """Return whether a file is COCO's, given a sample of its text."""
    if path.suffix.lower() != ".json" or path.name.startswith("captions_"):
        return False
    has_lists = re.search(r'"(images|annotations|categories)"\s*:\s*\[', sample)
    has_records = re.search(r'"(file_name|category_id|coco_url)"\s*:', sample)
    by_name = path.name.startswith("instances_") or path.name.endswith(".coco.json")
    return by_name or bool(has_lists and has_records and not sample.startswith("["))


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the files. Their classes are matched by name, since each may number its own."""
    others = ("person_keypoints_", "panoptic_", "stuff_", "image_info_")  # COCO's other tasks
    files = [path for path in files if not path.name.startswith(others)] or files
    splits = {path: found.finder.split_named_by(path) for path in files}
    spare = [path for path in files if not splits[path] and {"train", "val"} <= {*splits.values()}]
    chosen = sorted((it for it in files if it not in spare), key=lambda it: splits[it] != "train")
    read = [path for path in chosen if _read_file(path, found)]
    for path in spare:
        _check_spare(path, found)
    return found.layout(read or files, by_area=True)


def _check_spare(path: Path, found: Annotations) -> None:
    """Leave out a file of all images beside those of its splits, but not one of other images."""
    own = replace(found, declared=[], images=[])
    if not (found.is_early or found.skip_unpaired):
        _read_file(path, own)
    known = {entry.image for entry in found.images}
    if new := [it.name for it in own.images if it.shapes and it.image and it.image not in known]:
        finding = f"names no split, as the other files do, and it alone annotates {some(new, 3)}"
        remedy = "Put train, val or test in its name. To leave it out, set skip_unpaired=True."
        found.faults.append(Fault(str(path), finding, remedy))
    else:
        found.warnings.append(f"{path} names no split, as the others do. It is left out.")


def _packed(record: dict[str, Any]) -> dict[str, Any]:
    """Pack an outline as soon as it is parsed: as Python's floats, COCO's would take gigabytes."""
    if outline := record.get("segmentation"):
        if isinstance(outline, dict):
            counts, size = outline["counts"], tuple(map(int, outline["size"]))
            is_text = isinstance(counts, str)
            shape = "coco runs", (size, counts.encode() if is_text else integers(counts), is_text)
            record["segmentation"] = shape
        elif isinstance(outline, list) and "image_id" in record:
            parts = outline if isinstance(outline[0], list) else [outline]
            polygons = tuple(floats(part) for part in parts if part)
            record["segmentation"] = ("polygons", polygons) if polygons else None
    return record


def _read_file(path: Path, found: Annotations) -> bool:
    """Read a file, unless it labels whole images, as one of Datumaro's does. Return whether."""
    with reading(path):
        content = json.loads(read_text(path), object_hook=_packed)
        notes, shaped = content.get("annotations"), {"segmentation", "bbox", "segments_info"}
        if notes and all(shaped.isdisjoint(note) for note in notes):
            return False
        _add_images(path, content, found)
    return True


def _add_images(path: Path, content: dict[str, Any], found: Annotations) -> None:
    notes, split = content.get("annotations") or [], found.finder.split_named_by(path)
    if notes and "segments_info" in notes[0]:
        remedy = "Use the instances files, or convert its PNG files to masks of classes."
        raise DataError([Fault(str(path), "is in COCO's panoptic format", remedy)])
    names = _categories(content.get("categories") or [], notes)
    found.declared += names.values()
    found.records[path] = DraftRecord.of(path, content.get("info"))

    shapes: dict[str, list[Shape]] = {str(image["id"]): [] for image in content["images"]}
    if len(shapes) != len(content["images"]):
        raise ValueError("two images have the same id")
    for note in notes:
        image_id, category = str(note["image_id"]), str(note["category_id"])
        if image_id not in shapes or category not in names:
            what = f"category {category}" if image_id in shapes else f"image {image_id}"
            raise ValueError(f"annotation {note.get('id')} is of the {what}, which isn't listed")
        shapes[image_id].append(_shape(note, names[category]))

    is_label_studio = "Label Studio" in str(content.get("info")) and not found.is_early
    for image in content["images"]:
        name = image.get("file_name") or image["coco_url"]  # LVIS gives only the latter
        size = stated_size(image.get("height"), image.get("width"))
        own = shapes[str(image["id"])]
        # Label Studio lists its unannotated tasks too, and has no size for them.
        is_annotated = notes and (own or size or not is_label_studio)
        found.add(path, name, split, own if is_annotated else None, size)


def _categories(categories: list[dict[str, Any]], notes: list[dict[str, Any]]) -> dict[str, str]:
    """Return the names by id, without the heading that Roboflow lists as a category."""
    used = {str(note["category_id"]) for note in notes}
    parents = {entry.get("supercategory") for entry in categories}
    names: dict[str, str] = {}
    for entry in sorted(categories, key=lambda entry: str(entry["id"]).zfill(20)):
        number, name = str(entry["id"]), class_name(entry["name"])
        is_heading = entry.get("supercategory") == "none" and entry["name"] in parents
        if (number in used or not is_heading) and names.setdefault(number, name) != name:
            raise ValueError(f"two categories have the id {number}")
    return names


def _shape(note: dict[str, Any], label: str) -> Shape:
    if outline := note.get("segmentation"):
        if not isinstance(outline, tuple):
            raise ValueError(f"annotation {note.get('id')} has neither polygons nor run lengths")
        is_crowd = note.get("iscrowd") in (1, "1")
        return Shape(label, outline[0], outline[1], _CROWDS if is_crowd else _OBJECTS)
    left, top, width, height = map(float, note["bbox"])
    corners = box_corners(left, top, left + width, top + height)
    return Shape(IGNORED, "polygons", (floats(corners),), _BOXES, is_box=True)
