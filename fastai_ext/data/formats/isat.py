"""ISAT's JSON file for each image, as "ISAT with Segment Anything" saves it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from fastai_ext.base.tables import read_text
from fastai_ext.data.formats.annotated import Annotations, Shape, class_name, stated_size
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.rasterize.drawing import floats
from fastai_ext.data.rasterize.index import reading

__all__ = ["knows", "read"]


def knows(path: Path, sample: str) -> bool:
    """Return whether a file is ISAT's, given a sample of its text."""
    keys = (r'"description"\s*:\s*"ISAT"', r'"objects"\s*:')
    return path.suffix.lower() == ".json" and all(re.search(key, sample) for key in keys)


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the files. A higher layer is on top, and a hole is a shape of `__background__`."""
    for path in files:
        with reading(path):
            content, shapes = json.loads(read_text(path)), []
            for item in sorted(content["objects"], key=lambda item: float(item.get("layer") or 0)):
                if len(points := item["segmentation"]) < 3:
                    found.skipped["line"] += 1
                else:
                    shapes.append(Shape(class_name(item["category"]), "rings", (floats(points),)))
            # ISAT goes by the file's own name, so the one inside may be from before a renaming.
            about = content["info"]
            name = path.stem + PureWindowsPath(about.get("name") or "").suffix
            split = found.finder.split_of(path)
            name = name if found.finder.find(name, path, split) else path.stem
            size = stated_size(about.get("height"), about.get("width"))
            found.add(path, name, split, shapes, size)
    return found.layout(files, lists_images=False)
