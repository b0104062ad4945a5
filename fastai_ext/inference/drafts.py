"""Write predictions as polygons to correct: a LabelMe file for each image, or one COCO file."""

import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastai_ext.base.files import Signature, locked, remove_leftovers, write_bytes, write_text
from fastai_ext.data.classes import background_of
from fastai_ext.data.drafts import RECORD_KEY, RECORD_NAME, DraftRecord, marked
from fastai_ext.data.formats.annotated import IGNORED, class_name
from fastai_ext.data.listing import PREDICTION_SIGNATURE
from fastai_ext.data.predicted import is_untouched, shapes_note, sign
from fastai_ext.data.scan import count_values
from fastai_ext.errors import InputError, printable
from fastai_ext.imaging.card import ModelCard
from fastai_ext.inference.outlines import (
    AROUND_PIXELS,
    THROUGH_PIXELS,
    Convention,
    Outline,
    outline_regions,
)

__all__ = ["DRAFT", "CocoDraft", "add_coco", "coco_draft", "earlier_coco", "encode_labelme"]

_LABELME_VERSION = "5.0.0"  # of the file's form; older programs refuse a file without one


def _check(path: Path) -> str | None:
    return None if is_untouched(path.read_bytes()) else "was edited after it was predicted"


DRAFT = Signature(PREDICTION_SIGNATURE.encode(), _check, reach=-1)  # LabelMe moves it to the end


def _labels(classes: Sequence[object]) -> list[str]:
    """Return the classes' names, with the id added to any that a reader couldn't tell apart."""
    labels, taken = [], {IGNORED}
    for index, label in enumerate(map(str, classes)):
        while not label.strip() or class_name(label) in taken:
            label += f" ({index})"
        labels.append(label)
        taken.add(class_name(label))
    return labels


def _drawn(labels: list[str], overlapping: bool) -> dict[int, str]:
    """Return the classes that get shapes, by their ids."""
    background = None if overlapping else background_of(labels)
    return {index: label for index, label in enumerate(labels) if index != background}


def _shapes(
    mask: np.ndarray, labels: list[str], convention: Convention
) -> list[tuple[str, Outline]]:
    """Outline `(H,W)` class ids or `(C,H,W)` of 0 and 1. Any other value is no-data."""
    drawn = _drawn(labels, overlapping := mask.ndim == 3)
    present = drawn if overlapping else count_values(mask)[0].tolist()
    shapes = [
        (drawn[index], outline)
        for index in present
        if index in drawn
        for outline in outline_regions(
            mask[index] == 1 if overlapping else mask == index, convention
        )
    ]
    # The later is on top, and the smaller has more to lose to a neighbour's error.
    return sorted(shapes, key=lambda shape: -shape[1].area)


def _path_from(file: Path, image: Path) -> str:
    # The system follows ".." from where a folder really is, whatever link led there.
    image_folder, folder = (os.path.realpath(path.parent) for path in (image, file))
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        image_folder = os.path.relpath(image_folder, folder)
    return Path(image_folder, image.name).as_posix()


def encode_labelme(
    mask: np.ndarray, classes: Sequence[str], image: Path, path: Path, *, note: str = ""
) -> bytes:
    """Return the LabelMe file of a mask, which will lie at `path` and name `image`.

    The mask is `(H,W)`, or `(C,H,W)` where classes overlap. `note` is added to the file's comment.
    """
    labels = _labels(classes)
    shapes: list[dict[str, Any]] = [
        {
            "label": label,
            "points": outline.points.tolist(),
            "group_id": None,
            "shape_type": "polygon",
            "flags": {},
        }
        for label, outline in _shapes(mask, labels, THROUGH_PIXELS)
    ]
    content: dict[str, Any] = {
        "comment": PREDICTION_SIGNATURE + shapes_note(shapes) + note,
        "version": _LABELME_VERSION,
        "flags": {},
        "imagePath": _path_from(path, image),
        "imageData": None,
        "imageHeight": mask.shape[-2],
        "imageWidth": mask.shape[-1],
        "shapes": shapes,
        "classes": labels,
        "overlapping": mask.ndim == 3,
    }
    return sign(json.dumps(content).encode())


