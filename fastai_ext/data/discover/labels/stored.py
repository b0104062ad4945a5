"""A `LabelScheme` as the plain JSON that a run keeps."""

import hashlib
import warnings
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fastai_ext.data.label_scheme import LabelScheme

__all__ = ["labels_from_json", "labels_to_json"]

_READER = TypeAdapter(LabelScheme)
_ADDED_LATER = {"palette_ids", "value_names"}


def labels_to_json(reader: LabelScheme) -> dict[str, Any]:
    """Return the reader's fields as plain values, with a hash of its class file."""
    fields = _READER.dump_python(reader, mode="json")
    sets = {"by_colour": sorted(reader.by_colour), "kinds": sorted(reader.kinds)}
    return fields | sets | {"class_file_hash": _class_file_hash(reader)}


def labels_from_json(content: Any) -> LabelScheme | None:
    """Return the stored reader, or None if the user has edited its class file since.

    Raises:
        ValueError: `content` is not what `labels_to_json` returns.
    """
    try:
        reader = _READER.validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()) from None
    if missing := {*vars(reader), "class_file_hash"} - content.keys() - _ADDED_LATER:
        raise ValueError(f"{min(missing)} is missing")
    labels = {*reader.ids.values(), *reader.colours.values()} - {None}
    if not labels or not labels <= set(range(len(reader.classes))):
        raise ValueError("their ids don't fit their classes")
    if _class_file_hash(reader) not in (None, content["class_file_hash"]):
        message = f"{reader.class_file} has changed since the run began, so it is read again."
        warnings.warn(message, stacklevel=2)
        return None
    return reader


def _class_file_hash(reader: LabelScheme) -> str | None:
    if reader.class_file is None or not Path(reader.class_file).is_file():
        return None
    return hashlib.sha256(Path(reader.class_file).read_bytes()).hexdigest()[:24]
