"""The predictor's file format: safetensors, with a JSON header."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fastai_ext.errors import CheckpointError, MissingFileError
from fastai_ext.models.architectures import ARCHITECTURES
from fastai_ext.models.spec import ModelSpec
from fastai_ext.palette import Palette
from fastai_ext.preprocessing import Preprocessing

__all__ = ["Header", "encode_predictor", "read_predictor"]

FORMAT = 2
_METADATA_KEY = "fastai_ext"


@dataclass(frozen=True)
class Header:
    """All that a predictor file holds besides the weights. `model_name` is only for messages."""

    model_name: str
    spec: ModelSpec | None
    classes: list[str]
    palette: Palette
    preprocessing: Preprocessing

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values. The spec is under its architecture's name."""
        specs: dict[str, Any] = {"upernet": None}  # format 1 always has this key
        if (spec := self.spec) is not None:
            specs[spec.architecture] = {**spec.options, "n_classes": spec.n_classes}
            if spec.in_channels != 3:
                specs[spec.architecture]["in_channels"] = spec.in_channels
        settings = asdict(self.preprocessing)
        if settings["rgb_only"] and settings["levels"] is None and settings["window"] is None:
            del settings["levels"], settings["rgb_only"], settings["window"]  # format 1 stays so
        return {
            "format": FORMAT if "levels" in settings else 1,
            "model": self.model_name,
            **specs,
            "classes": self.classes,
            "palette": self.palette,
            "preprocessing": settings,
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
        return cls(stored["model"], spec, stored["classes"], palette, Preprocessing(**settings))


def encode_predictor(header: Header, state: Mapping[str, Tensor]) -> bytes:
    """Return the contents of a predictor file with the weights `state`."""
    tensors = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }
    return safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(header.to_dict())})


def read_predictor(path: Path) -> tuple[Header, dict[str, Tensor]]:
    """Return the header and the weights of a predictor file."""
    if not path.is_file():
        raise MissingFileError(f"There is no predictor at {path}. Check the path.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads((file.metadata() or {})[_METADATA_KEY])
        tensors = safetensors.torch.load(path.read_bytes())  # a mapped file couldn't be renamed
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged, or is not a predictor ({error!r}). Write one with Predictor.save "
            "or fastai-ext export."
        ) from error
    if stored["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has predictor format {stored['format']}, and this fastai_ext reads up "
            f"to format {FORMAT}. Upgrade fastai_ext."
        )
    return Header.from_dict(stored), tensors