class CocoDraft(NamedTuple):
    """An image's path from the COCO file's folder, and its records there, but for their ids."""

    path: str
    image: dict[str, Any]
    annotations: list[dict[str, Any]]


def _categories(card: ModelCard) -> dict[str, int]:
    drawn = _drawn(_labels(card.classes), card.overlapping)
    return {label: number for number, label in enumerate(drawn.values(), 1)}


def coco_draft(
    mask: np.ndarray, card: ModelCard, image: Path, mask_path: Path, file: Path
) -> CocoDraft:
    """Return what the COCO `file` is to say of an image, whose mask lies at `mask_path`."""
    shapes, categories = _shapes(mask, _labels(card.classes), AROUND_PIXELS), _categories(card)
    polygons = marked([(class_name(label), outline.points.ravel()) for label, outline in shapes])
    annotations = [
        {
            "category_id": categories[label],
            "segmentation": [polygon],  # an array, as Python's floats take four times the room
            "area": area,
            "bbox": _box(points),
            "iscrowd": 0,
        }
        for (label, (points, area)), polygon in zip(shapes, polygons, strict=True)
    ]
    # An editor knows an image by its name within the folder that was predicted.
    name = mask_path.with_name(image.name).relative_to(file.parent).as_posix()
    record = {"file_name": name, "height": mask.shape[-2], "width": mask.shape[-1]}
    return CocoDraft(_path_from(file, image), record, annotations)


def _box(points: np.ndarray) -> list[float]:
    corner = np.floor(points.min(0))
    return [*corner.tolist(), *(np.ceil(points.max(0)) - corner).tolist()]


def _key(name: str | Path) -> str:
    """Return what an image's name shares with its mask's."""
    return Path(name).with_suffix("").as_posix()


def earlier_coco(file: Path, card: ModelCard, masks: Collection[Path]) -> list[CocoDraft]:
    """Return the drafts that an unchanged COCO file keeps, if it gets those of `masks`.

    Raises:
        InputError: It has drafts of other images, with other classes.
    """
    if not (os.path.isfile(file) and (text := file.read_bytes())):
        return []
    content = json.loads(text)
    record = DraftRecord(**content["info"][RECORD_KEY])
    if (record.classes, record.overlapping) != (_labels(card.classes), card.overlapping):
        if {*map(_key, record.images)} <= {_key(mask.relative_to(file.parent)) for mask in masks}:
            return []
        remedy = "Move it, or write to another place."
        raise InputError(printable(f"{file} has the drafts of a model of other classes. {remedy}"))
    drafts = {
        image["id"]: CocoDraft(record.images[image["file_name"]], image, [])
        for image in content["images"]
    }
    for annotation in content["annotations"]:
        drafts[annotation["image_id"]].annotations.append(annotation)
    return [*drafts.values()]


def add_coco(file: Path, card: ModelCard, masks: Collection[Path], new: list[CocoDraft]) -> None:
    """Write the drafts of those `masks` that were predicted, and keep other commands' drafts.

    Raises:
        InputError: The file was edited in the meantime.
    """
    with locked(file):
        if finding := DRAFT.objection(file):
            raise InputError(printable(f"{file} {finding}. Move it, and predict again."))
        every = [*earlier_coco(file, card, masks), *new]
        drafts = {_key(draft.image["file_name"]): draft for draft in every}.values()
        paths = {draft.image["file_name"]: draft.path for draft in drafts}
        record = DraftRecord(_labels(card.classes), card.overlapping, paths)._asdict()
        images, annotations = [], list[dict[str, Any]]()
        for image_id, draft in enumerate(drafts, 1):
            images.append(draft.image | {"id": image_id})
            for annotation in draft.annotations:
                annotations.append(annotation | {"id": len(annotations) + 1, "image_id": image_id})
        content = {
            "info": {"description": PREDICTION_SIGNATURE, RECORD_KEY: record},
            "licenses": [],
            "categories": [
                {"id": number, "name": label, "supercategory": ""}
                for label, number in _categories(card).items()
            ],
            "images": images,
            "annotations": annotations,
        }
        remove_leftovers(file, copy := file.with_name(RECORD_NAME))
        write_text(copy, json.dumps(record))
        write_bytes(file, sign(json.dumps(content, default=np.ndarray.tolist).encode()))
