"""A predictor's file: its header, its weights in safetensors, and the model that they rebuild."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastai_ext.base.files import Signature
from fastai_ext.base.limits import LARGEST_HEADER, SPARE_TENSORS, SPARE_VALUES, TIMES_THE_FILE
from fastai_ext.errors import (
    CheckpointError,
    FastaiExtError,
    InputError,
    MissingFileError,
    cause_of,
    printable,
)
from fastai_ext.inference.averaging import Ensemble
from fastai_ext.inference.header import METADATA_KEY, Header, decode_header, encode_header
from fastai_ext.inference.onnx.file import ONNX_FILE, OnnxScorer, is_onnx
from fastai_ext.models.architectures import build_from_spec
from fastai_ext.models.spec import ModelSpec
from fastai_ext.models.weights import load_weights

__all__ = [
    "EXPORTED_FILE",
    "SAFETENSORS_FILE",
    "encode_predictor",
    "read_header",
    "read_predictor",
    "read_weights",
    "rebuild",
    "rebuild_members",
]

SAFETENSORS_FILE = Signature(rb'\A.{8}\{"__metadata__":\{"%s":' % METADATA_KEY.encode())
EXPORTED_FILE = Signature(SAFETENSORS_FILE.mark + b"|" + ONNX_FILE.mark)
_REMEDY = "Export the predictor again."
_FACTORIES = {
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.eye),
    *(torch.rand, torch.randn, torch.arange, torch.linspace),
}


def encode_predictor(header: Header, state: Mapping[str, Tensor]) -> bytes:
    """Return the contents of a safetensors file with the weights `state`."""
    tensors = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }
    return safetensors.torch.save(tensors, {METADATA_KEY: encode_header(header)})


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    """Give a file's name for messages, and turn a failure to read it into a `CheckpointError`."""
    name = printable(str(path))
    if not os.path.isfile(path):
        raise MissingFileError(f"There is no predictor at {name}. Check the path.")
    try:
        yield name
    except CheckpointError:
        raise
    except (safetensors.SafetensorError, LookupError, ValueError, TypeError, RuntimeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise CheckpointError(
            f"{name} is damaged, or is not a predictor ({printable(cause[:300])}). Write one with "
            "Predictor.save or fastai-ext export."
        ) from error


def read_header(path: Path) -> Header:
    """Return the card and the spec in a safetensors or an ONNX file, and build no torch model.

    Raises:
        CheckpointError: The file is missing, damaged or of a newer format.
        InputError: It is ONNX, and onnxruntime is missing.
    """
    if is_onnx(path):
        return OnnxScorer.open(path.read_bytes(), str(path)).header
    # safetensors' own reader can't open a name that isn't UTF-8.
    with _reading(path) as name, path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > LARGEST_HEADER:
            raise ValueError(f"it has no header of up to {LARGEST_HEADER:,} bytes")
        return decode_header(json.loads(file.read(length))["__metadata__"][METADATA_KEY], name)


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the state dict in a safetensors file.

    Raises:
        CheckpointError: The file is missing or damaged.
    """
    with _reading(path):
        return safetensors.torch.load(path.read_bytes())  # a mapped file can't be renamed


class _Budget(TorchFunctionMode):
    """Sizes each new tensor on the meta device, and raises before one goes past the budget.

    A whole build on that device would run forever for a billion layers, and fails for a model
    that reads a tensor's values.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.tensors = TIMES_THE_FILE * len(tensors) + SPARE_TENSORS
        self.values = TIMES_THE_FILE * sum(map(Tensor.numel, tensors.values())) + SPARE_VALUES

    @property
    def is_spent(self) -> bool:
        return min(self.tensors, self.values) < 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            self.tensors -= 1
            self.values -= func(*args, **kwargs | {"device": "meta"}).numel()
            if self.is_spent:
                raise InputError("The model is too large.")
        return func(*args, **kwargs)


def rebuild(path: Path, spec: ModelSpec, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Return the model of the file `path`, in no more memory than its tensors account for.

    Raises:
        CheckpointError: `spec` can't be built, or isn't the model that `tensors` belong to.
    """
    budget, start = _Budget(tensors), f"The header of {printable(str(path))} describes a model"
    try:
        # Loading must not disturb a seeded program.
        with torch.random.fork_rng(devices=[]), budget:
            model = build_from_spec(spec)
    except Exception as error:  # the options reach other libraries, which fail in any way
        if budget.is_spent:
            raise CheckpointError(f"{start} far larger than its tensors. {_REMEDY}") from error
        # Our own errors have their remedy, such as a package to install.
        cause = error if isinstance(error, FastaiExtError) else f"{cause_of(error)}. {_REMEDY}"
        raise CheckpointError(f"{start} that can't be built: {printable(str(cause))}") from error
    try:
        load_weights(model, tensors)
    except CheckpointError as error:
        raise CheckpointError(f"{start} other than that of its tensors. {error}") from error
    return model


def rebuild_members(path: Path, header: Header, tensors: Mapping[str, Tensor]) -> Ensemble:
    """Do as `rebuild`, for a file of several models."""
    models = []
    for place, member in enumerate(header.members):
        if member.spec is None:
            raise CheckpointError(
                f"{printable(str(path))} averages models of your own. Build them, and pass a "
                "torch.nn.ModuleList of them as model=."
            )
        start = f"{place}."
        own = {key.removeprefix(start): it for key, it in tensors.items() if key.startswith(start)}
        models.append(rebuild(path, member.spec, own))
    return Ensemble(models, [member.preprocessing for member in header.members])


def read_predictor(path: Path) -> tuple[Header, dict[str, Tensor]]:
    """Return both parts of a safetensors file."""
    return read_header(path), read_weights(path)
