"""run.json: its entries, and the migration from its earlier format."""

import json
import platform
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fastai_ext import __version__
from fastai_ext.base.tables import read_text
from fastai_ext.config.load import as_json, config_from, values_of
from fastai_ext.config.migrations import is_complete
from fastai_ext.config.schema import KEYS, Config
from fastai_ext.config.yaml_text import parse_yaml, read_yaml
from fastai_ext.data.manifest import Manifest
from fastai_ext.errors import CheckpointError, ConfigError, cause_of
from fastai_ext.imaging.decoding import PixelType
from fastai_ext.imaging.palette import Palette
from fastai_ext.inference.predictor_file import read_predictor
from fastai_ext.runs.folder import RunFolder, file_hash

__all__ = ["Record", "Start", "versions"]

FORMAT = 2
_LIBRARIES = ("fastai", "fastprogress", "torch", "torchvision", "timm", "numpy", "pandas", "Pillow")


def versions() -> dict[str, str]:
    """Return the versions of Python, the pack and the libraries that shape its results."""
    own = {"python": platform.python_version(), "fastai_ext": __version__}
    return own | {name: version(name) for name in _LIBRARIES}


class Start(BaseModel):
    """One process that trained or repaired a run."""

    time: str
    command: str
    directory: str
    git_commit: str | None  # of the working directory
    versions: dict[str, str]

    @classmethod
    def now(cls) -> "Start":
        """Describe this process."""
        git, commit = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"], None
        with suppress(FileNotFoundError, subprocess.CalledProcessError):  # outside git
            commit = subprocess.run(git, capture_output=True, text=True, check=True).stdout.strip()
        return cls(
            time=datetime.now().astimezone().isoformat(timespec="seconds"),
            command=shlex.join(sys.argv),
            directory=str(Path.cwd()),
            git_commit=commit,
            versions=versions(),
        )


class Record(BaseModel):
    """What a run stores beside its checkpoints."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    starts: list[Start]
    folder: str  # where the run was, at its last start
    # The plan:
    config: str  # a copy of config.yaml
    settings: dict[str, Any]
    reasons: dict[str, str]
    backbone: dict[Literal["backbone", "backbone_options"], Any] = {}  # a hub's, as timm builds it
    # The data:
    manifest: Manifest | None  # None with `data.custom`, and until a migrated run opens its data
    labels: Any = Field(default=None, exclude=True)  # what format 1 had in its place
    classes: list[str]
    palette: Palette
    ignore_index: int | Literal["auto"] = "auto"
    overlapping: bool = False
    channel_files: bool = False  # whether an image has a file for each band
    pixel_type: PixelType | None = None  # of images that are deeper than a byte
    source_size: int | None = None  # the images' shorter side, if all have one size
    # The hash of each result, once the run is finished:
    results: dict[str, str] | None

    def written_config(self, folder: RunFolder) -> Config:
        """Return the copy of the config, with the paths that it had at the last start."""
        return config_from(parse_yaml(self.config, str(folder.record)), folder.config)

    def to_json(self) -> str:
        """Return the text of run.json. pydantic's own JSON fails on a path that isn't UTF-8."""
        return json.dumps(as_json(self.model_dump()), indent=2) + "\n"

    @classmethod
    def read(cls, folder: RunFolder) -> "Record":
        """Read a run.json of any format.

        Raises:
            ValueError: It is missing or damaged. The message says which.
            CheckpointError: It is of a newer format.
        """
        if not folder.record.is_file():
            raise ValueError("is missing")
        try:
            entries = json.loads(folder.record.read_bytes())
            if entries["format"] > FORMAT:
                raise CheckpointError(
                    f"{folder.record} has run format {entries['format']}, and this fastai_ext "
                    f"reads up to format {FORMAT}. Upgrade fastai_ext."
                )
            is_old = entries["format"] == 1
            return cls.model_validate(_from_format_1(entries, folder) if is_old else entries)
        except ValidationError as error:
            entry = error.errors()[0]["loc"][0]
            raise ValueError(f'is damaged (its "{entry}" entry is wrong)') from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"is damaged ({cause_of(error)})") from None

    @classmethod
    def salvaged(cls, folder: RunFolder) -> "Record":
        """Return what the other files tell of a run that has lost its run.json: no classes."""
        lost: dict[str, Any] = {"starts": [], "classes": [], "palette": []}
        return cls.model_validate(_from_format_1(lost, folder))


def _from_format_1(entries: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """The first release stored only the classes, the palette and the starts."""
    entries = entries | {"format": FORMAT, "manifest": None, "reasons": {}}
    entries["settings"] = {
        key: it for key, it in entries.get("settings", {}).items() if key in KEYS
    }
    if "config" not in entries:
        entries |= _plan_in_config_file(folder)
    if "folder" not in entries:
        start = (entries["starts"] or [{"command": ""}])[-1]
        out = re.search(r" '?--out[= ]('[^']*'|[^ ']+)", start["command"])
        place = Path(start["directory"], out[1].strip("'")) if out else folder.path.absolute()
        entries["folder"] = str(place)
    had_finished = folder.predictor.exists() or folder.report.exists()
    if (known := entries.get("results", {} if had_finished else None)) is None:
        return entries | {"results": None}
    results = {path.name: known.get(path.name) or _hash_if_whole(path) for path in folder.hashed}
    return entries | {"results": results}


def _plan_in_config_file(folder: RunFolder) -> dict[str, Any]:
    """Take config.yaml for the plan, unless it is damaged."""
    try:
        raw = read_yaml(folder.config) if folder.config.is_file() else None
        values = values_of(config_from(raw, folder.config))
    except ConfigError:
        raw = None
    if not is_complete(raw):
        return {"config": "", "settings": {}}
    # What the user set is unknown. Once there is a model, a command may leave out any key.
    given = {"precision": values["precision"]} if folder.has_model() else values
    return {"config": read_text(folder.config), "settings": as_json(given)}


def _hash_if_whole(path: Path) -> str:
    """Take a result that has no hash for what was written, unless it is missing or unreadable."""
    try:
        if path.suffix == ".safetensors":
            read_predictor(path)
    except CheckpointError:
        return "lost"
    return file_hash(path) or "lost"
