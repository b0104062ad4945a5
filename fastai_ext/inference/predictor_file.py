"""The predictor's file format: safetensors, with a JSON header."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, get_args

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from fastai_ext.base.devices import Precision
from fastai_ext.base.limits import (
    LARGEST_HEADER,
    LARGEST_SIZE,
    LONGEST_NAME,
    MOST_BANDS,
    MOST_CLASSES,
)
from fastai_ext.errors import CheckpointError, InputError, MissingFileError, printable
from fastai_ext.imaging.decoding import PixelType
from fastai_ext.imaging.palette import Palette
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.inference.decision import check_threshold
from fastai_ext.models.architectures import ARCHITECTURES
from fastai_ext.models.catalogue import without_sources
from fastai_ext.models.spec import ModelSpec

__all__ = [
    "METADATA_KEY",
    "PIXEL_TYPES",
    "Header",
    "decode_header",
    "encode_predictor",
    "is_predictor",
    "read_predictor",
]

FORMAT = 4  # 2 brought levels, 3 a threshold, and 4 the switches among the weights
METADATA_KEY = "fastai_ext"

PIXEL_TYPES = get_args(PixelType)
_OPTIONAL = ("threshold", "threshold_tuned_on", "label_options", "pixel_type", "precision")

_Number = Annotated[float, Field(ge=-1e18, le=1e18)]  # a ratio of two must fit float32
_PerBand = Annotated[list[_Number], Field(min_length=1, max_length=MOST_BANDS)]
_Range = Annotated[list[float], Field(min_length=2, max_length=2)]
_Colour = Annotated[list[Annotated[float, Field(ge=0, le=255)]], Field(min_length=3, max_length=3)]


class _StoredPreprocessing(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    mean: _PerBand
    std: _PerBand
    gain: _Number
    bgr: bool | int
    size: Annotated[float, Field(ge=1, le=LARGEST_SIZE)] | None
    window: Annotated[int, Field(ge=1, le=LARGEST_SIZE)] | None = None
    levels: list[_Range] | None = None
    rgb_only: bool | int = True
    source_size: Annotated[int, Field(ge=1)] | None = None


class _StoredHeader(BaseModel):
    """The types and ranges in a header. An architecture's options are checked by building it."""

    model_config = ConfigDict(strict=True)

    model: str
    classes: Annotated[list[str | float], Field(min_length=1, max_length=MOST_CLASSES)]
    palette: Annotated[list[_Colour], Field(max_length=MOST_CLASSES)]
    preprocessing: _StoredPreprocessing
    threshold: float | None = None
    threshold_tuned_on: Annotated[str, Field(max_length=LONGEST_NAME)] | None = None
    label_options: dict[str, Any] | None = None
    pixel_type: PixelType | None = None
    precision: Precision | None = None


@dataclass(frozen=True)
class Header:
    """All that a predictor file holds besides the weights. `model_name` is only for messages."""

    model_name: str
    spec: ModelSpec | None
    classes: list[str]
    palette: Palette
    preprocessing: Preprocessing
    threshold: float | None = None
    threshold_tuned_on: str | None = None
    label_options: dict[str, Any] | None = None
    pixel_type: str | None = None
    precision: Precision | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values. The spec is under its architecture's name, and no path is kept."""
        specs: dict[str, Any] = {}
        if (spec := self.spec) is not None:
            specs[spec.architecture] = {
                **without_sources(spec.options),
                "n_classes": spec.n_classes,
            }
            if spec.in_channels != 3:
                specs[spec.architecture]["in_channels"] = spec.in_channels
        optional = {key: getattr(self, key) for key in _OPTIONAL}
        optional["label_options"] = self.label_options and _without_paths(self.label_options)
        return {
            "format": FORMAT,
            "model": self.model_name,
            **specs,
            "classes": self.classes,
            "palette": self.palette,
            "preprocessing": asdict(self.preprocessing),
            **{key: value for key, value in optional.items() if value is not None},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Header":
        """Invert `to_dict`. An architecture that isn't in the table gives no spec."""
        spec = None
        for architecture in ARCHITECTURES:
            if stored.get(architecture) is not None:
                options = dict(stored[architecture])
                n_classes, bands = options.pop("n_classes"), options.pop("in_channels", 3)
                spec = ModelSpec(architecture, n_classes, options, bands)
        settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in stored["preprocessing"].items()
        }
        settings.setdefault("rgb_only", True)
        palette = [tuple(colour) for colour in stored["palette"]]
        optional = {key: stored.get(key) for key in _OPTIONAL}
        return cls(
            stored["model"], spec, stored["classes"], palette, Preprocessing(**settings), **optional
        )


