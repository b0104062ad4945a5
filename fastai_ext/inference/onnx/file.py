"""Recognise one of our ONNX files, and run it with onnxruntime."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastai_ext.errors import CheckpointError, FastaiExtError, cause_of, printable
from fastai_ext.inference.predictor_file import METADATA_KEY, Header, decode_header
from fastai_ext.models.extras import import_extra

__all__ = ["PRODUCER", "OnnxFile", "is_onnx", "is_our_onnx", "metadata_of", "white_of"]

PRODUCER = "fastai_ext"
_OUTPUTS = ["labels", "probabilities"]
_PIXEL_TYPES = {
    "tensor(uint8)": "uint8",
    "tensor(uint16)": "uint16",
    "tensor(int16)": "int16",
    "tensor(float)": "float32",
}


def white_of(pixel_type: str) -> int:
    """Return the stored value that `read_image` takes for 1."""
    return {"uint8": 255, "float32": 1}.get(pixel_type, 65535)


def metadata_of(header: Header) -> dict[str, str]:
    """Return what other programs need, and the whole header for ours."""
    entries = {"classes": header.classes, "palette": header.palette, METADATA_KEY: header.to_dict()}
    return {key: json.dumps(value) for key, value in entries.items()}


def is_our_onnx(start: bytes) -> bool:
    """Return whether a file begins with ONNX's version and then our name as its producer."""
    return start[:1] == b"\x08" and start[2:].startswith(b"\x12\x0a" + PRODUCER.encode())


def is_onnx(path: Path) -> bool:
    """Return whether a file is to be read as ONNX, and not as safetensors."""
    with path.open("rb") as file:
        start = file.read(16)
    return is_our_onnx(start) or (path.suffix.lower() == ".onnx" and start[8:10] != b'{"')


class OnnxFile:
    """An exported file in a session of onnxruntime, on the CPU.

    Raises:
        CheckpointError: `content` is damaged, another program's, or of a newer format.
        InputError: onnxruntime isn't installed.
    """

    def __init__(self, content: bytes, name: str) -> None:
        self.name = printable(name)
        runtime = import_extra("onnxruntime", "onnx", self.name)
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # what it would log is raised too
        try:
            self._session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
            self.header, self.pixel_type = self._description()
        except FastaiExtError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            raise CheckpointError(
                f"{self.name} is damaged, or is not an ONNX file of fastai_ext "
                f"({printable(cause_of(error)[:300])}). Write one with fastai-ext export."
            ) from error

    def _description(self) -> tuple[Header, str]:
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise ValueError("its metadata has no classes and preprocessing of ours")
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if [value.name for value in (*inputs, *outputs)] != ["image", *_OUTPUTS]:
            raise ValueError("it doesn't turn an image into labels and probabilities")
        header = decode_header(metadata[METADATA_KEY], self.name)
        if outputs[1].shape[1] != len(header.classes):
            raise ValueError(f"its graph is not for its {len(header.classes)} classes")
        return header, _PIXEL_TYPES[inputs[0].type]

    def _as_stored(self, images: Tensor) -> np.ndarray:
        """Undo `read_image`'s change of units."""
        pixels = images.permute(0, 2, 3, 1).numpy()
        if pixels.dtype != self.pixel_type:
            pixels = pixels * np.float32(white_of(self.pixel_type) / white_of(pixels.dtype.name))
            if self.pixel_type != "float32":
                limits = np.iinfo(self.pixel_type)
                pixels = np.nan_to_num(np.rint(pixels), nan=limits.min).clip(limits.min, limits.max)
        return np.ascontiguousarray(pixels, self.pixel_type)

    def run(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the labels and the probabilities for a batch of what `as_image` returns."""
        try:
            labels, probabilities = self._session.run(_OUTPUTS, {"image": self._as_stored(images)})
        except Exception as error:
            height, width = images.shape[2:]
            raise CheckpointError(
                f"onnxruntime can't run {self.name} on an image of {width}x{height} "
                f"({printable(cause_of(error)[:400])})."
            ) from error
        return torch.from_numpy(labels), torch.from_numpy(probabilities)
