"""Write a predictor as ONNX, and keep the file only if it predicts the same."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from fastai_ext.base.files import atomic_write, remove_leftovers
from fastai_ext.errors import CheckpointError, InputError
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.inference.onnx.check import SHRINK, check_file, probe_shapes
from fastai_ext.inference.onnx.file import OnnxFile
from fastai_ext.inference.predictor_file import PIXEL_TYPES, Header
from fastai_ext.models.extras import import_extra

__all__ = ["write_onnx"]

_LARGEST_WEIGHTS = 2**31 - 2**24  # bytes; protobuf's limit, less room for the graph
_MOST_SCORES = 2**26  # in the output for the shrunk probe


def _pixel_type(header: Header, asked: str | None) -> str:
    if (name := asked or header.pixel_type) is None and header.preprocessing.levels is not None:
        warnings.warn(
            "The predictor doesn't say how its deep images were stored, so the ONNX file takes "
            "float32, with integers divided by 65535. For integers as stored, set dtype.",
            stacklevel=4,
        )
        return "float32"
    if name is not None and name not in PIXEL_TYPES:
        raise InputError(f"dtype can't be {name!r}. Choose from: {', '.join(PIXEL_TYPES)}.")
    return name or "uint8"


def write_onnx(
    path: Path,
    model: nn.Module,
    header: Header,
    dtype: str | None,
    probabilities_of: Callable[[Preprocessing, Tensor], Tensor],
) -> None:
    """Do the work of `Predictor.export_onnx`, for a float32 model on the CPU."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "Exporting to ONNX")
    from fastai_ext.inference.onnx.graph import encode_onnx
    from fastai_ext.inference.onnx.tracing import trace

    steps, pixel_type = header.preprocessing, _pixel_type(header, dtype)
    if sum(weight.nbytes for weight in model.state_dict().values()) > _LARGEST_WEIGHTS:
        raise CheckpointError(
            f"The {header.model_name}'s weights are over the 2 GB that one ONNX file holds. "
            "Choose a smaller model, or export it as safetensors."
        )
    network = trace(model, steps.bands)

    def checked(steps: Preprocessing, shapes: list[tuple[int, int, int]]) -> bytes:
        content = encode_onnx(network, replace(header, preprocessing=steps), pixel_type)
        try:
            file = OnnxFile(content, "The graph")
            for shape in shapes:
                check_file(file, shape, partial(probabilities_of, steps))
        except CheckpointError as error:
            raise CheckpointError(
                f"The ONNX file wasn't kept, as it doesn't predict as the {header.model_name} "
                f"does. {error} The model may branch on the image's size. Choose another, or "
                "export it as safetensors."
            ) from error
        return content

    shapes = probe_shapes(steps)
    if steps.size is not None:
        # Many classes at five times a large size would take gigabytes. A copy of the graph with a
        # smaller size shrinks by the same operators.
        size = min(round(steps.size), math.isqrt(_MOST_SCORES // len(header.classes)) // SHRINK)
        shrunk = 1, SHRINK * size * 8 // 7, SHRINK * size
        if size < round(steps.size):
            checked(replace(steps, size=size), [shrunk])
        else:
            shapes.append(shrunk)
    content = checked(steps, shapes)
    remove_leftovers(path, shared=True)
    with atomic_write(path) as file:
        file.write(content)