def _without_paths(label_options: dict[str, Any]) -> dict[str, Any]:
    """Keep a folder's name only where it is one within the data set."""

    def is_path(key: str, value: Any) -> bool:
        path = PureWindowsPath(str(value))  # which reads both kinds of slash
        is_outside = path.anchor or ".." in path.parts or str(value).startswith("~")
        return key in ("data.images", "data.masks") and bool(is_outside)

    settings = label_options.get("settings", {}).items()
    return label_options | {"settings": {key: it for key, it in settings if not is_path(key, it)}}


def encode_predictor(header: Header, state: Mapping[str, Tensor]) -> bytes:
    """Return the contents of a predictor file with the weights `state`."""
    tensors = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }
    return safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(header.to_dict())})


def is_predictor(path: Path) -> bool:
    """Return whether a file is a saved predictor, or the start of one."""
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__":{"%s":' % METADATA_KEY.encode())


def _header_text(path: Path) -> str:
    """Read the header alone. safetensors' own reader can't open a name that isn't UTF-8."""
    with path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > LARGEST_HEADER:
            raise ValueError(f"it has no header of up to {LARGEST_HEADER:,} bytes")
        return json.loads(file.read(length))["__metadata__"][METADATA_KEY]


def decode_header(text: str, name: str) -> Header:
    """Check and return the header of the file `name`.

    Raises:
        CheckpointError: It is of a newer format.
        LookupError, TypeError, ValueError: It is damaged.
    """
    stored = json.loads(text)
    if not stored["format"] <= FORMAT:
        raise CheckpointError(
            f"{name} has predictor format {stored['format']}, and this fastai_ext reads up to "
            f"format {FORMAT}. Upgrade fastai_ext."
        )
    try:
        _StoredHeader.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    header = Header.from_dict(stored)
    spec, std, bands = header.spec, header.preprocessing.std, header.preprocessing.bands
    if len(std) != bands or min(map(abs, std)) < 1e-18:
        raise ValueError("std must have a number other than 0 for each mean")
    n_classes = len(header.classes)  # two may have one logit
    if spec and (max(spec.n_classes, min(n_classes, 2)), spec.in_channels) != (n_classes, bands):
        raise ValueError(
            f"its model is not for its {len(header.classes)} classes and {bands} bands"
        )
    try:
        check_threshold(header.threshold, header.classes)
    except InputError:
        raise ValueError("its threshold is no probability for two classes") from None
    return header


def read_predictor(path: Path) -> tuple[Header, dict[str, Tensor]]:
    """Return the header and the weights of a predictor file.

    Raises:
        CheckpointError: The file is missing, damaged or of a newer format.
    """
    name = printable(str(path))
    if not os.path.isfile(path):
        raise MissingFileError(f"There is no predictor at {name}. Check the path.")
    try:
        header = decode_header(_header_text(path), name)
        return header, safetensors.torch.load(path.read_bytes())  # a mapped file can't be renamed
    except CheckpointError:
        raise
    except (safetensors.SafetensorError, LookupError, ValueError, TypeError, RuntimeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise CheckpointError(
            f"{name} is damaged, or is not a predictor ({printable(cause[:300])}). Write one with "
            "Predictor.save or fastai-ext export."
        ) from error
