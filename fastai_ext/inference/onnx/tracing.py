"""Trace a network into an ONNX graph with a free batch, height and width."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from fastai_ext.base.targets import class_scores
from fastai_ext.errors import CheckpointError, cause_of, printable
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.models.foreign import Segmenter
from fastai_ext.models.resampling import PoolingByMatrices

__all__ = ["OPSET", "trace"]

OPSET = 18  # the first whose Resize has antialiasing, for a transformer's positions
# Odd after each halving, up or down, so that a branch for sizes that fit isn't the one recorded.
_SHAPE = 449, 575
_SWIN = "timm.models.swin_transformer"
_ANY_SIZE = "Its code must take any batch, height and width, without branching on pixel values."


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        with PoolingByMatrices():
            return class_scores(Segmenter(self.model).logits(images, coarse=True)).float()


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's remarks on its own workings. A failure is raised."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:  # the exporter's own text is about filing a report
        error = error.__cause__
    if re.search("specialized it to be a constant", str(error)):
        return "its code works at one size only"
    return printable(cause_of(error)[:300].rstrip(". "))


def trace(model: nn.Module, steps: Preprocessing) -> ir.Graph:
    """Return the graph from normalised images to logits, for a float32 model on the CPU.

    Raises:
        CheckpointError: The model can't be traced, or needs an operator that ONNX lacks.
    """
    if any(type(layer).__module__.startswith(_SWIN) for layer in model.modules()):
        raise CheckpointError(
            "A Swin transformer can't be exported to ONNX: torch doesn't finish tracing its "
            "shifted windows for any size. Choose another backbone, or export it as safetensors."
        )
    free = dict.fromkeys([0] if steps.shape else [0, 2, 3], torch.export.Dim.DYNAMIC)
    odd = [steps.multiple * (side // steps.multiple | 1) for side in _SHAPE]
    images = torch.zeros(2, steps.bands, *(steps.shape_for(1, 1) if steps.shape else odd))
    try:
        with _quiet(), torch.no_grad():
            # Given the module, torch.onnx would go on to try tracers that fix the size.
            program = torch.export.export(
                _Logits(model).eval(), (images,), dynamic_shapes=(free,), strict=False
            )
            exported: Any = torch.onnx.export(program, opset_version=OPSET, verbose=False)
    except Exception as error:  # the model's code and the exporter fail in any way
        raise CheckpointError(
            f"The {type(model).__name__} can't be exported to ONNX: {_reason(error)}. {_ANY_SIZE} "
            "Choose another model, or export it as safetensors."
        ) from error
    ClearMetadataAndDocStringPass()(exported.model)  # they have the paths of the source files
    for node in exported.model.graph.all_nodes():
        if node.domain:
            raise CheckpointError(
                f"The {type(model).__name__} needs {node.domain}.{node.op_type}, which is no "
                "standard ONNX operator. Replace that layer, or export it as safetensors."
            )
        for value in node.outputs:
            value.shape = None  # a runtime would trust what holds only near the traced size
    return exported.model.graph
