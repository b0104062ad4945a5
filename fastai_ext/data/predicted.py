"""Tell the files that `predict` wrote, and whether they were edited.

Such a file has a comment: "predicted by fastai_ext, crc32 X", where X is the checksum of a mask's
pixels or of a LabelMe file's text. More checksums may follow, as ", image X" or ", shapes X".
"""

import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastai_ext.base.tables import read_text
from fastai_ext.data.listing import PREDICTION_SIGNATURE
from fastai_ext.data.pair import Decoded, Pair
from fastai_ext.data.rasterize.index import DrawnMask
from fastai_ext.errors import DataError
from fastai_ext.imaging.decoding import read_mask

__all__ = [
    "checksum_path",
    "comment_of",
    "has_signature",
    "image_note",
    "is_unchanged_mask",
    "is_unchanged_prediction",
    "is_untouched",
    "pixel_signature",
    "shapes_note",
    "sign",
    "signature_of",
]

_SIGNED = re.compile(rf"{PREDICTION_SIGNATURE}, crc32 \w{{8}}".encode())
_COMMENT = re.compile(rf"{PREDICTION_SIGNATURE}(, \w+ [0-9a-f]{{8}})*".encode())
_START, _END = 2**12, 2**15  # bytes of a file that are searched for the comment


def signature_of(content: bytes | memoryview) -> str:
    """Return the comment that says that we wrote exactly this."""
    return f"{PREDICTION_SIGNATURE}, crc32 {zlib.crc32(content):08x}"


def sign(text: bytes) -> bytes:
    """Add to the first `PREDICTION_SIGNATURE` in a file's text the checksum of that text."""
    return text.replace(PREDICTION_SIGNATURE.encode(), signature_of(text).encode(), 1)


def has_signature(text: bytes) -> bool:
    """Return whether a text began as a prediction. LabelMe keeps the comment when it saves."""
    return _SIGNED.search(text) is not None


def is_untouched(text: bytes) -> bool:
    """Return whether a text is just as `sign` returned it."""
    return has_signature(text) and text == sign(_SIGNED.sub(PREDICTION_SIGNATURE.encode(), text, 1))


def checksum_path(table: Path) -> Path:
    """Return the hidden file with a table's signature. A comment would trouble CSV readers."""
    return table.with_name(f".{table.name}.crc")


def pixel_signature(pixels: np.ndarray) -> str:
    """Return the comment for a mask's file. An editor may keep it, so it describes the pixels."""
    return signature_of(np.ascontiguousarray(pixels).data)


def image_note(photo: np.ndarray) -> str:
    """Return the part of a comment that says which image a file is of. It tells no name or path."""
    start = zlib.crc32(str(photo.shape).encode())
    return f", image {zlib.crc32(np.ascontiguousarray(photo).data, start):08x}"


def shapes_note(shapes: Iterable[Mapping[str, Any]]) -> str:
    """Return the part of a comment that describes LabelMe's shapes, however they are saved."""
    drawn = [
        (shape["label"], shape.get("shape_type"), np.array(shape["points"], float).tolist())
        for shape in shapes
    ]
    return f", shapes {zlib.crc32(json.dumps(drawn).encode()):08x}"


def comment_of(path: Path) -> str:
    """Return our comment in a file, or "" if it has none. Little of the file is read."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # decoding will report it
        return ""
    with path.open("rb") as file:
        sample = file.read(_START)
        if path.suffix.lower() == ".json":  # LabelMe moves the comment to the end
            file.seek(max(len(sample), file.seek(0, os.SEEK_END) - _END))
            sample += file.read()
    return found[0].decode() if (found := _COMMENT.search(sample)) else ""


def is_unchanged_mask(path: Path, comment: str) -> bool:
    """Return whether a mask has the pixels that its comment describes."""
    try:
        return comment.startswith(pixel_signature(read_mask(path).values))
    except DataError:  # then it isn't as we wrote it
        return False


def is_unchanged_prediction(pair: Pair) -> bool:
    """Return whether a pair's labels are those that `predict` wrote, with nothing corrected.

    Saving a file again corrects nothing. A mask of 0.1.0 has no checksum to show a correction, so
    it counts as unchanged for as long as it has the comment.
    """
    mask = pair.mask_source
    if isinstance(mask, DrawnMask) and mask.is_draft is not None:
        return mask.is_draft
    path = pair.annotation or (mask.path if isinstance(mask, Decoded) else None)
    if path is None or not (comment := comment_of(path)):
        return False
    if pair.annotation is None:
        return comment == PREDICTION_SIGNATURE or is_unchanged_mask(path, comment)
    if is_untouched(path.read_bytes()):
        return True
    # Another format's file may have taken over the comment.
    content = json.loads(read_text(path)) if path.suffix.lower() == ".json" else {}
    return "shapes" in content and shapes_note(content["shapes"]) in comment
