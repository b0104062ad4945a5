"""Load weights from the usual kinds of file, and report the keys that don't match."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from timm.models import adapt_input_conv
from torch import Tensor, nn

from fastai_ext.base.files import PathLike, load_tensors
from fastai_ext.errors import CheckpointError, MissingFileError, some
from fastai_ext.models.network import is_switch

__all__ = [
    "LoadReport",
    "load_for_other_classes",
    "load_model_or_backbone",
    "load_weights",
    "read_weights",
]

_WRAPPERS = ("model", "net", "state_dict")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # DataParallel's and torch.compile's


@dataclass(frozen=True)
class LoadReport:
    """The keys that `load_weights` loaded, and those it couldn't."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    wrong_shape: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]  # the file's, the model's

    @property
    def complete(self) -> bool:
        """Whether the weights and the model match in every key."""
        return not (self.missing or self.unexpected or self.wrong_shape)

    def __str__(self) -> str:
        shapes = [f"{key} {saved}, not {own}" for key, (saved, own) in self.wrong_shape.items()]
        kinds = {"missing": self.missing, "unexpected": self.unexpected, "wrong-shaped": shapes}
        faults = [f"{len(keys)} {kind} ({some(keys)})" for kind, keys in kinds.items() if keys]
        return "; ".join([f"{len(self.loaded)} keys fit", *faults])


