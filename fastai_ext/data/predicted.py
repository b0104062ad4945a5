"""Tell the polygons and the table of areas that `predict` wrote, and whether they were edited."""

import re
import zlib
from pathlib import Path

from fastai_ext.data.listing import PREDICTION_SIGNATURE

__all__ = ["SIGNED", "checksum_path", "has_signature", "is_untouched", "sign", "signature_of"]

SIGNED = re.compile(rf"{PREDICTION_SIGNATURE}, crc32 \w{{8}}".encode())


def signature_of(content: bytes | memoryview) -> str:
    """Return the comment that says that we wrote exactly this."""
    return f"{PREDICTION_SIGNATURE}, crc32 {zlib.crc32(content):08x}"


def sign(text: bytes) -> bytes:
    """Add to the first `PREDICTION_SIGNATURE` in a file's text the checksum of that text."""
    return text.replace(PREDICTION_SIGNATURE.encode(), signature_of(text).encode(), 1)


def has_signature(text: bytes) -> bool:
    """Return whether a text began as a prediction. LabelMe keeps the comment when it saves."""
    return SIGNED.search(text) is not None


def is_untouched(text: bytes) -> bool:
    """Return whether a text is just as `sign` returned it."""
    return has_signature(text) and text == sign(SIGNED.sub(PREDICTION_SIGNATURE.encode(), text, 1))


def checksum_path(table: Path) -> Path:
    """Return the hidden file with a table's signature. A comment would trouble CSV readers."""
    return table.with_name(f".{table.name}.crc")
