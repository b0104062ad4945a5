"""Tell whether a finished run's files are still as they were written."""

import hashlib
from pathlib import Path

from fastai_ext.checkpoints.format import read_checkpoint
from fastai_ext.errors import CheckpointError
from fastai_ext.inference.predictor_file import read_predictor

__all__ = ["file_hash", "finding_on", "is_intact"]

_ENDINGS = {".html": b"</html>", ".png": b"IEND\xaeB`\x82", ".csv": b"\r\n"}


def file_hash(path: Path) -> str:
    """Return a short hash of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def finding_on(path: Path) -> str:
    """Say what is wrong with a file that isn't intact."""
    return f"{path} is {'damaged or has been changed' if path.exists() else 'missing'}"


def is_intact(path: Path, written: str | None) -> bool:
    """Compare a file with the hash that was `written`. Early runs have none, so go by its form."""
    if not path.is_file():
        return False
    if written is not None:
        return file_hash(path) == written
    if path.suffix in _ENDINGS:
        return path.read_bytes().endswith(_ENDINGS[path.suffix])
    try:
        read_checkpoint(path) if path.suffix == ".pth" else read_predictor(path)
    except CheckpointError:
        return False
    return True
