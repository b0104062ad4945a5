"""Recognise one of our ONNX files, and run it with onnxruntime."""

import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from fastai_ext.base.devices import Precision
from fastai_ext.base.files import Signature
from fastai_ext.errors import CheckpointError, InputError, cause_of, printable
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.decoding import PixelType
from fastai_ext.imaging.preprocessing import enlargement_fault, in_deep_units
from fastai_ext.imaging.row_chunks import resized_chunks
from fastai_ext.inference.decision import RowScores
from fastai_ext.inference.header import METADATA_KEY, Header, decode_header
from fastai_ext.inference.inputs import ImageMismatch, as_batch, scene_fault
from fastai_ext.inference.options import PredictOptions
from fastai_ext.models.extras import import_extra

__all__ = [
    "ONNX_FILE",
    "PRODUCER",
    "OnnxScorer",
    "as_stored",
    "dtype_fault",
    "is_onnx",
    "trained_type",
    "white_of",
]

PRODUCER = "fastai_ext"
ONNX_FILE = Signature(rb"\A\x08.\x12\x0a" + PRODUCER.encode())  # a version, then the producer
_FEWEST_STEPS = 255  # between a band's levels, as a byte has
_OUTPUTS = ["labels", "probabilities"]
_PIXEL_TYPES = {f"tensor({name.removesuffix('32')})": name for name in get_args(PixelType)}


def white_of(pixel_type: str) -> int:
    """Return the stored value that `read_image` takes for 1."""
    return {"uint8": 255, "float32": 1}.get(pixel_type, 65535)


def trained_type(card: ModelCard) -> str | None:
    """Return how a model's training images were stored, if that is known."""
    return card.pixel_type or ("uint8" if card.preprocessing.levels is None else None)


def dtype_fault(card: ModelCard, pixel_type: str) -> str | None:
    """Say so if a type can't hold the values that the model tells apart."""
    if pixel_type in ("float32", trained := trained_type(card)):
        return None
    if pixel_type == "uint8" and card.preprocessing.byte_white != 1:
        return "uint8 is on another scale than the model's deep images"
    white, limits = white_of(pixel_type), np.iinfo(pixel_type)
    low, high = np.rint(np.array(card.preprocessing.levels or [(0, 1)]).T * white)
    is_rescaled = white != white_of(trained or "uint16")
    if low.min() < limits.min or high.max() > limits.max:
        return f"{pixel_type} can't hold the range of the model's images"
    if is_rescaled and (high - low).min() < _FEWEST_STEPS:
        return f"{pixel_type} is too coarse for the model's images"
    return None


def as_stored(pixels: np.ndarray, pixel_type: str) -> np.ndarray:
    """Undo `read_image`'s change of units."""
    if pixels.dtype != pixel_type:
        pixels = pixels * np.float32(white_of(pixel_type) / white_of(pixels.dtype.name))
        if pixel_type != "float32":
            limits = np.iinfo(pixel_type)
            pixels = np.nan_to_num(np.rint(pixels), nan=limits.min).clip(limits.min, limits.max)
    return np.ascontiguousarray(pixels, pixel_type)


def is_onnx(path: Path) -> bool:
    """Return whether there is a file that is to be read as ONNX, and not as safetensors."""
    is_named = path.suffix.lower() == ".onnx" and os.path.isfile(path)
    return ONNX_FILE.is_in(path) or (is_named and not Signature(rb'\A.{8}\{"').is_in(path))


@dataclass
class OnnxScorer:
    """Scores with an exported file in onnxruntime, on the CPU. Its `model` has no layers."""

    name: str
    session: Any
    header: Header
    pixel_type: str
    model: nn.Module = field(default_factory=nn.Module)
    precision: Precision = "fp32"

    @classmethod
    def open(cls, content: bytes, name: str) -> Self:
        """Start a session for the contents of the file `name`.

        Raises:
            CheckpointError: The file is damaged, another program's, or of a newer format.
            InputError: onnxruntime isn't installed.
        """
        runtime = import_extra("onnxruntime", "onnx", name := printable(name))
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # what it would log is raised too
        try:
            session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
            metadata = session.get_modelmeta().custom_metadata_map
            if METADATA_KEY not in metadata:
                raise ValueError("its metadata has no classes and preprocessing of ours")
            inputs, outputs = session.get_inputs(), session.get_outputs()
            header = decode_header(metadata[METADATA_KEY], name)
            names = ["image", *_OUTPUTS, *["reject"] * bool(header.card.verdict)]
            if [value.name for value in (*inputs, *outputs)] != names:
                raise ValueError("it doesn't turn an image into labels and probabilities")
            if outputs[1].shape[1] != len(header.card.classes):
                raise ValueError(f"its graph is not for its {len(header.card.classes)} classes")
            if finding := dtype_fault(header.card, pixel_type := _PIXEL_TYPES[inputs[0].type]):
                raise CheckpointError(f"{name} is of no use: {finding}. Export it without dtype.")
            return cls(name, session, header, pixel_type)
        except CheckpointError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            raise CheckpointError(
                f"{name} is damaged, or is not an ONNX file of fastai_ext "
                f"({printable(cause_of(error)[:300])}). Write one with fastai-ext export."
            ) from error

    def run(self, images: Tensor) -> list[Tensor]:
        """Return the labels and the probabilities for a batch of what `as_image` returns."""
        try:
            pixels = as_stored(images.permute(0, 2, 3, 1).numpy(), self.pixel_type)
            return [*map(torch.from_numpy, self.session.run(_OUTPUTS, {"image": pixels}))]
        except Exception as error:
            height, width = images.shape[2:]
            raise CheckpointError(
                f"onnxruntime can't run {self.name} on an image of {width}x{height} "
                f"({printable(cause_of(error)[:400])})."
            ) from error

    def scores(
        self, images: Sequence[Tensor], card: ModelCard, options: PredictOptions
    ) -> Generator[RowScores, None, None]:
        own, asked = self.header.card.preprocessing, options.applied_to(card.preprocessing)
        differs = dict.fromkeys(options.changed(), True) | {
            "window": asked.window != own.window,
            "size": asked.size != own.size,
            "precision": self.precision not in ("fp32", "auto"),
        }
        if refused := [name for name in differs if differs[name]]:
            raise InputError(
                f"{self.name} is ONNX, and predicts only as it was exported. Leave out "
                f"{' and '.join(refused)}, or use the run or a safetensors file."
            )
        size = images[0].shape[1:]
        if finding := enlargement_fault(size, own.shape_for(*size)):
            raise ImageMismatch(f"The image {finding}. Crop it.")
        if options.size is None and (finding := scene_fault(size, asked)):
            raise ImageMismatch(f"{finding} Only the run or a safetensors file takes a window.")
        pixels = in_deep_units(as_batch(images).numpy(), own.byte_white)
        _, probabilities = self.run(torch.from_numpy(pixels))
        for rows, scores in resized_chunks(probabilities, size):
            yield RowScores(rows, scores, False, card.overlapping)