def _read_hdf5(path: Path) -> dict[str, Tensor]:
    try:
        import h5py
    except ImportError as error:
        raise CheckpointError(f"Reading {path} needs h5py. Run: pip install h5py") from error
    tensors = {}

    def collect(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            tensors[name.replace("/", ".")] = torch.from_numpy(np.asarray(node[()]))

    with h5py.File(path, "r") as file:
        file.visititems(collect)
    return tensors


def _read_file(path: Path) -> Any:
    if not path.is_file():
        raise MissingFileError(f"There are no weights at {path}. Check the name and the folder.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() in (".h5", ".hdf5", ".hdf"):
            return _read_hdf5(path)
        return load_tensors(path, map_location="cpu")
    except CheckpointError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in its parser
        raise CheckpointError(
            f"{path} can't be read as weights ({type(error).__name__}). It is damaged, or holds "
            "pickled objects, which aren't run here. Save model.state_dict() instead."
        ) from error


def read_weights(source: PathLike | Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the bare state dict in a .pth, .safetensors or HDF5 file, or in a dict."""
    return _weights_in(source if isinstance(source, Mapping) else _read_file(Path(source)), source)


def _weights_in(state: Any, source: object) -> dict[str, Tensor]:
    if not isinstance(state, Mapping):
        raise CheckpointError(
            f"{source} holds a {type(state).__name__}. Save model.state_dict() instead."
        )
    for wrapper in _WRAPPERS:
        if isinstance(state.get(wrapper), Mapping):
            return _weights_in(state[wrapper], source)
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def _without_wrappers(key: str) -> str:
    while key.startswith(_WRAPPER_PREFIXES):
        key = key.partition(".")[2]
    return key


def load_weights(
    model: nn.Module,
    source: PathLike | Mapping[str, Any],
    *,
    prefix: str = "",
    strict: bool = True,
) -> LoadReport:
    """Load weights into `model`, and report which keys matched.

    Args:
        model: The module to change. The key prefixes of `DataParallel` and `torch.compile` are
            ignored, in the model and in the weights.
        source: A .pth, .safetensors or HDF5 file, or a dict. The state dict may be nested under
            "model", "net" or "state_dict". No code in a file is run.
        prefix: Load only the keys under this name, such as `"encoder."`, and strip it from them.
        strict: Raise on any mismatch, before the model changes. If False, warn and load the rest.

    Returns:
        The keys, as `.loaded`, `.missing`, `.unexpected` and `.wrong_shape`. `.complete` is True
        if all of them matched.

    Raises:
        CheckpointError: The file is missing or unreadable, no key matches, or with `strict` any
            key doesn't.
    """
    origin = "The state dict" if isinstance(source, Mapping) else os.fspath(source)
    content = source if isinstance(source, Mapping) else _read_file(Path(source))
    report = _load(model, _weights_in(content, origin), origin, prefix=prefix, strict=strict)
    match content:
        case {"opt": {"fastai_ext": {"input": dict(noted)}}} if report.complete:
            vars(model)["trained_input"] = noted  # for a `Predictor`
    return report


def load_model_or_backbone(model: nn.Module, backbone: nn.Module | None, path: Path) -> None:
    """Load the matching weights of a file that holds either a whole model or only its backbone."""
    found = read_weights(path)
    if backbone is not None and next(iter(backbone.state_dict())) in found:
        model = backbone
    _load(model, _for_bands(found, model), os.fspath(path))


def load_for_other_classes(
    model: nn.Module,
    found: dict[str, Tensor],
    origin: str,
    classifiers: list[nn.Module],
    rows: list[int | None],
    n_before: int,
) -> None:
    """Load the state dict `found` of a model with `n_before` classes, which messages call `origin`.

    In `classifiers`, class `i` gets the weights of the earlier class `rows[i]`, or keeps its own.
    """
    found = _for_bands(found, model)
    class_weights = set(nn.ModuleList(classifiers).parameters())
    for key, own in model.named_parameters():
        if key in found and own in class_weights:
            by_class = own.detach().clone().unflatten(0, (len(rows), -1))
            if found[key].shape == (n_before * by_class.shape[1], *own.shape[1:]):
                before = found[key].unflatten(0, (n_before, -1))
                for weights, row in zip(by_class, rows, strict=True):
                    weights.copy_(weights if row is None else before[row])
                found[key] = by_class.flatten(0, 1)
    _load(model, found, origin)


def _for_bands(found: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Return `found`, with each stem for RGB adapted to the bands of `model`."""
    return found | {
        key: adapt_input_conv(own.shape[1], found[key])
        for key, own in model.state_dict().items()
        if own.ndim == 4 and key in found and found[key].shape == (len(own), 3, *own.shape[2:])
    }


def _may_be_missing(key: str) -> bool:
    """Older files lack a switch, and before torch 0.4.1 a counter that only averages statistics."""
    return is_switch(key) or key.endswith("num_batches_tracked")


def _load(
    model: nn.Module, found: dict[str, Tensor], origin: str, prefix: str = "", strict: bool = False
) -> LoadReport:
    """Load the state dict `found`, which messages call `origin`."""
    own = model.state_dict()
    own_key = {_without_wrappers(key): key for key in own}
    prefix = _without_wrappers(prefix.removesuffix(".") + "." if prefix else "")
    state = {}
    for key, value in found.items():
        if (bare := _without_wrappers(key)).startswith(prefix):
            name = bare.removeprefix(prefix)
            state[key if key in own and not prefix else own_key.get(name, name)] = value
    shapes = {key: (tuple(state[key].shape), tuple(own[key].shape)) for key in own if key in state}
    report = LoadReport(
        loaded=[key for key, (saved, wanted) in shapes.items() if saved == wanted],
        missing=[key for key in own if key not in state and not _may_be_missing(key)],
        unexpected=[key for key in state if key not in own],
        wrong_shape={key: pair for key, pair in shapes.items() if pair[0] != pair[1]},
    )
    if all(map(is_switch, report.loaded)):
        raise CheckpointError(
            f"{origin} has nothing that fits the model: {report}. Its keys are {some(found)}. "
            "Check the file, or name the part to load with prefix=."
        )
    if not report.complete:
        if strict:
            raise CheckpointError(
                f"{origin} doesn't match the model: {report}. To load what fits, call "
                "load_weights with strict=False."
            )
        warnings.warn(f"{origin} was loaded in part: {report}.", stacklevel=3)
    model.load_state_dict({key: state[key] for key in report.loaded}, strict=False)
    return report
