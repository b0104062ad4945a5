"""Make a predictor's ONNX file, and compare it with the model where a wrong graph shows."""

import math
import warnings
from dataclasses import replace
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.errors import CheckpointError, InputError
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.decoding import PixelType
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.inference.averaging import members_of, scorer_for
from fastai_ext.inference.header import Header
from fastai_ext.inference.onnx.file import (
    OnnxScorer,
    as_stored,
    dtype_fault,
    trained_type,
    white_of,
)
from fastai_ext.inference.onnx.rule import with_reject
from fastai_ext.inference.options import AS_TRAINED
from fastai_ext.inference.scorer import Scorer
from fastai_ext.models.extras import import_extra

__all__ = ["checked_onnx"]

_LARGEST_WEIGHTS = 2**31 - 2**24  # bytes; protobuf's limit, less room for the graph
_MOST_SCORES = 2**26  # in the output for the shrunk probe
_SHRINK = 5
_NATIVE_SIDE = 224  # a multiple of the usual strides, patches and attention windows
_LEAST_AGREEMENT = 0.99
_LARGEST_ERROR = 0.05  # in the log-probabilities, as a fraction of their spread over the image

_Shape = tuple[int, int, int]  # a probe's batch, height and width


def checked_onnx(model: nn.Module, header: Header, dtype: str | None) -> bytes:
    """Return the file of `Predictor.export_onnx`, for a float32 model on the CPU."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "Exporting to ONNX")
    from fastai_ext.inference.onnx.graph import encode_onnx
    from fastai_ext.inference.onnx.tracing import trace

    card, pixel_type = header.card, _pixel_type(header.card, dtype)
    if sum(weight.nbytes for weight in model.state_dict().values()) > _LARGEST_WEIGHTS:
        raise CheckpointError(
            f"The {header.model}'s weights are over the 2 GB that one ONNX file holds. "
            "Choose a smaller model, or export it as safetensors."
        )
    networks = [trace(it, own.preprocessing) for it, own in members_of(model, card)]
    reference = scorer_for(model)
    for steps, shapes in _trials(card):
        variant = replace(header, card=replace(card, preprocessing=steps, verdict=None))
        cards = [own for _, own in members_of(model, variant.card)]
        content = encode_onnx([*zip(networks, cards, strict=True)], variant, pixel_type)
        try:
            file = OnnxScorer.open(content, "The graph")
            for shape in shapes:
                _compare(file, reference, _probes(shape, steps, pixel_type))
        except CheckpointError as error:
            raise CheckpointError(
                f"The ONNX file wasn't kept, as it doesn't predict as the {header.model} does. "
                f"{error} The model may branch on the image's size. Choose another, or export it "
                "as safetensors."
            ) from error
    return with_reject(content, card.verdict) if card.verdict else content


def _pixel_type(card: ModelCard, asked: str | None) -> str:
    trained = trained_type(card)
    if (name := asked or trained) is None:
        warnings.warn(
            "The predictor doesn't say how its deep images were stored, so the ONNX file takes "
            "float32, with integers divided by 65535. For integers as stored, set dtype.",
            stacklevel=4,
        )
        return "float32"
    if name not in get_args(PixelType):
        raise InputError(f"dtype can't be {name!r}. Choose from: {', '.join(get_args(PixelType))}.")
    if finding := dtype_fault(card, name):
        raise InputError(f"The dtype {finding}. Leave it out.")
    if trained is not None and white_of(name) != white_of(trained):
        warnings.warn(
            f"The model's images were {trained}, and as {name} the ONNX file takes them on another "
            f"scale: {white_of(trained)} becomes {white_of(name)}. Scale them so, or leave out "
            "dtype.",
            stacklevel=4,
        )
    return name


def _trials(card: ModelCard) -> list[tuple[Preprocessing, list[_Shape]]]:
    """Return each graph to try, by its preprocessing and with its probes. The real one is last."""
    steps = card.preprocessing
    side = round(steps.size or steps.window or _NATIVE_SIDE)
    shapes = [(1, side, side), (2, side * 5 // 8 + 1, side * 3 // 4 + 2)]
    if steps.size is None:  # the network itself meets any size, or several windows
        return [(steps, [*shapes, (1, 21, 30), (1, side * 5 // 4 + 1, side * 2 + 3)])]
    # Many classes at five times a large size would take gigabytes. A copy of the graph with a
    # smaller size shrinks by the same operators.
    size = min(side, math.isqrt(_MOST_SCORES // len(card.classes)) // _SHRINK)
    shrunk = 1, _SHRINK * size * 8 // 7, _SHRINK * size
    if size < side and not steps.shape:
        return [(replace(steps, size=size), [shrunk]), (steps, shapes)]
    return [(steps, [*shapes, shrunk])]


def _probes(shape: _Shape, steps: Preprocessing, pixel_type: str) -> Tensor:
    """Return patches of colour at several scales, with a grain that only averaging removes."""
    (batch, *size), rng = shape, torch.Generator().manual_seed(0)
    images = torch.zeros(batch, steps.bands, *size)
    for cells, strength in (((3, 4), 0.5), ((11, 13), 0.25), (size, 0.25)):
        patches = torch.rand(batch, steps.bands, *cells, generator=rng)
        images.add_(F.interpolate(patches, size), alpha=strength)
    stored = torch.from_numpy(as_stored(steps.unstretch(images).numpy(), pixel_type))
    return stored if pixel_type == "uint8" else stored.float() / white_of(pixel_type)


def _compare(file: OnnxScorer, reference: Scorer, images: Tensor) -> None:
    """Raise a `CheckpointError` unless the file's labels and scores are the model's."""
    card = file.header.card
    card = replace(card, preprocessing=replace(card.preprocessing, source_size=None))
    for image, labels, found in zip(images, *file.run(images), strict=True):
        chunks = [*reference.scores([image], card, AS_TRAINED)]
        same = labels == torch.cat([chunk.labels(card)[0] for chunk in chunks], -2)
        expected = torch.cat([chunk.probabilities()[0] for chunk in chunks], 1)
        agreement, error = float(same.float().mean()), _relative_error(found, expected)
        if not (agreement > _LEAST_AGREEMENT and error < _LARGEST_ERROR):
            raise CheckpointError(
                f"On an image of {image.shape[2]}x{image.shape[1]}, {agreement:.1%} of its labels "
                f"agree with the model's, and its scores are off by {error:.1%} of their spread."
            )


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Compare probabilities in logs, which still differ where one class wins everywhere."""
    step = max(min(expected.shape[1:]) // 256, 1)
    found, expected = (x[:, ::step, ::step].clamp(min=1e-30).log() for x in (found, expected))
    spread = expected.var((1, 2), correction=0).mean().sqrt()
    return float((found - expected).square().mean().sqrt() / (spread + 1e-4))
