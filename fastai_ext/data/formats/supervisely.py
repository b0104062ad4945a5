"""Supervisely's projects: meta.json, and for each data set the folders img and ann."""

import base64
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastai_ext.base.limits import MOST_PIXELS
from fastai_ext.base.tables import read_text
from fastai_ext.data.formats.annotated import IGNORED, Annotations, Shape, class_name, stated_size
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.rasterize.drawing import floats
from fastai_ext.data.rasterize.index import reading

__all__ = ["knows", "read"]

_AREAS = ("bitmap", "alpha_mask", "polygon", "any")


def knows(path: Path, sample: str) -> bool:
    """Return whether a file annotates one image for Supervisely, given a sample of its text."""
    keys = (r'"objects"\s*:\s*\[', r'"size"\s*:\s*\{', r'"classTitle"|"objects"\s*:\s*\[\s*\]')
    is_image = path.suffix.lower() == ".json" and '"framesCount"' not in sample
    return is_image and all(re.search(key, sample) for key in keys)


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the files. The classes that can have an area are in the order of meta.json."""
    for meta in found.files_above(files, "meta.json"):
        with reading(meta):
            classes = json.loads(read_text(meta)).get("classes", [])
            found.declared += [class_name(it["title"]) for it in classes if it["shape"] in _AREAS]
            found.class_files.append(meta)
    for path in files:
        with reading(path):
            content, shapes = json.loads(read_text(path)), []
            for item in content["objects"]:
                # Early exports name no geometry.
                kind = item.get("geometryType") or _geometry(item)
                if shape := _shape(kind, item):
                    shapes.append(shape)
                else:
                    found.skipped[kind] += 1
            size = stated_size(content["size"]["height"], content["size"]["width"])
            found.add(path, f"../img/{path.stem}", found.finder.split_of(path), shapes, size)
    return found.layout(files, lists_images=False)


def _geometry(item: dict[str, Any]) -> str:
    if item.get("bitmap"):
        return "bitmap"
    return {1: "point", 2: "rectangle"}.get(len(item["points"]["exterior"]), "polygon")


def _shape(kind: str, item: dict[str, Any]) -> Shape | None:
    label = class_name(item["classTitle"])
    if kind in ("bitmap", "alpha_mask"):
        bitmap = item.get("bitmap") or item[kind]
        left, top = map(int, bitmap["origin"])
        return Shape(label, "cutout", ((top, left), _png(base64.b64decode(bitmap["data"]))))
    if kind == "polygon":
        rings = [item["points"]["exterior"], *item["points"].get("interior", ())]
        return Shape(label, "rings", tuple(map(floats, rings)))
    if kind == "rectangle":  # a detection's box, which often lies around the object's outline
        corners = floats(np.sort(item["points"]["exterior"], axis=0))
        return Shape(IGNORED, "pillow", ("box", corners), -1, is_box=True)
    return None


def _png(content: bytes) -> bytes:
    if content.startswith(b"\x89PNG"):  # the web editor may leave out the second compression
        return content
    try:
        return zlib.decompressobj().decompress(content, MOST_PIXELS)
    except zlib.error as error:
        raise ValueError(f"a bitmap can't be unpacked: {error}") from error
