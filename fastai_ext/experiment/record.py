"""run.json: its shape, and the versions and the command of each start."""

import json
import platform
import re
import shlex
import subprocess
import sys
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal
from zlib import crc32

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fastai_ext import __version__
from fastai_ext.errors import CheckpointError, cause_of
from fastai_ext.imaging.decoding import PixelType

__all__ = ["FORMAT", "describe_start", "last_place", "read_record", "record_text", "versions"]

FORMAT = 1
_LIBRARIES = ("fastai", "fastprogress", "torch", "torchvision", "timm", "numpy", "pandas", "Pillow")
_SUMMED = ("classes", "palette", "config", "backbone")


class _Shape(BaseModel):
    """The entries of run.json. Those with a default came after the first release."""

    model_config = ConfigDict(strict=True)

    format: int
    classes: Annotated[list[Any], Field(min_length=1)]
    palette: list[Annotated[list[int], Field(min_length=3, max_length=3)]]
    starts: list[dict[str, Any]]
    settings: dict[str, Any] = {}
    label_options: dict[str, Any] = {}
    backbone: dict[Literal["backbone", "backbone_options"], Any] = {}  # a hub's, as timm builds it
    pixel_type: PixelType | None = None  # of images that are deeper than a byte
    source_size: int | None = None  # the images' shorter side, if all have one size
    folder: str = ""  # where the run was, at its last start
    config: str = ""  # a copy of config.yaml
    results: dict[str, str | None] | None = None  # their hashes, once the run is finished


def versions() -> dict[str, str]:
    """Return the versions of Python, the pack and the libraries that shape its results."""
    own = {"python": platform.python_version(), "fastai_ext": __version__}
    return own | {name: version(name) for name in _LIBRARIES}


def _git_commit() -> str | None:
    """Return the working directory's commit, or None outside git."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None


def describe_start() -> dict[str, Any]:
    """Return this process's entry in "starts"."""
    return {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(sys.argv),
        "directory": str(Path.cwd()),
        "git_commit": _git_commit(),
        "versions": versions(),
    }


def last_place(record: dict[str, Any]) -> Path | None:
    """Return where the run was at its last start. An early run only has that in its command."""
    if "folder" in record:
        return Path(record["folder"])
    start = (record.get("starts") or [{}])[-1]
    out = re.search(r" '?--out[= ]('[^']*'|[^ ']+)", str(start.get("command")))
    return out and Path(str(start.get("directory")), out[1].strip("'"))


def _checksum(record: dict[str, Any]) -> int:
    return crc32(json.dumps([record.get(key) for key in _SUMMED]).encode())


def record_text(record: dict[str, Any]) -> str:
    """Return the text that `read_record` reads."""
    return json.dumps(record | {"checksum": _checksum(record)}, indent=2) + "\n"


def read_record(path: Path) -> dict[str, Any]:
    """Read and check a run.json.

    Raises:
        ValueError: It is missing or damaged. The message says which, and names it.
        CheckpointError: It is of a newer format.
    """
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    try:
        record = json.loads(path.read_bytes())
        if not isinstance(record, dict) or type(record.get("format")) is not int:
            raise ValueError("it has no format number")
        if record["format"] > FORMAT:
            raise CheckpointError(
                f"{path} has run format {record['format']}, and this fastai_ext reads up to "
                f"format {FORMAT}. Upgrade fastai_ext."
            )
        _Shape.model_validate(record)
        if record.get("checksum", _checksum(record)) != _checksum(record):
            raise ValueError("it fails its checksum")
    except ValidationError as error:
        entry = "".join(map(str, error.errors()[0]["loc"][:1]))
        raise ValueError(f'{path} is damaged (its "{entry}" entry is wrong)') from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({cause_of(error)})") from None
    return record
